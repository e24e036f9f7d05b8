"""Resolves a Trainer's metrics, assigns them to the model's outputs, and updates them in each step."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.types import Nest
from fusetape.kernels.xla.tracing import convert_with_autograph
from fusetape.layers.core import keras_objects
from fusetape.layers.core.keras_objects import Identifier
from fusetape.layers.core.masks import attach_mask
from fusetape.layers.introspection.keras_versions import get_keras_module_name, get_metric, is_keras_builtin
from fusetape.loops.engine.distribution import disable_distribution
from fusetape.loops.trainer import targets
from fusetape.loops.trainer.loss_adapter import MetricInputs


@dataclasses.dataclass
class _MetricEntry:
    """One metric of a collection.

    Attributes:
        metric: The Keras metric. For "accuracy", None until the shapes of a batch determine its class.
        base_name: The reported name, without prefixes.
        is_weighted: Whether the metric receives the sample weights.
        is_accuracy: Whether the metric was given as "accuracy" or "acc".
        is_example_mean: Whether the step returns per-example values for the loop to average, which is faster
            than updating the metric's variables. Only for accuracy without weights or a mask.
        output_index: The index of the metric's output in the flattened outputs.
    """

    metric: Any
    base_name: str
    is_weighted: bool
    is_accuracy: bool
    is_example_mean: bool = False
    output_index: int = 0


class MetricCollection:
    """All metrics of a Trainer. To the engine, it is one Keras metric whose result is a dict.

    Args:
        metrics: Nested Keras metrics by name, as objects or as functions.
        weighted_metrics: Like `metrics`. As in Keras, only these receive the sample weights.
        output_names: The names of outputs that are not a dict, as in a Keras model's `output_names`.
        has_one_loss: Whether the Trainer has a single loss, which suggests a single output.
    """

    def __init__(
        self, metrics: Nest, weighted_metrics: Nest, output_names: Sequence[str], has_one_loss: bool
    ) -> None:
        self._entries_by_argument = {}
        for name, identifiers in {"metrics": metrics, "weighted_metrics": weighted_metrics}.items():
            if not tf.nest.is_nested(identifiers):
                raise TypeError(f"`{name}` must be a list of metrics. Received: {name}={identifiers!r}.")
            self._entries_by_argument[name] = _create_entries(identifiers, name == "weighted_metrics")
        self._output_names = output_names
        self._entries: dict[str, _MetricEntry] = {}
        items = [item for entries in self._entries_by_argument.values() for item in entries]
        if has_one_loss and all(isinstance(item, _MetricEntry) for item in items):
            self.bind_outputs(tf.TensorSpec(None))  # assume one output, so that a duplicate name raises now

    def __bool__(self) -> bool:
        return any(tf.nest.flatten(self._entries_by_argument))

    @property
    def metrics(self) -> dict[str, Any]:
        """The Keras metrics, by the names under which they are reported."""
        return {name: entry.metric for name, entry in self._entries.items()}

    @property
    def variables(self) -> list[Any]:
        """The metrics' variables, except those of an unweighted accuracy.

        Only a masked step uses those, so a checkpoint stores them last, among the step's captured variables.
        """
        variables = []
        for entry in self._entries.values():
            if entry.metric is not None and (entry.is_weighted or not entry.is_accuracy):
                variables.extend(entry.metric.variables)
        return variables

    @property
    def ignores_batch_size(self) -> bool:
        """Whether all metrics are built into Keras. A custom one may depend on the batch as a whole."""
        return all(entry.is_accuracy or _is_builtin_metric(entry.metric) for entry in self._entries.values())

    def bind_outputs(self, outputs: Nest) -> None:
        """Assigns each metric its output and its reported name, as Keras does."""
        is_single_output = len(tf.nest.flatten(outputs)) == 1
        entries: dict[str, _MetricEntry] = {}
        for match in self._iter_matches(outputs, is_single_output):
            prefix = f"{match.name}_" if match.name else ""
            for entry in filter(None, tf.nest.flatten(match.value)):
                entry.output_index = match.output_index
                name = prefix + entry.base_name
                if entry.is_weighted and name in entries:
                    name = f"{prefix}weighted_{entry.base_name}"
                if name == "loss" or (is_single_output and name in entries):
                    raise ValueError(f"Two metrics are named {name!r}. Pass a different `name` to one.")
                entries[targets.make_unique_name(name, entries)] = entry
        self._entries = entries

    def update_metrics(
        self, inputs_by_output: Mapping[int, MetricInputs], sample_weights: Mapping[int, Tensor]
    ) -> dict[str, Tensor]:
        """Updates the stateful metrics on a batch, and returns the per-example values of the others."""
        values = {}
        for name, entry in self._entries.items():
            if entry.output_index not in inputs_by_output:
                raise ValueError(
                    f"The output of the metric {name!r} has no loss of its own. Pass `loss` as a dict or "
                    "list with an entry for that output."
                )
            inputs = inputs_by_output[entry.output_index]
            if inputs.outputs.shape.rank == 1:
                inputs = inputs._replace(targets=inputs.targets[:, None], outputs=inputs.outputs[:, None])
            if entry.is_accuracy:
                _resolve_accuracy(entry, inputs)
            if entry.is_example_mean:
                values[name] = _compute_example_accuracy(entry.metric, inputs)
            elif entry.is_weighted:
                self._update_state(entry.metric, inputs, sample_weights.get(entry.output_index))
            else:
                self._update_state(entry.metric, inputs, None)
        return values

    def reset_state(self) -> None:
        for metric in self._get_stateful_metrics().values():
            metric.reset_state()

    def result(self) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        for name, metric in self._get_stateful_metrics().items():
            result = metric.result()
            if isinstance(result, Mapping):
                results.update(result)
            else:
                results[name] = result
        return results

    def _iter_matches(self, outputs: Nest, is_single_output: bool) -> Iterator[targets.OutputMatch]:
        """Yields each output's entries in the order of the outputs, the unweighted ones first."""
        for argument_name, entries in self._entries_by_argument.items():
            if is_single_output or not entries:
                yield targets.OutputMatch(entries, argument_name, None, 0)
                continue
            matches = targets.match_to_outputs(
                entries, outputs, self._output_names, argument_name, is_partial=True
            )
            yield from sorted(matches, key=lambda match: match.output_index)

    def _update_state(self, metric: Any, inputs: MetricInputs, sample_weight: Tensor | None) -> None:
        if inputs.mask is not None:
            sample_weight = targets.expand_to_rank(sample_weight, inputs.mask.shape.rank)
            if get_keras_module_name(metric) == "tf_keras":  # its metrics ignore the mask of the outputs
                mask_weight = tf.cast(inputs.mask, tf.float32)
                if sample_weight is not None:
                    mask_weight *= tf.cast(sample_weight, tf.float32)
                sample_weight = mask_weight
        update_state = metric.update_state
        if not self.ignores_batch_size:  # a custom metric may branch on tensors
            update_state = convert_with_autograph(update_state)
        update_state(inputs.targets, attach_mask(inputs.outputs, inputs.mask), sample_weight=sample_weight)

    def _get_stateful_metrics(self) -> dict[str, Any]:
        return {
            name: entry.metric
            for name, entry in self._entries.items()
            if entry.metric is not None and not entry.is_example_mean
        }


