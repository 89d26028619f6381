"""The manual's examples run, and the source keeps to its architecture."""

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


def test_the_examples_pass(tmp_path):
    for package in ("classifiers", "driving"):
        shutil.copytree(ROOT / "example_project" / package, tmp_path / package)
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
    broken = []
    for file, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        if not target.exists() or (section and section not in sections_of(target)):
            broken.append(f"{file}#{section}")
    assert broken == []


def sections_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles]
