"""What is known of ONNX's operators, by their names."""

from collections.abc import Iterator
from typing import Any

import onnx

from ..bounds import BOUND, MONITOR
from .bounds import DOMAIN


def _names(*lines: str) -> frozenset[str]:
    return frozenset(name for line in lines for name in line.split())


# The operators of any other domain may do anything.
KNOWN_DOMAINS = ("", "ai.onnx", "com.microsoft", DOMAIN)
RESHAPES = _names("Reshape Flatten Squeeze Unsqueeze Identity Dropout")
MOVES = RESHAPES | _names("Transpose Expand")
# These read only the form of their input.
BLIND = _names("Shape Size")
RANDOM = _names("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Multinomial Bernoulli")
QUANTIZERS = _names("QuantizeLinear DynamicQuantizeLinear")
DEQUANTIZER = "DequantizeLinear"
# A device applies these to its accumulators, before it stores the result.
CLAMPS = _names("Relu Clip")
WITH_KERNELS = _names(
    "Conv ConvTranspose Gemm MatMul FusedConv FusedGemm ConvInteger MatMulInteger QLinearConv QLinearMatMul QGemm"
)
ELEMENTWISE = _names(
    "Abs Add Cast Celu Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Max Min Mish Mul Neg Pow PRelu",
    "Reciprocal Relu Selu Sigmoid Softplus Softsign Sqrt Sub Sum Tanh QuickGelu",
    "QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu",
)
CONTINUOUS = (
    ELEMENTWISE
    | MOVES
    # Their one step lies far beyond all clean values. docs/pools.md tells why that is safe.
    | {BOUND, MONITOR}
    | _names(
        "Conv ConvTranspose Gemm MatMul Einsum FusedConv FusedGemm FusedMatMul MatMulNBits DequantizeLinear",
        "AveragePool MaxPool GlobalAveragePool GlobalMaxPool LpPool Resize Upsample Pad Concat Split Slice Tile",
        "Gather GatherND GatherElements Where Trilu DepthToSpace SpaceToDepth Sin Cos Mean CumSum CastLike",
        "ReduceMean ReduceSum ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp",
        "BatchNormalization InstanceNormalization LayerNormalization GroupNormalization RMSNormalization LRN",
        "LpNormalization Softmax LogSoftmax LSTM GRU RNN Attention MultiHeadAttention BiasGelu FastGelu",
        "SkipLayerNormalization EmbedLayerNormalization",
    )
)
# These are continuous but for their rounding to eight bits.
FINELY_ROUNDED = QUANTIZERS | _names(
    "QLinearConv QLinearMatMul QGemm QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearConcat",
    "QLinearGlobalAveragePool QLinearAveragePool QLinearSoftmax ConvInteger MatMulInteger",
    "DynamicQuantizeMatMul MatMulIntegerToFloat",
)
# The inputs whose values decide the size of an output.
SIZING_SLOTS = {
    **dict.fromkeys(["Reshape", "Expand", "Tile", "TopK", "Split", "OneHot", "Squeeze", "Unsqueeze"], (1,)),
    **dict.fromkeys(["NonZero", "Unique", "ConstantOfShape", "If"], (0,)),
    "Upsample": (1,),
    "Compress": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
}
# These refuse scales that are far apart.
CHECKING = _names("QLinearGlobalAveragePool QLinearAveragePool QLinearSoftmax")
# The inputs that hold a bias in 32-bit integers.
BIAS_SLOTS = {"DequantizeLinear": 0, "QLinearConv": 8, "QGemm": 6}


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The branches of an If, or the body of a Loop or Scan."""
    return [each.g for each in node.attribute if each.type == onnx.AttributeProto.GRAPH]


def nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node, and all in its subgraphs."""
    yield node
    for graph in subgraphs_of(node):
        for inner in graph.node:
            yield from nested(inner)


def operands_of(node: onnx.NodeProto) -> list[str]:
    """Each tensor that it reads, once. A subgraph reads tensors from outside by their names."""
    names = list(node.input)
    for graph in subgraphs_of(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in operands_of(inner)]
        names += [name for name in (*read, *(each.name for each in graph.output)) if name not in own]
    return list(dict.fromkeys(filter(None, names)))
