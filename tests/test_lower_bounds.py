"""The oldest versions that the package allows are the ones that `tox -e oldest` tests."""

import tomllib
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

TESTS = Path(__file__).parent
PROJECT = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def versions(lines, operator):
    return {
        (requirement.name, Version(clause.version))
        for requirement in map(Requirement, lines)
        for clause in requirement.specifier
        if clause.operator == operator
    }


def test_the_constraints_pin_exactly_the_declared_lower_bounds():
    lines = (TESTS / "lower-bounds.txt").read_text().splitlines()
    pinned = versions([line for line in lines if not line.startswith("#")], "==")
    assert pinned == versions(chain(PROJECT["dependencies"], *EXTRAS.values()), ">=")


def test_all_that_users_install_has_a_lower_bound():
    for_users = [lines for extra, lines in EXTRAS.items() if extra not in ("test", "lint")]
    lines = list(chain(PROJECT["dependencies"], *for_users))
    bounded = {name for name, _ in versions(lines, ">=")}
    assert {Requirement(line).name for line in lines} - bounded == {PROJECT["name"]}
