"""A program's dataflow graph. Its nodes are variables, attributes, calls, and functions' arguments and results.

Each module has a graph of its own. They meet in the nodes that go by name: attributes, arguments and results.
"""

import ast
import builtins
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef
Edges = Mapping[Hashable, set[Hashable]]


class Name(NamedTuple):
    """A variable. `scope` is the module or function that binds it, or None where the module does not."""

    scope: ast.AST | None
    text: str


class Port(NamedTuple):
    """An argument, by position or keyword, of all functions of one name. Without one, their result."""

    function: str
    argument: int | str | None = None


# Where the names come from that `from library import *` brings.
_STAR = Name(None, "*")


class ProgramFlow:
    """The graphs of all modules so far, as one."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._edges: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        self._following: dict[Hashable, set[Hashable]] = {}

    def add(self, module: "ModuleFlow") -> None:
        self.names |= module.names
        for node, targets in module.edges.items():
            self._edges[node] |= targets
        self._following.clear()

    def following(self, source: Hashable) -> set[Hashable]:
        if source not in self._following:
            self._following[source] = _reached(self._edges, [source])
        return self._following[source]


class ModuleFlow(ast.NodeVisitor):
    """The order of statements is ignored, so the graph may hold flows that never happen, but misses none."""

    def __init__(self, tree: ast.Module) -> None:
        self.edges: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        # What comes from other code, and so may be a model or its data.
        self._foreign: set[Hashable] = set()
        self._variables: dict[ast.AST, Name] = {}
        self._scopes: list[tuple[ast.AST, set[str]]] = []
        # The own name of what was imported `as` another.
        self._originals: dict[str, str] = {}
        # The name of each method's class.
        self._classes: dict[ast.AST, str] = {}
        self._resolve(tree)
        self._current: list[Function] = []
        self.visit(tree)

    @property
    def names(self) -> set[str]:
        """Of all the module's variables, in any scope."""
        return {variable.text for variable in self._variables.values()}

    def relevant(self, names: Iterable[str]) -> set[Hashable]:
        """What is, or follows from, a parameter, an import from outside the standard library, or one of `names`."""
        wanted = set(names)
        named = [variable for variable in self._variables.values() if variable.text in wanted]
        return _reached(self.edges, [*self._foreign, *named])

    def is_built_in(self, expression: ast.AST) -> bool:
        """Whether it is a name such as `len`, which the module does not bind itself."""
        if not isinstance(expression, ast.Name):
            return False
        return self._variables[expression].scope is None and hasattr(builtins, expression.id)

    def reads(self, expression: ast.AST) -> Iterator[Hashable]:
        """The nodes whose values an expression uses directly."""
        if isinstance(expression, ast.Call):
            yield expression
        elif isinstance(expression, ast.Name):
            yield self._variables[expression]
        else:
            if isinstance(expression, ast.Attribute):
                yield expression.attr
            for child in ast.iter_child_nodes(expression):
                yield from self.reads(child)

    def _resolve(self, node: ast.AST) -> None:
        """Give each name the scope that binds it."""
        opens_scope = isinstance(node, ast.Module | ast.Lambda | Function)
        if opens_scope:
            self._scopes.append((node, set(_bound_in(node))))
        if name := _name_of(node):
            scope = next((scope for scope, bound in reversed(self._scopes) if name in bound), None)
            self._variables[node] = Name(scope, name)
        if isinstance(node, ast.alias) and node.asname:
            self._originals[node.asname] = node.name
        for child in ast.iter_child_nodes(node):
            self._resolve(child)
        if opens_scope:
            self._scopes.pop()
        if isinstance(node, ast.ClassDef | Function):
            scope, _ = self._scopes[-1]
            self._variables[node] = Name(scope, node.name)

    def _flow(self, source: ast.AST, targets: Iterable[Hashable]) -> None:
        reached = set(targets)
        for node in self.reads(source):
            self.edges[node] |= reached

    def _assign(self, value: ast.AST, target: ast.AST) -> None:
        match value, target:
            case ast.Tuple(elts=values), ast.Tuple(elts=targets) if len(values) == len(targets):
                for own_value, own_target in zip(values, targets, strict=True):
                    self._assign(own_value, own_target)
            case _, ast.Attribute(attr=attribute):
                # Attributes of one name count as one node, whatever their object.
                self._flow(value, [attribute])
            case _:
                self._flow(value, self.reads(target))

    def generic_visit(self, node: ast.AST) -> None:
        """Add the edges of one statement or expression, and then those of its children."""
        match node:
            case ast.Import(names=aliases):
                self._foreign |= {self._variables[a] for a in aliases if _is_library(a.name)}
            case ast.ImportFrom(module=module, names=aliases) if node.level or _is_library(module or ""):
                self._foreign |= {self._variables[alias] for alias in aliases} | {_STAR}
            case ast.arg():
                self._foreign.add(self._variables[node])
            case ast.Name() if self._variables[node].scope is None:
                self.edges[_STAR].add(self._variables[node])
            case ast.ClassDef(bases=bases):
                self._classes |= dict.fromkeys(node.body, node.name)
                for base in bases:
                    self._flow(base, [self._variables[node]])
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign(value, target)
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value is not None:
                self._assign(node.value, node.target)
            case ast.For() | ast.comprehension():
                self._assign(node.iter, node.target)
            case ast.withitem(optional_vars=ast.expr() as target):
                self._assign(node.context_expr, target)
            case ast.Return(value=ast.expr() as value) | ast.Yield(value=ast.expr() as value):
                self._flow(value, [Port(function.name) for function in self._current[-1:]])
            case ast.Call():
                self._call(node)
        if isinstance(node, Function):
            self._receive_arguments(node)
            self._current.append(node)
        super().generic_visit(node)
        if isinstance(node, Function):
            self._current.pop()

    def _call(self, call: ast.Call) -> None:
        name = called_name(call)
        name = self._originals.get(name, name)
        for operand in (call.func, *call.args, *call.keywords):
            self._flow(operand, [call])
        if isinstance(call.func, ast.Attribute) and name in ("append", "extend"):
            self.edges[call].update(self.reads(call.func.value))
        self.edges[Port(name)].add(call)
        # Whatever is called may be an object of a class that has `__call__`.
        callees = (name, "__call__")
        for position, argument in enumerate(call.args):
            self._flow(argument, [Port(callee, position) for callee in callees])
        for keyword in call.keywords:
            if keyword.arg is not None:
                self._flow(keyword, [Port(callee, keyword.arg) for callee in callees])

    def _receive_arguments(self, function: Function) -> None:
        name = self._classes.get(function, "") if function.name == "__init__" else function.name
        positional = [*function.args.posonlyargs, *function.args.args]
        is_static = any(getattr(each, "id", None) == "staticmethod" for each in function.decorator_list)
        if function in self._classes and not is_static:
            # A method's first parameter is its object.
            positional = positional[1:]
        for position, parameter in enumerate(positional):
            self.edges[Port(name, position)].add(self._variables[parameter])
        for parameter in (*positional, *function.args.kwonlyargs):
            self.edges[Port(name, parameter.arg)].add(self._variables[parameter])


