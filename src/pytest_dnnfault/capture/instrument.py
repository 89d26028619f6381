"""Adds probes to a script's syntax tree, at the relevant nodes of its dataflow alone."""

import ast
from collections.abc import Collection, Hashable
from typing import Any

from .dataflow import Dataflow

RECORDER = "__dnnfault__"


class Instrumenter(ast.NodeTransformer):
    """Probes get a number. `calls` has each one's node, and `operands` what each of its operands reads."""

    def __init__(self, flow: Dataflow, names: Collection[str]) -> None:
        self._flow, self._names, self._relevant = flow, names, flow.relevant(names)
        self.calls: list[Hashable] = []
        self.operands: list[list[set[Hashable]]] = []

    def _matters(self, expression: ast.AST) -> bool:
        return not self._relevant.isdisjoint(self._flow.reads(expression))

    def _number(self, node: ast.AST, operands: list[ast.expr]) -> ast.Constant:
        self.calls.append(node)
        self.operands.append([set(self._flow.reads(operand)) for operand in operands])
        return ast.Constant(len(self.calls) - 1)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not self._matters(node):
            return self.generic_visit(node)
        # In `predicted.eq(labels)` the object counts as the first operand.
        owner = node.func.value if isinstance(node.func, ast.Attribute) else ast.Constant(None)
        number = self._number(node, [owner, *node.args])
        self.generic_visit(node)
        node.func = _probe("callee", number, node.func)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1 or not isinstance(node.ops[0], ast.Eq | ast.NotEq) or not self._matters(node):
            return self.generic_visit(node)
        number = self._number(node, [node.left, *node.comparators])
        self.generic_visit(node)
        node.left = _probe("operand", number, ast.Constant(0), node.left)
        node.comparators = [_probe("operand", number, ast.Constant(1), node.comparators[0])]
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = node.iter if node.is_async else _probe("loop", node.iter)
        return node

    def visit_For(self, node: ast.For) -> Any:
        self.generic_visit(node)
        node.iter, node.body = _probe("loop", node.iter), [*self._notes(node.target), *node.body]
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        return [self.generic_visit(node), *self._notes(*node.targets)]

    def visit_AugAssign(self, node: ast.AugAssign | ast.AnnAssign) -> Any:
        return [self.generic_visit(node), *(self._notes(node.target) if node.value else ())]

    visit_AnnAssign = visit_AugAssign

    def _notes(self, *targets: ast.AST) -> list[ast.stmt]:
        stored = [
            n
            for t in targets
            for n in ast.walk(t)
            if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        ]
        named = [node.id for node in stored if node.id in self._names]
        return [
            ast.Expr(_probe("variable", ast.Constant(name), ast.Name(name, ast.Load()))) for name in named
        ]


def _probe(method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(RECORDER, ast.Load()), method, ast.Load()), list(arguments), [])
