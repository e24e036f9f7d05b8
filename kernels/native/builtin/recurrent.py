"""An LSTM or GRU over whole sequences, with Keras's weight layout, as a built-in op."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.batched_calls import call_batched
from fusetape.kernels.native.builtin import launch
from fusetape.kernels.native.builtin.dispatch import BuiltinOp, Tensors, can_use_kernel
from fusetape.kernels.runtime_checks import skip_checks
from fusetape.kernels.xla import private

# The rows of the matmuls over one chunk of time steps. Their operands stay in the L2 cache.
_CHUNK_ROW_COUNT = 192
_MAX_TASK_COUNT = 16  # each task has its own copy of the weights' gradients
_MIN_TASK_FLOPS = 2**20
_MAX_UNPACKED_SIZE = 2**16  # in floats: a recurrent kernel that stays in the L2 cache
_TILE_ROW_COUNT = 4
_WEIGHT_COUNT = 3  # the kernel, the recurrent kernel and the bias
_CACHE_LINE_LENGTH = 16  # in floats


class Options(NamedTuple):
    """The options of a recurrent layer, named as in Keras. A GRU has `reset_after=True`."""

    is_lstm: bool
    return_sequences: bool
    go_backwards: bool
    zero_output_for_mask: bool


def supports_inputs(options: Options, x: object, mask: object, *weights_and_states: object) -> bool:
    """Returns whether the kernel can run now on these inputs of `run_layer`. It has no bounds checks."""
    tensors: list[Any] = [x, *weights_and_states]
    if not all(isinstance(tensor, Tensor) and tensor.dtype == tf.float32 for tensor in tensors):
        return False
    if not (tensors[0].shape.rank == 3 and can_use_kernel(*tensors)):
        return False
    batch_size, length, input_size = tensors[0].shape
    if not (mask is None or (isinstance(mask, Tensor) and mask.shape == [batch_size, length])):
        return False
    units = tensors[2].shape[0]
    width = (4 if options.is_lstm else 3) * units
    expected_shapes = [[input_size, width], [units, width], get_bias_shape(options, units)]
    expected_shapes += [[batch_size, units]] * (2 if options.is_lstm else 1)
    return [tensor.shape for tensor in tensors[1:]] == expected_shapes


def get_bias_shape(options: Options, units: int) -> list[int]:
    """Returns Keras's shape of the bias. A GRU has one row for its input and one for its state."""
    return [4 * units] if options.is_lstm else [2, 3 * units]


def run_layer(
    options: Options,
    reference: Callable[..., Tensors],
    x: Tensor,
    mask: Tensor | None,
    *weights_and_states: Tensor,
) -> list[Tensor]:
    """Runs the layer on inputs for which `supports_inputs` holds.

    Args:
        options: The layer's options.
        reference: The same function of the remaining arguments, in TensorFlow ops.
        x: Of shape (batch, steps, features).
        mask: Of shape (batch, steps), or None.
        *weights_and_states: The kernel, the recurrent kernel, the bias, and each initial state.

    Returns:
        The outputs, with a time axis that has size 1 without `return_sequences`, and each final state.
    """
    if mask is not None:
        mask = tf.cast(mask, tf.bool)
    expects_gradient = private.may_be_differentiated([x, *weights_and_states])
    create_call = functools.partial(_LayerCall, options, expects_gradient, private.may_be_differentiated([x]))
    op = BuiltinOp(
        functools.partial(_record_forward, create_call, expects_gradient),
        functools.partial(_record_backward, create_call),
        reference,
    )
    return op(x, mask, *weights_and_states)


def _record_forward(
    create_call: Callable[..., "_LayerCall"],
    saves_steps: bool,
    x: Tensor,
    mask: Tensor | None,
    *tensors: Tensor,
) -> tuple[Tensors, Tensors]:
    """Emits the forward pass as a batched call. The order of the saved rows depends on the batch size."""

    def emit_pass(x: Tensor, mask: Tensor | None, *others: Tensor) -> Tensors:
        states = others[:-_WEIGHT_COUNT]
        weights = others[-_WEIGHT_COUNT:]
        outputs, saved = create_call(x, weights).emit_forward(x, mask, *weights, *states)
        return [*outputs, *saved] if saves_steps else outputs

    weights = tensors[:_WEIGHT_COUNT]
    states = tensors[_WEIGHT_COUNT:]
    results = call_batched(emit_pass, [x, mask, *states], weights, is_always_split=True)
    return results[: 1 + len(states)], results[1 + len(states) :]


