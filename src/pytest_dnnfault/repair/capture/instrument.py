"""Adds calls of the recorder to a script's syntax tree, at the relevant nodes of its dataflow alone."""

import ast
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

from .dataflow import ScriptFlow

RECORDER = "__dnnfault__"


@dataclass(frozen=True)
class Location:
    """A call, a comparison or a subscript in the script, and what each of its operands reads."""

    node: ast.AST
    operands: list[set[Hashable]]


class Instrumenter(ast.NodeTransformer):
    """The recorder is told of a location by its position in `locations`."""

    def __init__(self, flow: ScriptFlow, names: Collection[str]) -> None:
        self._flow = flow
        self._names = names
        self._relevant = flow.relevant(names)
        self.locations: list[Location] = []

    def _matters(self, expression: ast.AST) -> bool:
        return not self._relevant.isdisjoint(self._flow.reads(expression))

    def _number(self, node: ast.AST, operands: list[ast.expr]) -> ast.Constant:
        self.locations.append(Location(node, [set(self._flow.reads(operand)) for operand in operands]))
        return ast.Constant(len(self.locations) - 1)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not self._matters(node):
            return self.generic_visit(node)
        # In `predicted.eq(labels)` the object counts as the first operand.
        owner = node.func.value if isinstance(node.func, ast.Attribute) else ast.Constant(None)
        number = self._number(node, [owner, *node.args])
        self.generic_visit(node)
        node.func = _recorded("callee", number, node.func)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1 or not isinstance(node.ops[0], ast.Eq | ast.NotEq) or not self._matters(node):
            return self.generic_visit(node)
        number = self._number(node, [node.left, *node.comparators])
        self.generic_visit(node)
        node.left = _recorded("operand", number, ast.Constant(0), node.left)
        node.comparators = [_recorded("operand", number, ast.Constant(1), node.comparators[0])]
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        """Only the first axis is of interest, since it holds the samples."""
        matters = isinstance(node.ctx, ast.Load) and self._matters(node.value)
        self.generic_visit(node)
        if not matters:
            return node
        if not isinstance(node.slice, ast.Tuple):
            node.slice = self._noted_index(node.slice)
        elif node.slice.elts:
            node.slice.elts[0] = self._noted_index(node.slice.elts[0])
        return node

    def _noted_index(self, index: ast.expr) -> ast.expr:
        if isinstance(index, ast.Constant | ast.Starred):
            return index
        return _recorded("index", self._number(index, []), index)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        if not node.is_async:
            node.iter = _recorded("loop", node.iter)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        node.iter = _recorded("loop", node.iter)
        node.body = [*self._notes(node.target), *node.body]
        return _with_recorder(node)

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        return _with_recorder(node)

    def visit_Assign(self, node: ast.Assign) -> Any:
        return [self.generic_visit(node), *self._notes(*node.targets)]

    def visit_AugAssign(self, node: ast.AugAssign | ast.AnnAssign) -> Any:
        notes = self._notes(node.target) if node.value else []
        return [self.generic_visit(node), *notes]

    visit_AnnAssign = visit_AugAssign

    def _notes(self, *targets: ast.AST) -> list[ast.stmt]:
        """Statements that report the requested names among these targets of an assignment."""
        notes: list[ast.stmt] = []
        for node in (each for target in targets for each in ast.walk(target)):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in self._names:
                value = ast.Name(node.id, ast.Load())
                notes.append(ast.Expr(_recorded("variable", ast.Constant(node.id), value)))
        return notes


def _recorded(method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(RECORDER, ast.Load()), method, ast.Load()), list(arguments), [])


def _with_recorder(loop: ast.stmt) -> ast.With:
    return ast.copy_location(ast.With([ast.withitem(ast.Name(RECORDER, ast.Load()))], [loop]), loop)
