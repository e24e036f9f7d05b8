"""Runs a Keras model's `train_step` and `test_step` on the engine."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import tensorflow as tf

from fusetape.kernels.types import Nest
from fusetape.kernels.xla import private
from fusetape.kernels.xla.tracing import convert_with_autograph
from fusetape.layers.core.keras_objects import Identifier
from fusetape.layers.introspection.keras_versions import Model, get_keras_module, get_keras_module_name
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.loops.data import checks
from fusetape.loops.data.array_buffers import ArrayBundle
from fusetape.loops.data.chunks import EpochLength, Feed
from fusetape.loops.data.feeds import create_feed
from fusetape.loops.data.stream_feed import is_stream
from fusetape.loops.engine.cluster import create_cluster
from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.distribution import disable_distribution
from fusetape.loops.engine.options import EngineOptions, JitCompile
from fusetape.loops.engine.output_info import trace_forward_pass
from fusetape.loops.engine.program_factory import ProgramFactory
from fusetape.loops.engine.trace_cache import TraceCache
from fusetape.loops.engine.tracer import Tracer
from fusetape.loops.keras import data as keras_data
from fusetape.loops.keras.single_trace import build_without_retrace
from fusetape.loops.keras.untrained_weights import CheckedTrainStep
from fusetape.loops.keras_hooks import Mode, get_step_counter
from fusetape.loops.runner import Runner
from fusetape.loops.trainer import targets
from fusetape.loops.trainer.loss_adapter import LossAdapter

_DEFAULT_BATCH_SIZE = 32


class KerasLoops:
    """The runners of one compiled model. They are cached on it, so that a second `fit` does not retrace.

    Attributes:
        train: Runs `train_step`.
        test: Runs `test_step`.
        trace_cache: The cache that both runners share.
    """

    def __init__(self, model: Model, options: EngineOptions) -> None:
        self._model = model
        self._keras_module = get_keras_module(model)
        self._options = options
        # The steps cast each batch to these dtypes, so a change must invalidate the traces.
        self._batch_dtypes: dict[Mode, Any] = {"train": None, "test": None}
        self.trace_cache = TraceCache({"model": model, "dtypes": self._batch_dtypes})
        self.train = self._create_runner("train", [model, model.optimizer], options)
        test_options = dataclasses.replace(options, stop_on_divergence=False)
        self.test = self._create_runner("test", [model], test_options)

    @classmethod
    def get_or_create(cls, model: Model, callbacks: Sequence[object], jit_compile: JitCompile) -> Self:
        """Returns the model's cached runners, or new ones if its optimizer or the options have changed."""
        # A TerminateOnNaN callback replaces the engine's divergence check.
        terminate_on_nan = get_keras_module(model).callbacks.TerminateOnNaN
        has_nan_callback = any(isinstance(callback, terminate_on_nan) for callback in callbacks)
        options = EngineOptions(
            jit_compile, bool(model.run_eagerly), stop_on_divergence=not has_nan_callback, cast_float64=False
        )
        # `vars` bypasses Keras's attribute tracking.
        loops = vars(model).get("_fusetape_loops")
        if loops is None or (loops._options, *loops.train.state) != (options, model, model.optimizer):
            loops = cls(model, options)
            vars(model)["_fusetape_loops"] = loops
        return loops

    def create_feed(
        self,
        mode: Mode,
        data: keras_data.AdaptedData,
        epoch_length: EpochLength,
        *,
        batch_size: int | None,
        shuffle: bool,
        check_finite: bool,
    ) -> Feed:
        """Returns the feed for the runner of `mode`, which checks the data before a step reads it."""
        if data.dtypes != self._batch_dtypes[mode]:  # assigning an equal object could count as a mutation
            self._batch_dtypes[mode] = data.dtypes
        self.trace_cache.invalidate_if_mutated()
        is_batched = is_stream(data.source)
        if is_batched:
            batch_size = None

        def check_data(arrays: Nest) -> None:
            nonlocal batch_size
            if check_finite:
                checks.check_all_finite(arrays)
            # Keras raises for an out-of-range label in eager execution, but not under XLA.
            has_targets = isinstance(arrays, tuple) and len(arrays) > 1 and arrays[1] is not None
            if not has_targets or self._model.run_eagerly:
                return
            example_count = checks.count_rows(arrays)
            if not batch_size:
                batch_size = example_count if is_batched else _DEFAULT_BATCH_SIZE
            self._check_labels(arrays[0], arrays[1], min(batch_size, example_count))

        feed = create_feed(data.source, batch_size, shuffle, check_data, epoch_length)
        feed.get_example_chunk()  # checks a stream's first batch, from which `check_data` takes `batch_size`
        return feed

    def _check_labels(self, x: Nest, y: Nest, batch_size: int) -> None:
        """Raises ValueError if a label in `y` is out of range for the model's output."""
        model = self._model
        base_class = self._keras_module.Model
        if type(model).train_step is not base_class.train_step:
            return
        if type(model).compute_loss is not base_class.compute_loss:
            return
        losses = tf.nest.flatten(getattr(model, "loss", None))
        if not any(map(_is_label_loss, losses)):
            return

        # The trace uses the real batch size, because a stateful layer keeps one state per example.
        trace_model = functools.partial(trace_forward_pass, model, x, self.train.compiler, batch_size)
        outputs = self.trace_cache.get_or_create(ArrayBundle(x).row_signature, trace_model).output_spec
        output_names = getattr(model, "output_names", None) or ()
        losses_by_output = {}
        try:
            if tf.nest.is_nested(model.loss):
                loss_matches = targets.match_to_outputs(model.loss, outputs, output_names, is_partial=True)
                losses_by_output = {match.output_index: match.value for match in loss_matches}
            target_matches = targets.match_to_outputs(y, outputs, output_names)
        except ValueError:  # Keras accepts more structures. The step's runtime checks cover their labels.
            return
        flat_outputs = tf.nest.flatten(outputs)
        for match in target_matches:
            loss = losses_by_output.get(match.output_index, model.loss)
            if _is_label_loss(loss):
                LossAdapter(loss).check_targets(match.path, match.value, flat_outputs[match.output_index])

    def _create_runner(self, mode: Mode, state: list[Any], options: EngineOptions) -> Runner:
        step_logs = _StepLogs(self._model)
        checked_step = CheckedTrainStep(self._model)

        def run_step(batch: Nest) -> dict[str, tf.Tensor]:
            data = keras_data.pack_batch(self._keras_module, batch, self._batch_dtypes[mode])
            if mode == "train":
                with build_without_retrace(self._model):
                    logs = checked_step(self._model.train_step, data)
            else:
                logs = convert_with_autograph(self._model.test_step)(data)
            step_logs.record_logs(logs)
            summary_writer, _, _ = private.get_summary_state()
            counter = get_step_counter(self._model, mode)
            if summary_writer is not None and counter is not None:
                counter.assign_add(1)
            return {}

        cluster = create_cluster(state) if mode == "train" else None
        tracer = Tracer(state, seed=None, cluster=cluster)
        compiler = Compiler(tracer, self.trace_cache, options, cluster)
        return Runner(compiler, ProgramFactory(compiler, run_step, [step_logs]))


