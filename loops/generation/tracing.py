"""Traces a language model for sequences of unknown length, so that one graph describes every length.

That holds only if the user's Python code cannot read the length, so it receives a tensor for `x.shape[1]`.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels import context
from fusetape.kernels.graph.blocks import Block, Node, build_block
from fusetape.kernels.native.builtin import dispatch
from fusetape.kernels.types import ConcreteFunction
from fusetape.kernels.xla.patches import SharedPatch
from fusetape.kernels.xla.tracing import convert_with_autograph, disable_autograph, get_shape_list
from fusetape.layers.attention import Attention
from fusetape.layers.attention_cache import AttentionOperands
from fusetape.loops.engine.tracer import Tracer

# The op that stands for the core of an Attention layer. It is never executed.
_MARKER_OP = "PyFuncStateless"
# These packages treat an unknown size correctly.
_LIBRARY_PACKAGES = ("fusetape", "keras", "tensorflow", "tf_keras")
_FUNCTION_CLASS = type(tf.function(lambda: None))
_call_function = _FUNCTION_CLASS.__call__
_shape_property: Any = Tensor.shape
_get_shape_method = Tensor.get_shape


class AttentionCall(NamedTuple):
    """One call of an Attention layer. A layer that is applied twice has two."""

    layer: Attention
    operands: AttentionOperands


class ModelTrace(NamedTuple):
    """A model's forward pass.

    Attributes:
        function: The trace, which owns the graph.
        block: Its nodes. The first input is the tokens, and the only output is the logits.
        attention_calls: By node, whose inputs are the query, key and value, and any padding mask.
    """

    function: ConcreteFunction
    block: Block
    attention_calls: dict[Node, AttentionCall]


def trace_model(
    tracer: Tracer, compute_logits: Callable[[Tensor], Tensor], spec: tf.TensorSpec
) -> ModelTrace:
    """Traces `compute_logits` for tokens of `spec`, with one node for the core of each Attention call."""
    calls: dict[str, AttentionCall] = {}

    def trace_attention(layer: Attention, operands: AttentionOperands) -> Tensor:
        token = f"fusetape_attention_{len(calls)}"
        calls[token] = AttentionCall(layer, operands)
        query, key, value, key_mask, *_ = operands
        inputs = [query, key, value] if key_mask is None else [query, key, value, key_mask]
        (output,) = tf.raw_ops.PyFuncStateless(input=inputs, token=token, Tout=[query.dtype], name="core")
        output.set_shape(query.shape)
        return output

    def run_model(tokens: Tensor) -> Tensor:
        with dispatch.disable_kernels(), context.override_context(trace_attention=trace_attention):
            return compute_logits(tokens)

    with _PATCH:
        function = tracer.trace_function(run_model, [spec], use_xla=True)
    block = build_block(function.graph, inlines_jit_calls=True)
    markers = [node for node in block.iter_nodes() if node.type == _MARKER_OP]
    return ModelTrace(function, block, {node: calls[node.get_attr("token")] for node in markers})


@disable_autograph
class _SymbolicShape(tuple[int | Tensor, ...]):
    """A shape with a tensor for each unknown size. A method of `tf.TensorShape` that it lacks raises."""

    @property
    def rank(self) -> int:
        return len(self)

    ndims = rank

    def as_list(self) -> list[int | Tensor]:
        return list(self)

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return _SymbolicShape(item) if isinstance(index, slice) else item

    def __add__(self, other: Any) -> "_SymbolicShape":
        return _SymbolicShape([*self, *other])

    def __radd__(self, other: Any) -> "_SymbolicShape":
        return _SymbolicShape([*other, *self])

    def __eq__(self, other: Any) -> bool:
        return list(self) == list(other)  # which raises if it depends on an unknown size

    def __ne__(self, other: Any) -> bool:
        return not self == other


def _is_tracing() -> bool:
    return context.get_context().trace_attention is not None


@disable_autograph
def _get_shape(x: Tensor) -> object:
    """Replaces `Tensor.shape` and `Tensor.get_shape`."""
    shape = _shape_property.fget(x)
    if not _is_tracing() or shape.is_fully_defined():
        return shape
    frame: Any = sys._getframe(1)
    while _get_module_name(frame).startswith("tensorflow.python.autograph.impl"):  # it forwards user calls
        frame = frame.f_back
    return shape if _is_library_frame(frame) else _SymbolicShape(get_shape_list(x))


def _get_module_name(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_library_frame(frame: Any) -> bool:
    return _get_module_name(frame).partition(".")[0] in _LIBRARY_PACKAGES


@disable_autograph
@functools.wraps(_call_function)
def _inline_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Replaces the call of a `tf.function`, whose cached traces must not be shared with other callers."""
    if _is_tracing():
        return convert_with_autograph(function.python_function)(*args, **kwargs)
    return _call_function(function, *args, **kwargs)


def _set_methods(shape: property, get_shape: Callable[..., Any], call: Callable[..., Any]) -> None:
    Tensor.shape = shape
    Tensor.get_shape = get_shape
    _FUNCTION_CLASS.__call__ = call


_PATCH = SharedPatch(
    apply=lambda: _set_methods(property(_get_shape), _get_shape, _inline_function),
    revert=lambda: _set_methods(_shape_property, _get_shape_method, _call_function),
)
