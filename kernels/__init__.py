"""Custom ops and built-in kernels: compiled by XLA when called eagerly, and inlined in a graph."""

from fusetape.kernels.activations.registry import get_activation, register_activation
from fusetape.kernels.benchmarking import benchmark_op
from fusetape.kernels.fusion import fused_op
from fusetape.kernels.gradient_check import check_gradients
from fusetape.kernels.native.op import native_op
from fusetape.kernels.ops.attention import attention
from fusetape.kernels.ops.cross_entropy import dense_cross_entropy
from fusetape.kernels.ops.dense import dense, gated_dense
from fusetape.kernels.ops.dropout import dropout
from fusetape.kernels.ops.layer_norm import layer_norm
from fusetape.kernels.ops.rms_norm import rms_norm
from fusetape.kernels.ops.switch import switch
from fusetape.kernels.version import __version__

__all__ = [
    "__version__",
    "attention",
    "benchmark_op",
    "check_gradients",
    "dense",
    "dense_cross_entropy",
    "dropout",
    "fused_op",
    "gated_dense",
    "get_activation",
    "layer_norm",
    "native_op",
    "register_activation",
    "rms_norm",
    "switch",
]
