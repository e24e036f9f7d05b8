"""Three strategies for running each row of a batch through the branch that its index selects.

All of them require every index to be in range.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.runtime_checks import skip_checks
from fusetape.kernels.types import ConcreteFunction, Nest

# Per-row results of a branch: "output", and optionally "logits" and "penalty".
Outputs = dict[str, Tensor]
Branch = Callable[[Any], Outputs]


def route_by_gathering(branches: Sequence[Branch], x: Nest, index: Tensor) -> Outputs:
    """Runs each branch on exactly its rows. The shapes depend on `index`, so this is for use outside XLA."""
    branch_rows = [tf.cast(tf.where(index == i)[:, 0], tf.int32) for i in range(len(branches))]
    outputs = [branch(_gather_rows(x, rows)) for branch, rows in zip(branches, branch_rows, strict=True)]
    outputs = _align_outputs(outputs)
    permutation = tf.concat(branch_rows, 0)
    inverse_permutation = tf.scatter_nd(permutation[:, None], tf.range(tf.size(permutation)), tf.shape(index))
    inverse_permutation.set_shape(index.shape)
    concatenated = tf.nest.map_structure(lambda *tensors: tf.concat(tensors, 0), *outputs)
    return _gather_rows(concatenated, inverse_permutation)


def route_by_masking(
    branches: Sequence[Branch], x: Nest, index: Tensor, skip_if_empty: Sequence[bool]
) -> Outputs:
    """Runs every branch at the full batch size, with a copy of one of its rows replacing each other row.

    Args:
        branches: The branches.
        x: Their input.
        index: The branch of each row.
        skip_if_empty: For each branch, whether to skip it with a `tf.cond` when it has no rows. Otherwise
            it then runs on a row of another branch.
    """
    outputs = []
    for branch_index, (branch, should_skip) in enumerate(zip(branches, skip_if_empty, strict=True)):
        run_branch = _run_unless_empty if should_skip else _run_masked
        outputs.append(run_branch(branch, x, index == branch_index))
    return select_outputs(outputs, index)


def select_outputs(outputs: Sequence[Outputs], index: Tensor) -> Outputs:
    """Returns row i of `outputs[index[i]]` for each i, from outputs that each have the full batch size."""

    def select_rows(result: Tensor, *candidates: Tensor) -> Tensor:
        for branch_index, candidate in enumerate(candidates, 1):
            result = tf.where(expand_row_mask(index == branch_index, candidate), candidate, result)
        return result

    return tf.nest.map_structure(select_rows, *_align_outputs(outputs))


def route_by_blocks(
    branches: Sequence[Branch], x: Nest, index: Tensor, block_size: int, traces: Sequence[ConcreteFunction]
) -> Outputs:
    """Sorts the rows by branch, and loops over blocks of `block_size` rows so that all shapes are static.

    The backward pass recomputes each block. `traces` holds a trace of each branch.
    """
    router = _BlockRouter(branches, x, index, block_size, traces)
    # Integer variables hold random state. The backward pass rewinds them, to sample the same dropout masks.
    integer_variables = [v for trace in traces for v in trace.variables if v.dtype.is_integer]
    seed_variables = list({variable.ref(): variable for variable in integer_variables}.values())

    @tf.custom_gradient
    def run_branches(*inputs: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
        initial_seeds = [variable.read_value() for variable in seed_variables]
        outputs = router.compute_outputs(list(inputs))

        def compute_gradients(*upstream: Tensor, variables: Sequence[tf.Variable] = ()) -> Any:
            final_seeds = [variable.read_value() for variable in seed_variables]
            _assign_variables(seed_variables, initial_seeds)
            input_gradients, weight_gradients = router.compute_gradients(
                list(inputs), list(upstream), variables
            )
            _assign_variables(seed_variables, final_seeds)
            if variables:
                return input_gradients, weight_gradients
            return input_gradients

        return tf.nest.flatten(outputs), compute_gradients

    return tf.nest.pack_sequence_as(router.output_template, run_branches(*tf.nest.flatten(x)))


# The gradients of the float inputs by input index, and the gradients of one branch's weights.
_Gradients = tuple[dict[int, Tensor], list[Tensor]]


class _BlockRouter:
    """The forward and backward loops of `route_by_blocks`. `inputs` is always the flattened `x`."""

    def __init__(
        self,
        branches: Sequence[Branch],
        x: Nest,
        index: Tensor,
        block_size: int,
        traces: Sequence[ConcreteFunction],
    ) -> None:
        self._branches = branches
        self._input_structure = x
        self._block_size = block_size
        self._batch_size = index.shape[0] or tf.size(index)
        # Branch i has the rows `_sorted_rows[_starts[i]:_ends[i]]`.
        self._sorted_rows = tf.argsort(index, stable=True)
        self._ends = tf.cumsum(tf.reduce_sum(tf.one_hot(index, len(branches), dtype=tf.int32), 0))
        self._starts = tf.concat([[0], self._ends[:-1]], 0)
        self._branch_weights = [trace.trainable_variables for trace in traces]
        self.output_template = _create_output_template([trace.structured_outputs for trace in traces])

    def compute_outputs(self, inputs: list[Tensor]) -> Outputs:
        """Runs the forward pass of every branch."""
        outputs = {
            key: _create_zero_rows(self._batch_size, like) for key, like in self.output_template.items()
        }
        for branch_index in range(len(self._branches)):
            body = functools.partial(self._write_block_outputs, branch_index, inputs)
            outputs = self._fold_blocks(branch_index, body, outputs)
        return outputs

    def compute_gradients(
        self, inputs: list[Tensor], upstream: list[Tensor], variables: Sequence[tf.Variable]
    ) -> tuple[list[Tensor | None], list[Tensor]]:
        """Returns the gradients of `inputs` and of `variables`."""
        input_gradients = {i: tf.zeros_like(x) for i, x in enumerate(inputs) if x.dtype.is_floating}
        weight_gradients = {
            variable.ref(): tf.zeros(variable.shape, variable.dtype) for variable in variables
        }
        for branch_index, weights in enumerate(self._branch_weights):
            refs = [weight.ref() for weight in weights]
            body = functools.partial(self._add_block_gradients, branch_index, inputs, upstream)
            state = (input_gradients, [weight_gradients[ref] for ref in refs])
            input_gradients, totals = self._fold_blocks(branch_index, body, state)
            weight_gradients.update(zip(refs, totals, strict=True))
        return [input_gradients.get(i) for i in range(len(inputs))], list(weight_gradients.values())

    def _fold_blocks(self, branch_index: int, body: Callable[..., Any], state: Nest) -> Any:
        """Runs `state = body(rows, row_mask, state)` for each block of a branch, and returns the last state.

        A partial block is padded with copies of its last row, for which `row_mask` is False.
        """

        def has_rows(start: Tensor, _: Nest) -> Tensor:
            return start < self._ends[branch_index]

        def run_block(start: Tensor, state: Nest) -> tuple[Tensor, Any]:
            positions = start + tf.range(self._block_size)
            rows = tf.gather(self._sorted_rows, tf.minimum(positions, self._ends[branch_index] - 1))
            return start + self._block_size, body(rows, positions < self._ends[branch_index], state)

        _, state = tf.while_loop(has_rows, run_block, (self._starts[branch_index], state))
        return state

    def _run_branch(self, branch_index: int, inputs: list[Tensor]) -> Outputs:
        x = tf.nest.pack_sequence_as(self._input_structure, inputs)
        return _fill_missing_outputs(self._branches[branch_index](x), self.output_template)

    def _write_block_outputs(
        self, branch_index: int, inputs: list[Tensor], rows: Tensor, row_mask: Tensor, outputs: Outputs
    ) -> Outputs:
        block_outputs = self._run_branch(branch_index, _gather_rows(inputs, rows))
        return {key: _scatter_rows(outputs[key], rows, row_mask, block_outputs[key]) for key in outputs}

    def _add_block_gradients(
        self,
        branch_index: int,
        inputs: list[Tensor],
        upstream: list[Tensor],
        rows: Tensor,
        row_mask: Tensor,
        totals: _Gradients,
    ) -> _Gradients:
        input_totals, weight_totals = totals
        block_inputs = _gather_rows(inputs, rows)
        float_inputs = {i: x for i, x in enumerate(block_inputs) if x.dtype.is_floating}
        with tf.GradientTape() as tape:
            tape.watch(float_inputs)
            outputs = tf.nest.flatten(self._run_branch(branch_index, block_inputs))
        block_upstream = [_zero_masked_rows(gradient, row_mask) for gradient in _gather_rows(upstream, rows)]
        sources = (float_inputs, self._branch_weights[branch_index])
        input_gradients, weight_gradients = tape.gradient(
            outputs, sources, block_upstream, unconnected_gradients="zero"
        )
        input_totals = {
            i: _scatter_rows(input_totals[i], rows, row_mask, tf.convert_to_tensor(input_gradients[i]))
            for i in float_inputs
        }
        weight_totals = [
            total + tf.convert_to_tensor(gradient)
            for total, gradient in zip(weight_totals, weight_gradients, strict=True)
        ]
        return input_totals, weight_totals


def expand_row_mask(mask: Tensor, like: Tensor) -> Tensor:
    """Reshapes a vector with one entry per row so that it broadcasts against `like`."""
    return tf.reshape(mask, [-1] + [1] * (like.shape.rank - 1))


def _run_unless_empty(branch: Branch, x: Nest, row_mask: Tensor) -> Outputs:
    """Runs `branch` on the rows in `row_mask`, or returns zeros without running it if there are none."""
    # `tf.cond` traces `run_branch` first, which provides the output structure for `create_zeros`.
    traced_outputs: Outputs = {}

    def run_branch() -> Outputs:
        traced_outputs.update(branch(_gather_rows(x, _compute_source_rows(row_mask))))
        return traced_outputs

    def create_zeros() -> Outputs:
        return {key: _create_zero_rows(tf.size(row_mask), like) for key, like in traced_outputs.items()}

    outputs: Outputs = tf.cond(tf.reduce_any(row_mask), run_branch, create_zeros)
    return outputs


def _run_masked(branch: Branch, x: Nest, row_mask: Tensor) -> Outputs:
    """Runs `branch` on the rows in `row_mask`. With none it may compute NaN, so its gradients are zeroed."""
    rows = _compute_source_rows(row_mask)
    output_keys: list[str] = []

    @tf.custom_gradient
    def run_branch(*inputs: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
        branch_inputs = _gather_rows(list(inputs), rows)
        float_inputs = {i: tensor for i, tensor in enumerate(branch_inputs) if tensor.dtype.is_floating}
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(float_inputs)
            outputs = branch(tf.nest.pack_sequence_as(x, branch_inputs))
        output_keys.extend(outputs)

        def compute_gradients(*upstream: Tensor, variables: Sequence[tf.Variable] = ()) -> Any:
            dense_upstream = [None if g is None else tf.convert_to_tensor(g) for g in upstream]
            float_gradients, weight_gradients = tape.gradient(
                list(outputs.values()),
                (float_inputs, list(variables)),
                dense_upstream,
                unconnected_gradients="zero",
            )
            input_gradients = [None] * len(inputs)
            for i, gradient in float_gradients.items():
                input_gradients[i] = tf.where(expand_row_mask(row_mask, inputs[i]), gradient, 0)
            if not variables:
                return input_gradients
            return input_gradients, [tf.where(tf.reduce_any(row_mask), g, 0) for g in weight_gradients]

        return list(outputs.values()), compute_gradients

    values = run_branch(*tf.nest.flatten(x))
    return dict(zip(output_keys, values, strict=True))


def _compute_source_rows(row_mask: Tensor) -> Tensor:
    """Returns each row's own index where `row_mask` is True, and the first such index elsewhere."""
    row_indices = tf.range(tf.size(row_mask))
    first_row = tf.argmax(tf.cast(row_mask, tf.int32), 0, tf.int32)
    return tf.where(row_mask, row_indices, first_row)