def _create_entries(identifiers: Nest, is_weighted: bool) -> Nest:
    """Replaces each identifier with an entry. A dict with a "class_name" is one metric's config."""
    if identifiers is None:
        return None
    if isinstance(identifiers, Mapping) and "class_name" not in identifiers:
        return {key: _create_entries(item, is_weighted) for key, item in identifiers.items()}
    if isinstance(identifiers, list | tuple):
        return [_create_entries(item, is_weighted) for item in identifiers]
    return _create_entry(identifiers, is_weighted)


def _create_entry(identifier: Identifier, is_weighted: bool) -> _MetricEntry:
    if isinstance(identifier, str) and identifier.lower() in ("accuracy", "acc"):
        return _MetricEntry(None, identifier, is_weighted, is_accuracy=True)
    metric = _resolve_metric(identifier)
    base_name = identifier if isinstance(identifier, str) else metric.name
    return _MetricEntry(metric, base_name, is_weighted, is_accuracy=False)


def _resolve_metric(identifier: Identifier) -> Any:
    """Returns a Keras metric. It is updated with the global batch, so its variables are not distributed."""
    with disable_distribution():
        metric = keras_objects.resolve_identifier("metric", identifier)
        if not hasattr(metric, "update_state"):
            name = getattr(metric, "__name__", None) or getattr(metric, "name", "metric")
            return keras.metrics.MeanMetricWrapper(metric, name=name)
        if tf.distribute.has_strategy():
            return type(metric).from_config(metric.get_config())
        return metric


def _is_builtin_metric(metric: Any) -> bool:
    """Returns whether Keras defines the metric's class, and any function that it wraps."""
    metric_class = type(metric)
    return is_keras_builtin(metric_class) and is_keras_builtin(getattr(metric, "_fn", metric_class))


def _resolve_accuracy(entry: _MetricEntry, inputs: MetricInputs) -> None:
    """Lets Keras choose binary, categorical or sparse accuracy from the shapes of a batch."""
    with tf.init_scope(), disable_distribution():
        metric = get_metric("accuracy", inputs.targets, inputs.outputs)
    if type(entry.metric) is not type(metric):
        entry.metric = metric
    entry.is_example_mean = not entry.is_weighted and inputs.mask is None


def _compute_example_accuracy(metric: Any, inputs: MetricInputs) -> Tensor:
    if inputs.predicted_classes is not None and isinstance(metric, keras.metrics.SparseCategoricalAccuracy):
        return inputs.predicted_classes == tf.cast(inputs.targets, tf.int32)
    return metric._fn(inputs.targets, inputs.outputs, **metric._fn_kwargs)
