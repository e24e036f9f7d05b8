"""Combines the losses of all of a model's outputs."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.types import Nest
from fusetape.loops.trainer import targets
from fusetape.loops.trainer.loss_adapter import LossAdapter, MetricInputs

StepLogs = dict[str, Tensor]


class LossResult(NamedTuple):
    """The loss of one batch.

    Attributes:
        total: The scalar to minimize.
        logs: The values to report: "loss", and with several outputs also the loss of each.
        metric_inputs: The inputs of the metrics, by output index.
    """

    total: Tensor
    logs: StepLogs
    metric_inputs: dict[int, MetricInputs]


class _LossTerm(NamedTuple):
    """One output's term of the total loss."""

    name: str
    adapter: LossAdapter
    loss_weight: float
    target: targets.OutputMatch

    def apply_loss_weight(self, loss: Tensor) -> Tensor:
        return loss if self.loss_weight == 1 else loss * self.loss_weight


class MultiOutputLoss:
    """The weighted sum of the losses of a model's outputs.

    Args:
        loss: One loss for every output, or a dict or list of losses. A single custom loss without
            `loss_weights` receives all outputs in one call.
        loss_weights: The factor of each output's loss, by name or position, or None.
        output_names: The names of outputs that are not a dict, as in a Keras model's `output_names`.

    Attributes:
        adapters: The losses, flattened.
    """

    def __init__(self, loss: Nest, loss_weights: Nest, output_names: Sequence[str]) -> None:
        is_loss_config = isinstance(loss, Mapping) and "class_name" in loss
        self._is_single_loss = is_loss_config or not tf.nest.is_nested(loss)
        self._nested_adapters: Nest
        if self._is_single_loss:
            self._nested_adapters = LossAdapter(loss)
        else:  # None stands for an output without a loss
            self._nested_adapters = tf.nest.map_structure(lambda item: item and LossAdapter(item), loss)
        self._loss_weights = loss_weights
        self._output_names = output_names
        self.adapters: list[LossAdapter] = list(filter(None, tf.nest.flatten(self._nested_adapters)))
        if not self.adapters:
            raise TypeError(f"`loss` must have a loss for at least one output. Received: loss={loss!r}.")
        flat_weights = tf.nest.flatten(loss_weights or ())
        if not all(isinstance(weight, int | float | np.number) for weight in flat_weights):
            raise TypeError(
                "`loss_weights` must be numbers, by output name or position. "
                f"Received: loss_weights={loss_weights!r}."
            )

    @property
    def losses(self) -> Nest:
        """The resolved loss objects and functions, in the structure of the `loss` argument."""
        return tf.nest.map_structure(lambda adapter: adapter and adapter.loss, self._nested_adapters)

    @property
    def is_example_mean(self) -> bool:
        """Whether every loss is a mean over examples."""
        return all(adapter.is_example_mean for adapter in self.adapters)

    def check_targets(self, y: Nest, output_spec: Nest) -> None:
        """Raises ValueError if the targets do not match the model's outputs."""
        if self._takes_all_outputs(y, output_spec):
            return
        flat_specs = tf.nest.flatten(output_spec)
        for term in self._create_terms(y, output_spec):
            target = term.target
            term.adapter.check_targets(target.path, target.value, flat_specs[target.output_index])

    def __call__(self, y: Nest, outputs: Nest, sample_weight: Nest) -> LossResult:
        """Returns a batch's loss. As in Keras, an unreduced loss is minimized as a sum, logged as a mean."""
        if self._takes_all_outputs(y, outputs):
            loss, _ = self.adapters[0](y, outputs, sample_weight)
            return LossResult(tf.reduce_sum(loss), {"loss": tf.reduce_mean(loss)}, {})
        terms = self._create_terms(y, outputs)
        flat_outputs = tf.nest.flatten(outputs)
        sample_weights = self.index_by_output(sample_weight, outputs, "sample_weight")
        weighted_sums = []
        means = {}
        metric_inputs = {}
        for term in terms:
            index = term.target.output_index
            loss, metric_inputs[index] = term.adapter(
                term.target.value, flat_outputs[index], sample_weights.get(index)
            )
            weighted_sums.append(term.apply_loss_weight(tf.reduce_sum(loss)))
            means[f"{term.name}_loss"] = tf.reduce_mean(loss)
        weighted_means = [term.apply_loss_weight(means[f"{term.name}_loss"]) for term in terms]
        logs = {"loss": functools.reduce(tf.add, weighted_means)}
        if len(terms) > 1:
            logs |= means
        return LossResult(functools.reduce(tf.add, weighted_sums), logs, metric_inputs)

    def index_by_output(self, argument: Nest, outputs: Nest, argument_name: str) -> dict[int, Any]:
        """Returns the entries of `argument` by output index. A single value applies to every output."""
        if not tf.nest.is_nested(argument):
            output_count = len(tf.nest.flatten(outputs))
            return dict.fromkeys(range(output_count), argument)
        matches = targets.match_to_outputs(
            argument, outputs, self._output_names, argument_name, is_partial=True
        )
        return {match.output_index: match.value for match in matches}

    def _takes_all_outputs(self, y: Nest, outputs: Nest) -> bool:
        """Returns whether one custom loss receives the nested targets and outputs in a single call."""
        is_custom = self._is_single_loss and not self.adapters[0].is_keras_function
        is_nested = tf.nest.is_nested(y) or tf.nest.is_nested(outputs)
        return is_custom and is_nested and self._loss_weights is None

    def _create_terms(self, y: Nest, outputs: Nest) -> list[_LossTerm]:
        """Returns a term for each output that has a loss, in the order of the outputs."""
        adapters = self.index_by_output(self._nested_adapters, outputs, "loss")
        loss_weights = self.index_by_output(self._loss_weights, outputs, "loss_weights")
        # Outputs without a loss need no targets.
        is_partial = (
            isinstance(self._nested_adapters, Mapping)
            and isinstance(y, Mapping)
            and y.keys() == self._nested_adapters.keys()
        )
        matches = targets.match_to_outputs(y, outputs, self._output_names, "y", is_partial)
        terms: list[_LossTerm] = []
        for target in sorted(matches, key=lambda match: match.output_index):
            adapter = adapters.get(target.output_index)
            if not adapter:
                continue
            name = targets.make_unique_name(target.name or adapter.name, [term.name for term in terms])
            loss_weight = loss_weights.get(target.output_index)
            if loss_weight is None:
                loss_weight = 1.0
            terms.append(_LossTerm(name, adapter, float(loss_weight), target))
        return terms