def _record_backward(
    create_call: Callable[..., "_LayerCall"],
    upstream: Tensors,
    saved: Tensors,
    x: Tensor,
    mask: Tensor | None,
    *tensors: Tensor,
) -> Tensors:
    """Emits the backward pass as a batched call, whose outputs 1 to 3 are the weights' gradients."""

    def emit_pass(x: Tensor, mask: Tensor | None, *others: Tensor) -> Tensors:
        remaining = iter(others)
        groups = [[next(remaining) for _ in group] for group in (upstream, saved, states, weights)]
        shard_upstream, shard_saved, shard_states, shard_weights = groups
        call = create_call(x, shard_weights)
        return call.emit_backward(shard_upstream, shard_saved, x, mask, *shard_weights, *shard_states)

    weights = tensors[:_WEIGHT_COUNT]
    states = tensors[_WEIGHT_COUNT:]
    batched = [x, mask, *upstream, *saved, *states]
    return call_batched(emit_pass, batched, weights, summed_outputs=(1, 2, 3), is_always_split=True)


class _LayerCall:
    """Emits the kernels of one call.

    The tapes tell which gradients to expect. The kernels omit the work for the others, which `tf.gradients`
    may request nevertheless. Then further calls compute them, which XLA otherwise removes as dead code.
    """

    def __init__(
        self, options: Options, expects_gradient: bool, expects_x_gradient: bool, x: Tensor, weights: Tensors
    ) -> None:
        self._options = options
        self._batch_size, self._length, self._input_size = x.shape
        self._units, self._width = weights[1].shape
        self._expects_gradient = expects_gradient
        self._expects_x_gradient = expects_x_gradient
        self._example_ranges = self._split_batch()
        max_example_count = max(stop - start for start, stop in self._example_ranges)
        self._chunk_length = min(self._length, max(_CHUNK_ROW_COUNT // max_example_count, 1))

    def emit_forward(self, x: Tensor, mask: Tensor | None, *tensors: Tensor) -> tuple[Tensors, Tensors]:
        outputs, state, *saved = self._run_forward(self._expects_gradient, x, mask, *tensors)
        outputs = tf.reshape(outputs, [self._batch_size, -1, self._units])
        return [self._mask_outputs(outputs, mask), *self._split_state(state)], saved

    def emit_backward(
        self, upstream: Tensors, saved: Tensors, x: Tensor, mask: Tensor | None, *tensors: Tensor
    ) -> Tensors:
        kernel, recurrent_kernel, bias, *_ = tensors
        if not self._expects_gradient:
            _, _, *saved = self._run_forward(True, x, mask, *tensors)
        inputs = [
            self._flatten_steps(self._mask_outputs(upstream[0], mask)),
            tf.concat(upstream[1:], 1),
            self._get_step_mask(mask),
            _pad_rows(tf.transpose(kernel)),
            _pack_panels(tf.transpose(recurrent_kernel)),
            *saved,
        ]
        results = self._run_backward(self._expects_x_gradient, inputs, bias)
        x_gradient, state_gradient, weight_gradients, bias_gradients, _ = results
        if not self._expects_x_gradient:
            with skip_checks():  # a check of its error code would keep the call alive
                x_gradient, *_ = self._run_backward(True, inputs, bias)
        task_count = len(self._example_ranges)
        weight_gradient = tf.add_n(tf.split(weight_gradients, task_count))
        return [
            self._order_steps(tf.reshape(x_gradient, x.shape)),
            *tf.split(weight_gradient, [self._input_size, self._units]),
            tf.reshape(tf.add_n(tf.split(bias_gradients, task_count)), bias.shape),
            *self._split_state(state_gradient),
        ]

    def _run_forward(self, saves_steps: bool, x: Tensor, mask: Tensor | None, *tensors: Tensor) -> Tensors:
        """Returns the outputs, the final state, and the two saved matrices."""
        from fusetape.kernels.native.builtin import recurrent_kernel  # which imports Numba

        kernel, recurrent_weights, bias, *initial_states = tensors
        state = tf.concat(initial_states, 1)
        inputs = [self._flatten_steps(self._order_steps(x)), self._get_step_mask(mask), state]
        inputs += [_pad_rows(kernel), _pack_panels(recurrent_weights), tf.reshape(bias, [1, -1])]
        output_length = self._length if self._options.return_sequences else 1
        row_count = self._batch_size * (self._length if saves_steps else self._chunk_length)
        shapes = [
            [self._batch_size, output_length * self._units],
            state.shape,
            [row_count, _get_row_stride(self._input_size + state.shape[1])],
            [row_count, 4 * self._units],
            [self._batch_size, self._width],
        ]
        function = recurrent_kernel.create_forward_kernel(self._options.is_lstm)
        return self._emit_kernel(function, saves_steps, inputs, shapes)[:-1]

    def _run_backward(self, computes_x_gradient: bool, inputs: Tensors, bias: Tensor) -> Tensors:
        from fusetape.kernels.native.builtin import recurrent_kernel  # which imports Numba

        task_count = len(self._example_ranges)
        bias_size = bias.shape.num_elements()
        shapes = [
            [self._batch_size, self._length * self._input_size if computes_x_gradient else 1],
            inputs[1].shape,
            [task_count * (self._input_size + self._units), self._width],
            [task_count, bias_size],
            [self._batch_size * self._chunk_length, _get_row_stride(bias_size + self._input_size)],
        ]
        function = recurrent_kernel.create_backward_kernel(self._options.is_lstm)
        return self._emit_kernel(function, computes_x_gradient, inputs, shapes)

    def _emit_kernel(
        self, function: Callable[..., None], flag: bool, inputs: Tensors, shapes: Sequence[Any]
    ) -> Tensors:
        sizes = [self._chunk_length, self._length, self._input_size, self._units]
        tasks = [
            [index, start, stop - start, *sizes, flag]
            for index, (start, stop) in enumerate(self._example_ranges)
        ]
        return launch.emit_kernel(function, np.array(tasks), inputs, list(map(tf.TensorSpec, shapes)))

    def _split_batch(self) -> list[tuple[int, int]]:
        """The weights' gradients are summed over the tasks, so the split must not depend on the machine."""
        row_count = self._batch_size * self._length
        flop_count = 2 * row_count * (self._input_size + self._units) * self._width
        # A larger batch gets both more tasks, and more examples to amortize each step's read of the weights.
        task_count = math.isqrt(self._batch_size // _TILE_ROW_COUNT)
        task_count = max(min(task_count, row_count // _CHUNK_ROW_COUNT), 2)
        task_count = min(task_count, _MAX_TASK_COUNT, max(flop_count // _MIN_TASK_FLOPS, 1))
        task_count = 2 ** (task_count.bit_length() - 1)  # which common numbers of threads divide
        return launch.split_range(self._batch_size, task_count, _TILE_ROW_COUNT)

    def _mask_outputs(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """Zeroes each masked step with `zero_output_for_mask`, and else those before the first valid step."""
        if mask is None:
            return outputs
        is_kept = self._order_steps(mask)
        if not self._options.zero_output_for_mask:
            steps = tf.range(self._length)
            is_kept = steps >= tf.reduce_min(tf.where(is_kept, steps, self._length), 1, keepdims=True)
        return tf.where(is_kept[:, -outputs.shape[1] :, None], outputs, 0.0)

    def _get_step_mask(self, mask: Tensor | None) -> Tensor:
        if mask is None:
            return tf.ones([self._batch_size, self._length], tf.bool)
        return self._order_steps(mask)

    def _order_steps(self, sequences: Tensor) -> Tensor:
        return tf.reverse(sequences, [1]) if self._options.go_backwards else sequences

    def _flatten_steps(self, sequences: Tensor) -> Tensor:
        return tf.reshape(sequences, [self._batch_size, -1])

    def _split_state(self, state: Tensor) -> Tensors:
        return list(tf.split(state, state.shape[1] // self._units, 1))


def _pack_panels(matrix: Tensor) -> Tensor:
    """Stacks the blocks of columns that the microkernel reads, so that a large matrix is read in order."""
    from fusetape.kernels.native.builtin.microkernel import MAX_PANEL_WIDTH  # which imports Numba

    row_count, width = matrix.shape
    if row_count * width <= _MAX_UNPACKED_SIZE:
        return _pad_rows(matrix)
    padded = tf.pad(matrix, [[0, 0], [0, -width % MAX_PANEL_WIDTH]])
    panels = tf.transpose(tf.reshape(padded, [row_count, -1, MAX_PANEL_WIDTH]), [1, 0, 2])
    return tf.reshape(panels, [-1, MAX_PANEL_WIDTH])


def _pad_rows(matrix: Tensor) -> Tensor:
    width = matrix.shape[1]
    return tf.pad(matrix, [[0, 0], [0, _get_row_stride(width) - width]])


def _get_row_stride(width: int) -> int:
    """Returns an odd number of cache lines, with which a column is spread over all sets of a cache."""
    return (-(-width // _CACHE_LINE_LENGTH) | 1) * _CACHE_LINE_LENGTH
