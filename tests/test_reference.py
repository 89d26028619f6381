"""The tables of docs/reference.md equal the real names, signatures, options, markers and keys, both ways."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import pytest_dnnfault
from pytest_dnnfault import Campaign, Network, Repair, Safety, Subject, run_campaign
from pytest_dnnfault.plugin import fixtures
from pytest_dnnfault.plugin.markers import MARKERS
from pytest_dnnfault.plugin.options import INI_KEYS

REFERENCE = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
OWNERS = {"subject": Subject, "campaign": Campaign, "network": Network, "repair": Repair, "safety": Safety}
# The page says once that estimates and gates take `confidence`. `misspelt` only catches mistakes.
UNLISTED = {"self", "confidence", "misspelt"}


def column(heading):
    """The code spans of each cell, in all table columns whose heading starts so."""
    cells = []
    for table in re.findall(r"(?:^\|.*\n)+", REFERENCE, re.MULTILINE):
        headings, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
        for number, text in enumerate(headings):
            if re.match(rf"{heading}$", text):
                cells += [re.findall("`(.+?)`", row[number]) for row in rows]
    assert cells, f"no table has the column {heading}"
    return cells


def spans(heading):
    return [span for cell in column(heading) for span in cell]


def documented():
    """Each (owner, name, arguments or None). `.name` belongs to the last owner that was named."""
    owner = None
    for span in spans("Name"):
        prefix, dot, name, arguments = re.fullmatch(r"(?:(\w*)(\.))?(\w+)(?:\((.*)\))?", span).groups()
        owner = OWNERS.get(prefix, owner)
        yield owner if dot else pytest_dnnfault, name, arguments
    for owner in (Campaign, Repair, Safety):
        for span in spans(owner.__name__):
            yield owner, *re.fullmatch(r"(\w+)\((.*)\)", span).groups()


def parameters(function):
    return {
        name: each for name, each in inspect.signature(function).parameters.items() if name not in UNLISTED
    }


def differences(function, arguments):
    """Names, their order and their kinds must be equal, and so must each default that the page gives."""
    scope = {}
    try:
        exec(f"def listed({arguments}): ...", scope)
    except (SyntaxError, NameError):
        return ["is not a signature"]
    listed = parameters(scope["listed"])
    real = parameters(function)
    if [(name, each.kind) for name, each in listed.items()] != [
        (name, each.kind) for name, each in real.items()
    ]:
        bare = [each.replace(annotation=each.empty) for each in real.values()]
        return [f"should be {inspect.Signature(bare)}"]
    return [
        f"{name} defaults to {real[name].default!r}"
        for name, each in listed.items()
        if each.default is not each.empty and each.default != real[name].default
    ]


def test_the_comparison_notices_each_kind_of_difference():
    def real(a, b=1, *, c=2): ...

    assert differences(real, "a, b=1, *, c") == []
    for wrong in ("a, b", "a, b, c", "b, a, *, c", "a, b, *, c, d", "a, b=2, *, c", "a or b"):
        assert differences(real, wrong), wrong


def test_signatures():
    found = [
        f"{name}({arguments}): {difference}"
        for owner, name, arguments in documented()
        if arguments is not None
        for difference in differences(getattr(owner, name), arguments)
    ]
    assert found == [], "\n".join(found)


def test_public_names():
    loaded = [getattr(pytest_dnnfault, name).__name__ for name in pytest_dnnfault.__all__]
    assert loaded == pytest_dnnfault.__all__
    listed = {name for owner, name, _ in documented() if owner is pytest_dnnfault}
    # It has a table of its own.
    listed.add("run_campaign")
    unmatched = sorted(listed ^ set(pytest_dnnfault.__all__))
    assert not unmatched, f"Only in the package, or only on the page: {', '.join(unmatched)}"


@pytest.mark.parametrize("owner", [Campaign, Network, Repair, Safety])
def test_gates(owner):
    listed = {name for each, name, _ in documented() if each is owner and name.startswith("assert_")}
    assert listed == {name for name in dir(owner) if name.startswith("assert_")}


def test_options_of_a_campaign():
    heading = "Option of `run_campaign.*"
    real = inspect.signature(run_campaign).parameters
    assert set(spans(heading)) == real.keys() - {"subject", "misspelt"}
    for names, defaults in zip(column(heading), column("Default"), strict=True):
        # None stands for a default that depends on other options, which the page explains in words.
        for name, default in zip(names, defaults, strict=False):
            assert real[name].default in (None, ast.literal_eval(default)), name


def test_fixtures_markers_options_and_ini_keys(pytestconfig):
    ours = [each for each in vars(fixtures).values() if isinstance(each, type(fixtures.fault_campaign))]
    assert set(spans("Fixture")) == {each.__name__ for each in ours}
    assert set(spans("Marker")) == set(MARKERS)
    assert set(spans("Ini key")) == set(INI_KEYS)
    options = [name for name in vars(pytestconfig.option) if name.startswith("fault_")]
    assert set(spans("Option")) == {"--" + name.replace("_", "-") for name in options}
