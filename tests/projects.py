"""Small users' projects for the plugin's tests. They run in this process, where torch is already imported."""

import json
import sys
import textwrap
from pathlib import Path
from unittest import mock

import torch

from pytest_dnnfault import Subject

# Class 0 has the largest score for these samples, and so on. The classes have four samples each.
INPUTS = torch.eye(3).repeat(4, 1) + torch.linspace(0.1, 0.4, 36).reshape(12, 3)
LABELS = torch.arange(12) % 3

_HEAD = """\
import pytest, torch
from projects import INPUTS, LABELS, new_subject
from pytest_dnnfault import *
"""
_CONFTEST = f"""\
import sys
sys.path.append({str(Path(__file__).parent)!r})
{_HEAD}
@pytest.fixture
def fault_subject():
    return new_subject()
"""


def new_subject(**options):
    """A model whose scores are its inputs. Flipping the sign of score 0 loses exactly the samples of class 0."""
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU())
    model[0].weight.data = torch.eye(3)
    model[0].bias.data = torch.zeros(3)
    return Subject(model, INPUTS, LABELS, **options)


class Project:
    """A folder with a `fault_subject` in its conftest.py, and one test file."""

    def __init__(self, pytester, tests):
        self.pytester = pytester
        self.path = pytester.path
        pytester.makeconftest(_CONFTEST)
        self.write(tests)

    def write(self, tests):
        self.pytester.makepyfile(test_model=_HEAD + textwrap.dedent(tests))

    def plain(self, *arguments):
        """Run pytest. Forget the project's modules, but no others: importing a part of torch twice crashes."""
        conftest = sys.modules.pop("conftest", None)
        try:
            # Cached bytecode would hide a test file that is rewritten within a second.
            with (
                mock.patch("_pytest.pytester.SysModulesSnapshot.restore"),
                mock.patch("sys.dont_write_bytecode", True),
            ):
                return self.pytester.runpytest_inprocess(*arguments)
        finally:
            sys.modules.pop("test_model", None)
            sys.modules["conftest"] = conftest

    def run(self, *arguments):
        return self.plain("--fault-campaign", "--fault-report=report.json", *arguments)

    def read(self, name="report.json"):
        return json.loads((self.path / name).read_text())

    def gates(self):
        """The last report's gates, as sorted (test, gate, status)."""
        rows = self.read()["gates"]
        return sorted((row["test"].partition("::")[2], row["gate"], row["status"]) for row in rows)
