"""Finds what lies before a step: an operation that can turn a small change into a large one."""

from .bounds import bound_kind
from .lineage import MOVES, READ, Lineage
from .operations import Operation

# Only what is listed counts as continuous, so an unknown operation costs speed and never a result.
_CONTINUOUS = MOVES.union(
    [READ],
    *(
        kinds.split()
        for kinds in (
            "BroadcastTo ConcatV2 DepthToSpace SpaceToDepth BatchToSpaceND SpaceToBatchND ExtractImagePatches",
            "Fill GatherNd GatherV2 ResourceGather MirrorPad Pack Pad PadV2 ReverseV2 Roll Select SelectV2",
            "Slice Split SplitV Tile Unpack IdentityN MatrixBandPart ResizeBilinear ResizeNearestNeighbor",
            "Abs Add AddN AddV2 BiasAdd ClipByValue Cos Erf Erfc Exp Log Log1p Maximum Minimum Mul Neg Pow",
            "RealDiv Reciprocal Rsqrt Sin Sqrt Square SquaredDifference Sub Cumsum Max Mean Min Sum",
            "BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum MatMul Conv Conv2D Conv3D DepthwiseConv2dNative",
            "Conv2DBackpropInput Conv3DBackpropInputV2 AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2 LRN",
            "FusedBatchNormV3 Elu LeakyRelu LogSoftmax Relu Relu6 Selu Sigmoid Softmax Softplus Softsign Tanh",
        )
    ),
)


def before_steps(lineage: Lineage) -> set[int]:
    """The ids of the tensors and variable handles whose values reach a step."""
    return lineage.read_by([operation for operation in lineage.live if _is_step(operation)])


def _is_step(operation: Operation) -> bool:
    # Its one step lies far beyond all clean values. docs/pools.md tells why that is safe.
    if bound_kind(operation.layer):
        return False
    # A comparison, an argmax and a cast to integers all give other types.
    gives_floats = all(each.dtype.is_floating and each.dtype.size > 1 for each in operation.outputs)
    return not (gives_floats and operation.kind in _CONTINUOUS)
