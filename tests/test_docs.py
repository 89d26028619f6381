"""The manual's examples run, and the source keeps to its architecture."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pytest_dnnfault

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE = Path(pytest_dnnfault.__file__).parent
ALLOWED = {
    "analysis": set(),
    "frameworks": set(),
    "engine": {"frameworks"},
    "campaign": {"analysis", "engine", "frameworks"},
    "repair": {"analysis", "frameworks"},
    "remedies": {"analysis", "campaign", "engine", "frameworks"},
    "report": {"analysis", "campaign", "repair"},
    "plugin": {"analysis", "campaign", "repair", "report"},
}


def test_the_examples_pass(tmp_path):
    shutil.copytree(ROOT / "example_project" / "classifiers", tmp_path / "classifiers")
    shutil.copy(ROOT / "example_project" / "tests" / "conftest.py", tmp_path)
    tests = 0
    for page in PAGES:
        code = "\n\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
        (tmp_path / f"test_{page.stem.lower()}.py").write_text(code)
        tests += code.count("def test_")
    command = [sys.executable, "-m", "pytest", "--fault-campaign", "--strict-markers"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, f" {tests} passed" in done.stdout) == (0, True), done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_source_imports_nothing_private_of_pytest():
    for path in SOURCE.rglob("*.py"):
        assert not re.search(r"^\s*(from|import) _pytest", path.read_text(), re.MULTILINE), path


def test_the_plugin_reads_only_its_own_private_attributes():
    for path in (SOURCE / "plugin").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
                assert ast.unparse(node.value) == "self", f"{path}:{node.lineno}"


@pytest.mark.parametrize("package", ALLOWED)
def test_imports_point_one_way(package):
    for path in (SOURCE / package).rglob("*.py"):
        folders = path.relative_to(SOURCE).parts[:-1]
        own_framework = {("frameworks", "torch"): {"torch"}, ("frameworks", "keras"): {"keras", "tensorflow"}}
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level > len(folders):
                assert (node.module or "").split(".")[0] not in ALLOWED.keys() - ALLOWED[package] - {
                    package
                }, path
            elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                library = (getattr(node, "module", None) or node.names[0].name).split(".")[0]
                assert library not in {"torch", "keras", "tensorflow"} - own_framework.get(folders, set()), (
                    path
                )
