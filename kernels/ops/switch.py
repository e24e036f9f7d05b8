"""Routes each row of a batch through one of several branches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels import context, logits, runtime_checks
from fusetape.kernels.ops import branch_analysis
from fusetape.kernels.ops.routing import (
    Branch,
    Outputs,
    expand_row_mask,
    route_by_blocks,
    route_by_gathering,
    route_by_masking,
    select_outputs,
)
from fusetape.kernels.types import Nest, TensorLike
from fusetape.kernels.xla.tracing import disable_autograph, get_shape_list, is_in_xla, iter_node_defs

# The multiply-adds that `route_by_blocks` must save to outweigh its sort and its loops.
_BLOCK_ROUTING_THRESHOLD = 2**24
# Used for that estimate if the batch size is unknown while tracing, as under `Model.fit`.
_ASSUMED_BATCH_SIZE = 512
_MIN_BLOCK_SIZE = 16
_MAX_BLOCK_SIZE = 256


@disable_autograph
def switch(branches: Sequence[Callable[[Any], Tensor]], x: Nest, index: TensorLike) -> Tensor:
    """Routes each row of `x` through the branch that `index` selects.

    Row i of the result is row i of `branches[index[i]](x)`. Outputs and gradients equal those of running
    each row through its branch alone, even if another branch would compute NaN for it. A change of `index`
    causes no recompilation. Under XLA, large branches support only first derivatives.

    Args:
        branches: Functions that process each row independently. Each returns one float tensor, and all of
            them return the same dtype and row shape.
        x: A tensor or a structure of tensors, whose first axis is the batch axis.
        index: Booleans, integers or integer-valued floats, of shape `(batch,)` or `(batch, 1)`. An index
            that covers more leading axes of `x`, such as `(batch, length)`, routes each token, and the
            branches receive the tokens as rows.

    Returns:
        The outputs of the branches, in the order of the rows of `x`. In a graph outside a `Loop`, where
        XLA cannot raise, the row of an out-of-range index is NaN.

    Raises:
        ValueError: If the shape of `index` does not match `x`, the outputs of the branches differ in shape
            or dtype, or a traced branch assigns to a float variable or scatters into any variable. Under XLA,
            also if it assigns a value that depends on its rows to an integer variable.
        TypeError: If a branch does not return one float tensor.
        CheckError: If an index is out of range, in eager code or in a `Loop`.

    Example:
        >>> switch([tf.negative, tf.square], tf.constant([[2.0], [3.0]]), [True, False]).numpy()
        array([[ 4.],
               [-3.]], dtype=float32)
    """
    x = tf.nest.map_structure(tf.convert_to_tensor, x)
    index = validate_switch_index(tf.convert_to_tensor(index), x)
    output, _ = switch_with_penalty(branches, x, index)
    return output


def validate_switch_index(index: Tensor, x: Nest) -> Tensor:
    """Checks `index` against the leading axes of `x`, and returns it without a last axis of size 1."""
    received_shape = index.shape
    if index.shape[1:][-1:] == [1]:
        index = index[..., 0]
    rank = index.shape.rank
    input_shapes = [tensor.shape for tensor in tf.nest.flatten(x)]
    for shape in input_shapes:
        if not (rank and shape[:rank].is_compatible_with(index.shape)):
            raise ValueError(
                f"The Switch index must have shape ({shape[0]},) or ({shape[0]}, 1), or one entry for each "
                f"token of `x`. Received: index.shape={received_shape}, x.shape={shape}."
            )
    if rank > 1 and all(shape.rank == rank for shape in input_shapes):
        batch_size = received_shape[0]
        raise ValueError(
            f"The Switch index must have shape ({batch_size},) or ({batch_size}, 1), but its shape "
            f"{received_shape} has an entry for each feature of `x`. If it is one-hot, pass its argmax."
        )
    return index


def flatten_leading_axes(x: Nest, axis_count: int) -> Any:
    """Merges the first `axis_count` axes of each tensor in `x` into one."""
    if axis_count == 1:
        return x
    return tf.nest.map_structure(lambda tensor: tf.reshape(tensor, [-1, *tensor.shape[axis_count:]]), x)


def switch_with_penalty(
    branches: Sequence[Callable[[Any], Tensor]], x: Nest, index: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Runs `switch` with an index from `validate_switch_index`, and collects the branches' row penalties.

    Returns:
        The output, and the mean penalty per example. The penalty is None if no branch added one, or if
        it was passed on to an enclosing switch.
    """
    branch_count = len(branches)
    axis_count = index.shape.rank
    flat_index = tf.stop_gradient(tf.cast(flatten_leading_axes(index, axis_count), tf.float32))
    is_valid = runtime_checks.is_valid_index(flat_index, branch_count)
    reason = (
        f"is out of range: with {branch_count} branches, it must be an integer from 0 to {branch_count - 1}."
    )
    runtime_checks.assert_all_valid(is_valid, ["The Switch index", flat_index, reason])

    def restore_leading_axes(rows: Tensor) -> Tensor:
        rows = tf.where(expand_row_mask(is_valid, rows), rows, float("nan"))
        if axis_count == 1:
            return rows
        return tf.reshape(rows, [*get_shape_list(index), *rows.shape[1:]])

    flat_x = flatten_leading_axes(x, axis_count)
    safe_index = tf.cast(tf.where(is_valid, flat_index, 0), tf.int32)
    outputs = _route_rows(branches, flat_x, safe_index)
    output = restore_leading_axes(outputs["output"])
    if "logits" in outputs:
        logits.attach_logits(output, restore_leading_axes(outputs["logits"]))
    if "penalty" not in outputs:
        return output, None
    penalty = tf.reduce_sum(restore_leading_axes(outputs["penalty"]), list(range(1, axis_count)))
    if context.get_context().row_penalties is not None:  # this switch is in a branch of another
        add_row_penalty(penalty)
        return output, None
    return output, tf.reduce_mean(penalty)


