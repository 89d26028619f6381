"""The source keeps to docs/architecture.md: layers, no cycles, and nothing private of pytest."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

import pytest

import pytest_dnnfault

SOURCE = Path(pytest_dnnfault.__file__).parent
# Each package may import those before it, and the modules at the top that import no package.
LAYERS = [
    *("faults", "data", "backends", "engine", "tasks", "pools", "witness", "analysis", "subject"),
    *("campaign", "remedies", "safety", "repair", "report", "plugin"),
]
ABOVE_ALL = {"strategies", "extending", "onnx", ""}
ONLY = {"analysis": {"faults"}}
FRAMEWORK_USERS = {
    "torch": ("backends.torch", "data.torch_loaders"),
    "keras": ("backends.keras",),
    "onnx": ("backends.onnx",),
    "onnxruntime": ("backends.onnx",),
    "tensorflow": ("backends.keras", "data.tf_datasets"),
}
PATHS = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix("__init__").rstrip("."): path
    for path in SOURCE.rglob("*.py")
}


def nodes_of(module):
    return list(ast.walk(ast.parse(PATHS[module].read_text())))


def own_imports(module):
    """Also those inside functions, and those only for type checkers."""
    folder = PATHS[module].relative_to(SOURCE).parts[:-1]
    for node in nodes_of(module):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [*folder[: len(folder) - node.level + 1], *filter(None, [node.module])]
            for alias in node.names:
                submodule = ".".join([*base, alias.name])
                yield submodule if submodule in PATHS else ".".join(base)


def test_no_import_cycle():
    # The top module names all others for type checkers, and loads them only on use.
    graph = {module: set(own_imports(module)) - {""} for module in PATHS if module}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_imports_point_one_way():
    wrong = []
    for module in PATHS.keys() - ABOVE_ALL:
        package = module.partition(".")[0]
        below = LAYERS[: LAYERS.index(package)] if package in LAYERS else []
        allowed = {package, *ONLY.get(package, below)}
        used = {each.partition(".")[0] for each in own_imports(module)}
        wrong += [(module, each) for each in used & {*LAYERS, "strategies"} - allowed]
    assert wrong == []


def test_only_back_ends_and_loaders_import_a_framework():
    for module in PATHS:
        for node in nodes_of(module):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                library = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
                assert module.startswith(FRAMEWORK_USERS.get(library, "")), (module, library)


def test_the_source_uses_nothing_private_of_pytest():
    for module, path in PATHS.items():
        assert not re.search(r"^\s*(from|import) _pytest", path.read_text(), re.MULTILINE), module
        for node in nodes_of(module) if module.startswith("plugin") else ():
            if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
                assert ast.unparse(node.value) == "self", f"{path}:{node.lineno}"


def public_callables():
    from pytest_dnnfault import strategies

    yield from (strategies.bit_flips, strategies.stuck_ats, strategies.samples)
    for name in pytest_dnnfault.__all__:
        each = getattr(pytest_dnnfault, name)
        yield each
        if inspect.isclass(each):
            members = [getattr(each, name) for name in vars(each) if not name.startswith("_")]
            yield from filter(inspect.isroutine, members)


@pytest.mark.parametrize("function", list(public_callables()), ids=lambda each: each.__qualname__)
def test_every_public_argument_is_in_its_docstring(function):
    text = inspect.getdoc(function) or ""
    is_plain_error = inspect.isclass(function) and issubclass(function, Exception)
    names = [] if is_plain_error else inspect.signature(function).parameters.keys() - {"self"}
    assert text
    assert [name for name in names if not re.search(rf"^ +\*{{0,2}}{name}: ", text, re.MULTILINE)] == []
