"""The Switch layer, which routes each row through one of several branches."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fusetape.kernels.ops.switch import (
    add_row_penalty,
    raise_stateful_branch_error,
    switch_with_penalty,
    validate_switch_index,
)
from fusetape.kernels.types import Nest, TrainingFlag
from fusetape.kernels.xla.tracing import disable_autograph, is_in_xla
from fusetape.layers.core import calling, masks
from fusetape.layers.core.batch_mixing import find_batch_mixing_op
from fusetape.layers.core.layer import Layer
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import is_keras_builtin
from fusetape.layers.introspection.tracking import Module


class Switch(Layer):
    """Routes row i of `x` through `branches[index[i]]`. It is called on the pair `[x, index]`.

    Outputs and gradients equal those of running each row through its branch alone, and a change of `index`
    causes no recompilation. `index` has no gradient. For trainable routing, use `MixtureOfExperts`.

    A branch must process each row independently, so it cannot keep batch statistics or call `add_loss`.
    Weight and activity regularizers are supported.

    Args:
        branches: Layers, modules or functions. Each returns one float tensor, and all of them return the
            same dtype and row shape.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Raises:
        ValueError: If `branches` is empty.

    Example:
        >>> layer = Switch([tf.negative, tf.square])
        >>> layer([tf.constant([[2.0], [3.0]]), tf.constant([1, 0])]).numpy()
        array([[ 4.],
               [-3.]], dtype=float32)
    """

    autocast = False

    def __init__(self, branches: Sequence[Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.branches = validate_branches(branches)

    def call(self, x: Nest, training: TrainingFlag = False) -> tf.Tensor:
        """Routes the rows.

        Args:
            x: The pair `[x, index]`, whose elements are as in `kernels.switch`.
            training: The training flag for the branches.

        Returns:
            The outputs of the branches, in the order of the input rows. In a graph outside a `Loop`, the
            row of an out-of-range index is NaN.

        Raises:
            ValueError: If the input is not a pair of matching shapes, the outputs of the branches differ
                in shape or dtype, or a branch does not process its rows independently.
            CheckError: If an index is out of range, in eager code or in a `Loop`.
        """
        return call_switch(self, x, training)


def validate_branches(branches: Sequence[Any], argument_name: str = "branches") -> list[Any]:
    """Returns `branches` as a list, if it is a nonempty sequence of layers, modules or functions."""
    branch_list = calling.validate_layers(branches, argument_name)
    if not branch_list:
        raise ValueError(f"`{argument_name}` is empty, but must contain at least one layer.")
    return branch_list


def call_switch(layer: Module, x_and_index: Nest, training: TrainingFlag) -> tf.Tensor:
    """Runs the forward pass of a fusetape or Keras `Switch`."""
    if not isinstance(x_and_index, list | tuple) or len(x_and_index) != 2:
        raise ValueError(f"{layer.name} must be called on a pair, as in switch([x, index]).")
    x, index = x_and_index
    index = validate_switch_index(index, x)
    return masks.propagate_mask(x, route_rows(layer, layer.branches, x, index, training))


def route_rows(
    layer: Module, branches: Sequence[Module], x: Nest, index: tf.Tensor, training: TrainingFlag
) -> tf.Tensor:
    """Routes `x` through `branches`, and adds their activity penalties to the losses of `layer`."""
    padding_masks = {}
    for input_index, tensor in enumerate(tf.nest.flatten(x)):
        mask = masks.get_mask(tensor)
        # When tokens are routed, a mask with one entry per token has no axis left to mask in a branch.
        if mask is not None and (index.shape.rank == 1 or mask.shape.rank > index.shape.rank):
            padding_masks[input_index] = mask
    functions = [Branch(branch, training) for branch in branches]
    output, penalty = switch_with_penalty(functions, (x, padding_masks), index)
    if penalty is not None:
        layer.add_loss(tf.cast(penalty, layer.variable_dtype))
    return output


class Branch:
    """Adapts a layer to a branch function of `kernels.switch`.

    A branch may receive duplicated rows, or run in a while loop whose tensors are inaccessible outside it.
    Its activity regularizers are therefore applied per row, and the penalties are routed like the output.
    """

    def __init__(self, layer: Module, training: TrainingFlag) -> None:
        self.layer = layer
        self.training = training
        self.name = getattr(layer, "name", repr(layer))

    def __call__(self, inputs: tuple[Any, dict[int, tf.Tensor]]) -> Any:
        """Calls the layer on `(x, padding_masks)`. The masks are keyed by index in the flattened `x`."""
        x, padding_masks = inputs
        for input_index, mask in padding_masks.items():
            masks.attach_mask(tf.nest.flatten(x)[input_index], mask)
        with contextlib.ExitStack() as patches:
            for module in tracking.iter_modules(self.layer):
                self._check_no_batch_statistics(module)
                _patch_losses(module, patches)
            output = calling.call_layer(self.layer, x, self.training)
        if is_in_xla():
            self._check_no_batch_mixing(x, output)
        return output

    def _check_no_batch_statistics(self, module: Module) -> None:
        # A trace shows every variable update, but eager code has no trace and may give the branch no rows.
        if self.training is True and type(module).__name__ == "BatchNormalization" and module.trainable:
            raise_stateful_branch_error(self.name, module.name)

    def _check_no_batch_mixing(self, x: Nest, output: tf.Tensor) -> None:
        # Under XLA the batch is padded with duplicated rows, which would change any statistic over it.
        op = find_batch_mixing_op(x, output)
        if op is not None:
            raise ValueError(
                f"The Switch branch {self.name!r} combines the rows of its batch in the {op.type} op "
                f"{op.name!r}, but must process each row independently. Move that op outside the Switch."
            )


def _patch_losses(module: Module, patches: contextlib.ExitStack) -> None:
    """Restricts `module.add_loss`, and makes its activity regularizer per-row, until `patches` exits."""
    if hasattr(module, "add_loss"):
        add_loss = functools.partial(_add_weight_loss, module, module.add_loss)
        patches.enter_context(tracking.patch_attributes(module, add_loss=add_loss))
    regularizer = getattr(module, "activity_regularizer", None)
    if regularizer is not None:
        module.activity_regularizer = None
        patches.callback(setattr, module, "activity_regularizer", regularizer)
        call = _wrap_with_row_penalties(module.call, regularizer)
        patches.enter_context(tracking.patch_attributes(module, call=call))


def _wrap_with_row_penalties(call: Callable[..., Any], regularizer: Callable[..., Any]) -> Callable[..., Any]:
    @disable_autograph
    @functools.wraps(call)
    def call_and_add_penalties(*args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        # Keras infers shapes by calling a layer in a scratch graph, whose tensors must not become losses.
        graph_name = getattr(tf.compat.v1.get_default_graph(), "name", "")
        if not graph_name.endswith("scratch_graph"):
            for y in tf.nest.flatten(output):
                add_row_penalty(_compute_row_penalties(regularizer, tf.cast(y, tf.float32)))
        return output

    return call_and_add_penalties


def _compute_row_penalties(regularizer: Callable[[tf.Tensor], tf.Tensor], y: tf.Tensor) -> tf.Tensor:
    regularizer_class = type(regularizer)
    if regularizer_class.__name__ not in ("L1", "L2", "L1L2") or not is_keras_builtin(regularizer_class):
        return tf.vectorized_map(regularizer, y[:, None])
    # Computed directly, because these regularizers of tf-keras use an op that cannot be vectorized.
    l1 = getattr(regularizer, "l1", 0.0)
    l2 = getattr(regularizer, "l2", 0.0)
    return tf.reduce_sum(l1 * tf.abs(y) + l2 * tf.square(y), list(range(1, y.shape.rank)))


def _add_weight_loss(layer: Module, add_loss: Callable[..., None], loss: object, **options: Any) -> None:
    """Replaces `add_loss` in a branch. Accepts only a callable, as tf-keras passes for a weight penalty."""
    if not callable(loss):
        raise ValueError(
            f"{layer.name} calls add_loss inside a Switch branch, where a loss over the batch would include "
            "the rows of other branches. Use an activity_regularizer, or balance=0 for a MixtureOfExperts."
        )
    add_loss(loss, **options)