def get_signature_roots(model: Model) -> dict[str, Any]:
    """Returns, by name, the objects whose settings a checkpoint of `model` must match."""
    compiled_loss = getattr(model, "_compile_loss", None) or getattr(model, "compiled_loss", None)
    return {
        keys.MODEL: model,
        keys.OPTIMIZER: model.optimizer,
        keys.LOSS: model.loss,
        keys.LOSS_WEIGHTS: getattr(compiled_loss, "_user_loss_weights", None),
    }


def _is_label_loss(loss: Identifier) -> bool:
    """Returns whether `loss` is a single loss whose targets are class indices."""
    if loss is None or tf.nest.is_nested(loss):
        return False
    try:
        return LossAdapter(loss).takes_labels
    except ValueError:  # a name that only `Model.compile` resolves
        return False


class _StepLogs:
    """A metric that reports the logs of `Model.fit`.

    These are the results of the model's metrics, unless the step returns other keys. Then they are the values
    that the last step returned.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._last_values: dict[str, tf.Variable] | None = None

    def record_logs(self, logs: Mapping[str, Any]) -> None:
        """Stores the return value of a step, unless it has the same keys as the metrics' results."""
        if self._last_values is None and logs.keys() == self._get_metric_results().keys():
            return
        values = {name: tf.cast(value, tf.float32) for name, value in logs.items()}
        if self._last_values is None:
            with tf.init_scope(), disable_distribution():
                self._last_values = {
                    name: tf.Variable(tf.zeros(value.shape), trainable=False)
                    for name, value in values.items()
                }
        for name, value in values.items():
            self._last_values[name].assign(value)

    def reset_state(self) -> None:
        self._model.reset_metrics()

    def result(self) -> Mapping[str, Any]:
        if self._last_values is None:
            return self._get_metric_results()
        return self._last_values

    def _get_metric_results(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for metric in self._model.metrics:
            if not getattr(metric, "built", True) and get_keras_module_name(metric) == "keras":
                continue  # an unbuilt Keras 3 metric has no result
            result = metric.result()
            if isinstance(result, Mapping):
                results.update(result)
            else:
                results[metric.name] = result
        return results
