"""A script's dataflow graph. Its nodes are variables, attributes, calls and functions' results."""

import ast
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Dataflow(ast.NodeVisitor):
    """The order of statements is ignored, so the graph may hold flows that never happen, but misses none."""

    def __init__(self, tree: ast.Module) -> None:
        self._edges: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        self._libraries: set[Hashable] = set()
        self._variables: dict[ast.AST, Hashable] = {}
        self._scopes: list[tuple[ast.AST, set[str]]] = []
        self._functions = {node.name: node for node in ast.walk(tree) if isinstance(node, Function)}
        self._resolve(tree)
        self._current: list[Function] = []
        self.visit(tree)

    @property
    def names(self) -> set[str]:
        return {key[1] for key in self._variables.values() if isinstance(key, tuple)}

    def relevant(self, names: Iterable[str]) -> set[Hashable]:
        """What is, or follows from, a library's name or one of the user's.

        Any import outside the standard library counts, since a model can be defined in another file.
        """
        wanted = set(names)
        named = [key for key in self._variables.values() if isinstance(key, tuple) and key[1] in wanted]
        return self.following([*self._libraries, *named])

    def following(self, sources: Iterable[Hashable]) -> set[Hashable]:
        """A depth-first walk."""
        found, pending = set(), list(sources)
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
            self._variables[node] = (scope, name)
        for child in ast.iter_child_nodes(node):
            self._resolve(child)
        if opens_scope:
            self._scopes.pop()
        if isinstance(node, ast.ClassDef | Function):
            self._variables[node] = (self._scopes[-1][0], node.name)

    def _flow(self, source: ast.AST, targets: Iterable[Hashable]) -> None:
        reached = set(targets)
        for node in self.reads(source):
            self._edges[node] |= reached

    def _assign(self, value: ast.AST, target: ast.AST) -> None:
        if (
            isinstance(value, ast.Tuple)
            and isinstance(target, ast.Tuple)
            and len(value.elts) == len(target.elts)
        ):
            for own_value, own_target in zip(value.elts, target.elts, strict=True):
                self._assign(own_value, own_target)
        else:
            self._flow(value, [target.attr] if isinstance(target, ast.Attribute) else self.reads(target))

    def generic_visit(self, node: ast.AST) -> None:
        match node:
            case ast.Import(names=aliases):
                self._libraries |= {self._variables[a] for a in aliases if _is_library(a.name)}
            case ast.ImportFrom(module=module, names=aliases) if _is_library(module or ""):
                self._libraries |= {self._variables[alias] for alias in aliases} | {(None, "*")}
            case ast.Name() if self._variables[node][0] is None:  # type: ignore[index]
                self._edges[None, "*"].add(self._variables[node])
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
        for part in (call.func, *call.args, *call.keywords):
            self._flow(part, [call])
        if isinstance(call.func, ast.Attribute) and name in ("append", "extend"):
            self._edges[call].update(self.reads(call.func.value))
        if (function := self._functions.get(name)) is not None:
            self._edges[function].add(call)
            signature = function.args
            positional = [*signature.posonlyargs, *signature.args][isinstance(call.func, ast.Attribute) :]
            for argument, parameter in zip(call.args, positional, strict=False):
                self._flow(argument, [self._variables[parameter]])
            for keyword in call.keywords:
                self._flow(keyword, [(function, keyword.arg)])


def _is_library(module: str) -> bool:
    return module.partition(".")[0] not in sys.stdlib_module_names


def _name_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return node.id if isinstance(node, ast.Name) else node.arg if isinstance(node, ast.arg) else None


def _bound_in(scope: ast.AST) -> Iterator[str]:
    """The names that a module or function binds itself."""
    pending, bound, outer = list(ast.iter_child_nodes(scope)), set(), set()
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