def add_row_penalty(penalty: Tensor) -> None:
    """Adds a loss with one value per row to the enclosing branch. Does nothing outside a branch."""
    penalties = context.get_context().row_penalties
    if penalties is not None:
        penalties.append(tf.cast(penalty, tf.float32))


def raise_stateful_branch_error(branch_name: object, location: str) -> NoReturn:
    """Raises `ValueError` for a branch that updates a variable in the op or layer named `location`."""
    raise ValueError(
        f"The Switch branch {branch_name!r} updates a variable at {location!r}, as BatchNormalization does, "
        "but a branch cannot keep batch statistics. Use LayerNorm, or move the update outside the Switch."
    )


def _run_branch(branch: Callable[[Any], Tensor], x: Nest) -> Outputs:
    """Returns the output of `branch`, together with its logits and row penalty if it has them."""
    penalties: list[Tensor] = []
    with context.override_context(row_penalties=penalties):
        output = branch(x)
    if not (tf.is_tensor(output) and output.dtype.is_floating):
        raise TypeError(f"A Switch branch must return one float tensor. Received: {output!r}.")
    outputs = {"output": output}
    output_logits = logits.get_logits(output)
    if output_logits is not None:
        outputs["logits"] = output_logits
    if penalties:
        outputs["penalty"] = sum(penalties)
    return outputs


def _route_rows(branches: Sequence[Callable[[Any], Tensor]], x: Nest, index: Tensor) -> Outputs:
    """Selects a routing strategy from the execution mode and the ops of the branches, and runs it."""
    functions: list[Branch] = [functools.partial(_run_branch, branch) for branch in branches]
    if tf.executing_eagerly():
        return route_by_gathering(functions, x, index)
    if context.get_context().trace_attention is not None:  # a gather of rows would hide their independence
        return select_outputs([function(x) for function in functions], index)

    # A trace of each branch shows its cost, its variables and its side effects.
    specs = tf.nest.map_structure(lambda tensor: tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype), x)
    traces = [tf.function(function, autograph=False).get_concrete_function(specs) for function in functions]
    branch_nodes = [list(iter_node_defs(trace.graph)) for trace in traces]
    for branch_index, (trace, nodes) in enumerate(zip(traces, branch_nodes, strict=True)):
        update_name = branch_analysis.find_variable_update(nodes)
        if update_name is None and is_in_xla():  # where a branch receives copies of its rows
            rows = trace.inputs[: len(tf.nest.flatten(specs))]
            update_name = branch_analysis.find_dependent_assignment(trace.graph, rows)
        if update_name is not None:
            raise_stateful_branch_error(getattr(branches[branch_index], "name", branch_index), update_name)
    if not is_in_xla():
        return route_by_gathering(functions, x, index)

    batch_size = index.shape[0] or _ASSUMED_BATCH_SIZE
    weight_count = sum(variable.shape.num_elements() for trace in traces for variable in trace.variables)
    saved_multiply_adds = batch_size * weight_count * (1 - 1 / len(branches))
    is_large = saved_multiply_adds >= _BLOCK_ROUTING_THRESHOLD and len(branches) > 1
    if is_large and all(branch_analysis.is_recomputable(nodes) for nodes in branch_nodes):
        block_size = batch_size // (2 * len(branches))
        block_size = max(_MIN_BLOCK_SIZE, min(_MAX_BLOCK_SIZE, block_size))
        return route_by_blocks(functions, x, index, block_size, traces)
    # A branch without rows would run on a row of another branch, which must not fail its runtime checks.
    skip_if_empty = [branch_analysis.can_raise(nodes) for nodes in branch_nodes]
    return route_by_masking(functions, x, index, skip_if_empty)
