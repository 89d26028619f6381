"""A bound as a function in the file itself, made of standard operators. Any runtime can write it out."""

import re

import onnx
from onnx import helper

from ..bounds import BOUND, Bound

DOMAIN = "pytest_dnnfault"
# A bound with an axis has it in its function's name, such as "BoundAlong1" for the last.
_WITH_AXIS = re.compile(rf"{BOUND}Along(\d+)")
_FIRST_WITH_WHERE = 9
_FIRST_WITH_AXES_AS_INPUT = 13


def function_of(bound: Bound, opset: int) -> onnx.FunctionProto:
    """It takes the values, `low`, `high` and `fill`, and with an axis also `most`."""
    if opset < _FIRST_WITH_WHERE:
        raise ValueError(
            f"The model has opset {opset}, and a bound needs {_FIRST_WITH_WHERE}. Convert it with "
            "onnx.version_converter."
        )
    name = bound.kind
    inputs = ["values", "low", "high", "fill"]
    nodes = [
        helper.make_node("Greater", ["values", "low"], ["above"]),
        helper.make_node("Less", ["values", "high"], ["below"]),
        helper.make_node("And", ["above", "below"], ["inside"]),
    ]
    if bound.axis is not None:
        name = f"{BOUND}Along{-bound.axis}"
        inputs.append("most")
        nodes += _keeping_lost_rows(bound.axis, opset)
    nodes.append(helper.make_node("Where", [nodes[-1].output[0], "values", "fill"], ["result"]))
    return helper.make_function(DOMAIN, name, inputs, ["result"], nodes, [helper.make_opsetid("", opset)])


def _keeping_lost_rows(axis: int, opset: int) -> list[onnx.NodeProto]:
    counting = [helper.make_node("ReduceSum", ["ones"], ["count"], axes=[axis])]
    if opset >= _FIRST_WITH_AXES_AS_INPUT:
        counting = [
            helper.make_node("Constant", [], ["axes"], value_ints=[axis]),
            helper.make_node("ReduceSum", ["ones", "axes"], ["count"]),
        ]
    return [
        helper.make_node("Not", ["inside"], ["outside"]),
        helper.make_node("Cast", ["outside"], ["ones"], to=onnx.TensorProto.FLOAT),
        *counting,
        helper.make_node("Greater", ["count", "most"], ["lost"]),
        helper.make_node("Or", ["inside", "lost"], ["kept"]),
    ]


def bound_kind(node: onnx.NodeProto) -> str | None:
    """BOUND or MONITOR, or None for any other node."""
    if node.domain != DOMAIN:
        return None
    return BOUND if _WITH_AXIS.fullmatch(node.op_type) else str(node.op_type)


def counted_axis(node: onnx.NodeProto) -> int | None:
    """The `axis` of a bound."""
    found = _WITH_AXIS.fullmatch(node.op_type)
    return -int(found[1]) if found else None
