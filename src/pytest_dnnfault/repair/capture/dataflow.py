"""A script's dataflow graph. Its nodes are variables, attributes, calls and functions' results."""

import ast
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Name(NamedTuple):
    """A variable. `scope` is the module or function that binds it, or None where the script does not."""

    scope: ast.AST | None
    text: str


# Where the names come from that `from library import *` brings.
_STAR = Name(None, "*")


class ScriptFlow(ast.NodeVisitor):
    """The order of statements is ignored, so the graph may hold flows that never happen, but misses none."""

    def __init__(self, tree: ast.Module) -> None:
        self._edges: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        self._libraries: set[Hashable] = set()
        self._variables: dict[ast.AST, Name] = {}
        self._scopes: list[tuple[ast.AST, set[str]]] = []
        self._functions = {node.name: node for node in ast.walk(tree) if isinstance(node, Function)}
        self._resolve(tree)
        self._current: list[Function] = []
        self.visit(tree)

    @property
    def names(self) -> set[str]:
        """Of all the script's variables, in any scope."""
        return {variable.text for variable in self._variables.values()}

    def relevant(self, names: Iterable[str]) -> set[Hashable]:
        """What is, or follows from, a library's name or one of the user's.

        Any import outside the standard library counts, since a model can be defined in another file.
        """
        wanted = set(names)
        named = [variable for variable in self._variables.values() if variable.text in wanted]
        return self.following([*self._libraries, *named])

    def following(self, sources: Iterable[Hashable]) -> set[Hashable]:
        """A depth-first walk."""
        found = set()
        pending = list(sources)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += self._edges[node]
        return found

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
            self._edges[node] |= reached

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
                self._libraries |= {self._variables[a] for a in aliases if _is_library(a.name)}
            case ast.ImportFrom(module=module, names=aliases) if _is_library(module or ""):
                self._libraries |= {self._variables[alias] for alias in aliases} | {_STAR}
            case ast.Name() if self._variables[node].scope is None:
                self._edges[_STAR].add(self._variables[node])
            case ast.ClassDef(bases=bases):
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
                self._flow(value, self._current[-1:])
            case ast.Call():
                self._call(node)
        if isinstance(node, Function):
            self._current.append(node)
        super().generic_visit(node)
        if isinstance(node, Function):
            self._current.pop()

    def _call(self, call: ast.Call) -> None:
        name = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
        for operand in (call.func, *call.args, *call.keywords):
            self._flow(operand, [call])
        if isinstance(call.func, ast.Attribute) and name in ("append", "extend"):
            self._edges[call].update(self.reads(call.func.value))
        if (function := self._functions.get(name)) is not None:
            self._edges[function].add(call)
            self._pass_arguments(call, function)

    def _pass_arguments(self, call: ast.Call, function: Function) -> None:
        positional = [*function.args.posonlyargs, *function.args.args]
        if isinstance(call.func, ast.Attribute):
            # A method's first parameter is its object.
            positional = positional[1:]
        for argument, parameter in zip(call.args, positional, strict=False):
            self._flow(argument, [self._variables[parameter]])
        for keyword in call.keywords:
            if keyword.arg is not None:
                self._flow(keyword, [Name(function, keyword.arg)])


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
