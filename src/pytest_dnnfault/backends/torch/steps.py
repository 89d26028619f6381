"""Finds what lies before a step: an operation that can turn a small change into a large one."""

from dataclasses import dataclass

from ..dependence import upstream
from .deprecated_int8 import is_quantized
from .quantization import DEQUANTIZERS, QUANTIZERS, may_round_inputs
from .trace import Op, Trace, is_faultable

# Only what is listed counts as continuous, so an unknown operation costs speed and never a result.
_CONTINUOUS = {
    name
    for names in (
        "alias joined cat chunk clone concat concatenate contiguous copy detach expand expand_as flatten flip getitem",
        "gather index_select movedim narrow pad permute pixel_shuffle pixel_unshuffle channel_shuffle repeat",
        "repeat_interleave reshape roll select slice split split_with_sizes squeeze stack t T mT swapaxes tile",
        "transpose unbind unflatten unfold unsafe_view unsqueeze view view_as reshape_as setitem fold",
        "to to_copy float half bfloat16 double type_as tril triu where masked_fill embedding",
        "add radd iadd sub rsub isub mul rmul imul div truediv rtruediv rdiv itruediv neg pow square sqrt rsqrt",
        "abs exp log log1p sin cos erf lerp addcmul reciprocal clamp clamp_min clamp_max clip maximum minimum",
        "linear bilinear addmm baddbmm bmm einsum matmul mm mv conv1d conv2d conv3d convolution",
        "conv_transpose1d conv_transpose2d conv_transpose3d interpolate upsample_bilinear2d upsample_nearest2d",
        "sum mean var std var_mean norm linalg_norm linalg_vector_norm logsumexp cumsum amax amin max min",
        "batch_norm group_norm instance_norm layer_norm rms_norm local_response_norm normalize",
        "native_batch_norm_legit_no_training native_layer_norm native_group_norm weight_norm",
        "relu relu6 leaky_relu prelu elu celu selu gelu glu silu mish hardswish hardsigmoid hardtanh",
        "sigmoid log_sigmoid tanh softplus softsign softmax log_softmax",
        # Its one step lies far beyond all clean values. docs/pools.md tells why that is safe.
        "bound",
        "dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout",
        "scaled_dot_product_attention multi_head_attention_forward lstm gru rnn_tanh rnn_relu lstm_cell gru_cell",
    )
    for name in names.split()
}
_CONTINUOUS_ENDINGS = ("pool1d", "pool2d", "pool3d", "_with_indices")
# These read a tensor's form alone.
_BLIND = ("zeros_like", "ones_like", "full_like", "empty_like")
_ROUNDING_MODES = ("floor", "trunc")


@dataclass(frozen=True)
class BeforeSteps:
    """The operations whose results reach a step, and the weights that do."""

    ops: set[int]
    weights: set[str]


def before_steps(trace: Trace) -> BeforeSteps:
    """Python code that looks at values is a step too."""
    if not trace.is_complete:
        return BeforeSteps(set(range(len(trace.ops))), set().union(*(op.weights for op in trace.ops)))
    links = trace.links()
    needed = upstream(links, [trace.output, *trace.escaped]).values
    steps = [trace.ops[number] for number in needed if _is_step(trace.ops[number])]
    ops = upstream(links, trace.escaped.union(*(step.sources for step in steps))).values
    readers = [*steps, *(trace.ops[number] for number in ops)]
    return BeforeSteps(ops, trace.steering_weights.union(*(op.weights for op in readers)))


def before_rounding(trace: Trace) -> BeforeSteps:
    """The same for a rounding to eight bits, which is no step."""
    rounding = [number for number, op in enumerate(trace.ops) if _rounds(op)]
    ops = upstream(trace.links(), rounding).values
    return BeforeSteps(ops, set().union(*(trace.ops[number].weights for number in ops)))


def _rounds(op: Op) -> bool:
    if op.name in QUANTIZERS:
        return op.like.element_size() == 1
    return is_quantized(op.like) and (op.name == "packed" or _is_continuous(op))


def _is_continuous(op: Op) -> bool:
    return op.name in _CONTINUOUS or op.name in DEQUANTIZERS or op.name.endswith(_CONTINUOUS_ENDINGS)


def _is_step(op: Op) -> bool:
    if op.function is None or op.name in _BLIND or _rounds(op):
        return False
    # A comparison, an argmax and a cast to integers all end here.
    if not is_faultable(op.like) or op.like.element_size() == 1 or any(map(may_round_inputs, op.leaves)):
        return True
    if any(isinstance(leaf, str) and leaf in _ROUNDING_MODES for leaf in op.leaves):
        return True
    return not _is_continuous(op)