def _align_outputs(branch_outputs: Sequence[Outputs]) -> list[Outputs]:
    """Returns the outputs of all branches with the same keys."""
    template = _create_output_template(branch_outputs)
    return [_fill_missing_outputs(outputs, template) for outputs in branch_outputs]


def _create_output_template(branch_outputs: Sequence[Outputs]) -> Outputs:
    """Returns an example tensor for each key of any branch, but for "logits" only if all have it."""
    first = branch_outputs[0]["output"]
    template: Outputs = {}
    for branch_index, outputs in enumerate(branch_outputs):
        output = outputs["output"]
        if output.dtype != first.dtype or not output.shape[1:].is_compatible_with(first.shape[1:]):
            raise ValueError(
                "All Switch branches must return rows of the same shape and dtype, but branch 0 returns "
                f"{first.dtype.name} {first.shape[1:]} and branch {branch_index} returns "
                f"{output.dtype.name} {output.shape[1:]}."
            )
        template.update(outputs)
    all_have_logits = all(
        "logits" in outputs and outputs["logits"].dtype == template["logits"].dtype
        for outputs in branch_outputs
    )
    if not all_have_logits:
        template.pop("logits", None)
    return template


def _fill_missing_outputs(outputs: Outputs, template: Outputs) -> Outputs:
    """Returns `outputs` with exactly the keys of `template`, using zeros for those that it lacks."""
    row_count = tf.shape(outputs["output"])[0]
    filled = {}
    for key, like in template.items():
        if key in outputs:
            filled[key] = outputs[key]
        else:
            filled[key] = _create_zero_rows(row_count, like)
    return filled


def _create_zero_rows(row_count: int | Tensor, like: Tensor) -> Tensor:
    return tf.zeros([row_count, *like.shape[1:]], like.dtype)


def _zero_masked_rows(tensor: Tensor, row_mask: Tensor) -> Tensor:
    return tf.where(expand_row_mask(row_mask, tensor), tensor, 0)


def _gather_rows(structure: Nest, rows: Tensor) -> Any:
    def gather_tensor(value: Tensor) -> Tensor:
        tensor = tf.convert_to_tensor(value)
        with skip_checks():
            if tensor.dtype.is_floating:
                tensor = tensor * 1  # converts the gather's IndexedSlices gradient to a dense one
            return tf.gather(tensor, rows)

    return tf.nest.map_structure(gather_tensor, structure)


def _scatter_rows(tensor: Tensor, rows: Tensor, row_mask: Tensor, updates: Tensor) -> Tensor:
    """Writes `updates` to `rows` where `row_mask` is True. XLA drops the others, as out of bounds."""
    with skip_checks():
        indices = tf.where(row_mask, rows, tf.shape(tensor)[0])
        return tf.tensor_scatter_nd_update(tensor, indices[:, None], updates)


def _assign_variables(variables: Sequence[tf.Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