def called_name(call: ast.Call) -> str:
    """`f` for both `f()` and `a.f()`. It is empty where the callee has no name."""
    return str(getattr(call.func, "id", None) or getattr(call.func, "attr", ""))


def _reached(edges: Edges, sources: Iterable[Hashable]) -> set[Hashable]:
    """A depth-first walk."""
    found = set()
    pending = list(sources)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += edges.get(node, ())
    return found


def _is_library(module: str) -> bool:
    return module.partition(".")[0] not in sys.stdlib_module_names


def _name_of(node: ast.AST) -> str | None:
    match node:
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
        case ast.Name():
            return node.id
        case ast.arg():
            return node.arg
    return None


def _bound_in(scope: ast.AST) -> Iterator[str]:
    """The names that a module or function binds itself."""
    pending = list(ast.iter_child_nodes(scope))
    bound = set()
    outer: set[str] = set()
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Global | ast.Nonlocal) and not isinstance(scope, ast.Module):
            outer.update(node.names)
        elif isinstance(node, ast.ClassDef | Function):
            bound.add(node.name)
        elif (name := _name_of(node)) and not isinstance(getattr(node, "ctx", None), ast.Load):
            bound.add(name)
        if not isinstance(node, ast.Lambda | Function):
            pending += ast.iter_child_nodes(node)
    yield from bound - outer
