"""Ops that compute each element of their output from the same element of each broadcast input."""

import tensorflow as tf

from fusetape.kernels.graph.blocks import Node
from fusetape.loops.sharding.signature import ShardingRule, Signature, label_axes

_OPS = """
    Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor Cast Ceil
    CheckNumerics ClipByValue Cos Cosh Digamma DivNoNan Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1 Floor
    FloorDiv FloorMod Greater GreaterEqual Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad LeftShift Less
    LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual
    OnesLike Pow PreventGradient RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad RightShift
    Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Snapshot Softplus
    SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference StopGradient Sub Tan Tanh
    TanhGrad Xdivy XlaOptimizationBarrier Xlog1py Xlogy ZerosLike
""".split()  # noqa: SIM905
_INTEGER_CHECKING_OPS = ("FloorDiv", "FloorMod", "Pow", "RealDiv")


def _label_broadcast(node: Node) -> Signature | None:
    """Broadcasting aligns the last axes, so each label counts from the end."""
    if len(node.outputs) != 1:
        return None
    inputs = [range(-value.shape.rank, 0) for value in node.inputs]
    checks_integers = node.type in _INTEGER_CHECKING_OPS and node.outputs[0].dtype.is_integer
    checks_values = checks_integers or node.type == "CheckNumerics"
    return Signature(inputs, [range(-node.outputs[0].shape.rank, 0)], checks_values=checks_values)


def _label_leading_axes(node: Node) -> Signature:
    """`Select` may have one condition for each row, and `Bitcast` may add or remove a last axis."""
    return Signature(list(map(label_axes, node.inputs)), [label_axes(node.outputs[0])])


def _label_bias_add(node: Node) -> Signature:
    x = node.inputs[0]
    channel_axis = 1 if node.get_attr("data_format") == "NCHW" else x.shape.rank - 1
    labels = label_axes(x, [channel_axis])
    if node.type == "BiasAddGrad":
        return Signature([labels], [()], is_summed=True)
    return Signature([labels], [labels])


def _label_ensure_shape(node: Node) -> Signature | None:
    if not node.inputs[0].shape.is_compatible_with(node.get_attr("shape")):
        return None
    labels = label_axes(node.inputs[0])
    return Signature([labels], [labels], emit=lambda inputs, _: [tf.identity(inputs[0])])


RULES: dict[str, ShardingRule] = {
    **dict.fromkeys(_OPS, _label_broadcast),
    **dict.fromkeys(("Bitcast", "Select"), _label_leading_axes),
    **dict.fromkeys(("BiasAdd", "BiasAddGrad"), _label_bias_add),
    "EnsureShape": _label_ensure_shape,
}
