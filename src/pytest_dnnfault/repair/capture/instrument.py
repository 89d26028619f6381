"""Adds calls of the recorder to a module's syntax tree, at the relevant nodes of its dataflow alone.

With numbers for locations, and R for the recorder:

    for rows in batches:                      with R.loop(0):
        right += model(x[rows]) == labels         for rows in R.counted(batches):
                                                      right += R.comparison(1, True,
                                                          R.callee(2, model)(x[R.index(3, rows)]), labels)
"""

import ast
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

from .dataflow import Function, ModuleFlow, called_name
from .imports import IMPORT_FUNCTIONS

RECORDER = "__dnnfault__"
# A data set runs these for each sample, and they hold no training.
_PER_SAMPLE = {"__getitem__", "__getitems__", "__len__"}
# Numba compiles a function's bytecode, and Keras saves that of a `Lambda` layer.
_BYTECODE_READERS = {"jit", "njit", "vectorize", "guvectorize", "stencil", "cfunc", "jitclass", "Lambda"}
# Libraries read these as they are written.
_ANNOTATIONS = ("annotation", "returns", "type_params")


@dataclass(frozen=True)
class Location:
    """A call, a comparison, a subscript or a loop in the source, and what each of its operands reads."""

    node: ast.AST
    operands: list[set[Hashable]]


class Instrumenter(ast.NodeTransformer):
    """The recorder is told of a location by its position in `locations`, which all modules add to."""

    def __init__(
        self, flow: ModuleFlow, names: Collection[str], locations: list[Location], in_script: bool
    ) -> None:
        self._flow = flow
        self._names = names
        self._relevant = flow.relevant(names)
        self._locations = locations
        self._in_script = in_script

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if any(map(_reads_bytecode, getattr(node, "decorator_list", ()))):
            return node
        annotations = {name: vars(node).pop(name) for name in _ANNOTATIONS if name in vars(node)}
        super().generic_visit(node)
        vars(node).update(annotations)
        return node

    def visit_FunctionDef(self, node: Function) -> ast.AST:
        relevant = self._relevant
        if node.name in _PER_SAMPLE:
            self._relevant = set()
        self.generic_visit(node)
        self._relevant = relevant
        return node

    def _matters(self, expression: ast.AST) -> bool:
        return not self._relevant.isdisjoint(self._flow.reads(expression))

    def _is_watched(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and self._matters(node) and not self._flow.is_built_in(node.func)

    def _number(self, node: ast.AST, operands: Collection[ast.expr] = ()) -> ast.Constant:
        self._locations.append(Location(node, [set(self._flow.reads(operand)) for operand in operands]))
        return ast.Constant(len(self._locations) - 1)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if _reads_bytecode(node):
            return node
        if called_name(node) in IMPORT_FUNCTIONS:
            self.generic_visit(node)
            return _recorded(node, "imported", node)
        if not self._is_watched(node):
            return self.generic_visit(node)
        # In `predicted.eq(labels)` the object counts as the first operand.
        owner = node.func.value if isinstance(node.func, ast.Attribute) else ast.Constant(None)
        number = self._number(node, [owner, *node.args])
        self.generic_visit(node)
        node.func = _recorded(node.func, "callee", number, node.func)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        operands = [node.left, *node.comparators]
        is_equality = len(node.ops) == 1 and isinstance(node.ops[0], ast.Eq | ast.NotEq)
        if (
            not is_equality
            or any(isinstance(each, ast.Constant) for each in operands)
            or not self._matters(node)
        ):
            return self.generic_visit(node)
        number = self._number(node, operands)
        self.generic_visit(node)
        equal = ast.Constant(isinstance(node.ops[0], ast.Eq))
        return _recorded(node, "comparison", number, equal, node.left, *node.comparators)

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
        return _recorded(index, "index", self._number(index), index)

    def _may_reach_a_model(self, loop: ast.AST) -> bool:
        """A call that is not watched may still be of a function that calls the model."""
        calls = (node for node in ast.walk(loop) if isinstance(node, ast.Call))
        return bool(self._relevant) and any(not self._flow.is_built_in(call.func) for call in calls)

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> ast.AST:
        matters = self._may_reach_a_model(node)
        self.generic_visit(node)
        for clause in node.generators:
            if matters and not clause.is_async:
                clause.iter = _recorded(clause.iter, "items", self._number(clause), clause.iter)
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_For(self, node: ast.For | ast.While) -> ast.AST:
        matters = self._may_reach_a_model(node)
        may_end_early = any(map(_may_end_a_loop, ast.walk(node)))
        self.generic_visit(node)
        if isinstance(node, ast.For):
            node.body = [*self._notes(node.target), *node.body]
            if matters and not may_end_early:
                node.iter = _recorded(node.iter, "counted", node.iter)
        if not matters:
            return node
        block = ast.withitem(_recorded(node, "loop", self._number(node)))
        return ast.copy_location(ast.With([block], [node]), node)

    visit_While = visit_For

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
                arguments = (
                    ast.Constant(self._in_script),
                    ast.Constant(node.id),
                    ast.Name(node.id, ast.Load()),
                )
                notes.append(ast.Expr(_recorded(node, "variable", *arguments)))
        return notes


def _may_end_a_loop(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return called_name(node) in ("exit", "quit")
    return isinstance(node, ast.Break | ast.Return | ast.Raise | ast.Yield | ast.YieldFrom)


def _reads_bytecode(callee: ast.expr) -> bool:
    """Of a call, or of a decorator with or without arguments."""
    call = callee if isinstance(callee, ast.Call) else ast.Call(callee, [], [])
    return called_name(call) in _BYTECODE_READERS


def _recorded(place: ast.AST, method: str, *arguments: ast.expr) -> ast.Call:
    """A call of the recorder, which a traceback shows at `place`."""
    function = ast.Attribute(ast.Name(RECORDER, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), place)
