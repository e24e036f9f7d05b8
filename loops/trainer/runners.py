"""Creates the runners of a Trainer's training, evaluation and prediction."""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from fusetape.kernels.types import Nest
from fusetape.loops.data import checks
from fusetape.loops.data.array_buffers import ArrayBundle
from fusetape.loops.data.chunks import Feed
from fusetape.loops.data.run_state import Logs
from fusetape.loops.engine.cluster import Cluster, create_cluster
from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.inference import InferenceRunner
from fusetape.loops.engine.options import EngineOptions
from fusetape.loops.engine.output_info import OutputInfo, trace_forward_pass
from fusetape.loops.engine.program_factory import ProgramFactory
from fusetape.loops.engine.step_binding import StepBinding
from fusetape.loops.engine.trace_cache import TraceCache
from fusetape.loops.engine.tracer import Tracer
from fusetape.loops.runner import Runner
from fusetape.loops.trainer.feeds import DEFAULT_BATCH_SIZE
from fusetape.loops.trainer.metrics import MetricCollection
from fusetape.loops.trainer.multi_output_loss import StepLogs
from fusetape.loops.trainer.updater import Updater

Step = Callable[..., StepLogs]


class TrainerRunners:
    """The three runners of one model, which share a trace cache. Under a strategy, only training is sharded.

    Args:
        updater: Holds the model and the optimizer.
        train_step: Updates the model on one batch.
        test_step: Evaluates one batch.
        metrics: The metrics that both steps update.
        trace_cache: The Trainer's cache.
        options: How to compile.
        seed: The seed that the user passed, or None.

    Attributes:
        train: Runs `train_step`.
        test: Runs `test_step`.
        inference: Runs the forward pass.
    """

    def __init__(
        self,
        updater: Updater,
        train_step: Step,
        test_step: Step,
        metrics: MetricCollection,
        trace_cache: TraceCache,
        options: EngineOptions,
        seed: int | None,
    ) -> None:
        model = updater.model
        self._model = model
        self._metrics = metrics
        self._trace_cache = trace_cache
        cluster = create_cluster(model)
        tracer = Tracer([model, updater.optimizer], seed, cluster=cluster)
        self.train = self._create_runner(train_step, tracer, options, seed, cluster)
        test_options = dataclasses.replace(options, stop_on_divergence=False)
        self.test = self._create_runner(test_step, Tracer([model], self.train.seed), test_options)
        predict_tracer = Tracer([model], self.train.seed, seed_layers=False)
        predict_compiler = Compiler(predict_tracer, trace_cache, options)
        self.inference = InferenceRunner(model, predict_compiler, self.get_output_info)

    def evaluate_feed(self, feed: Feed) -> Logs:
        """Returns the loss and the metrics on one pass of `feed`."""
        history = self.test.run_feed(feed)
        return {name: values[0] for name, values in history.items()}

    def get_output_info(
        self, x: Nest, batch_size: int | None, varying_shapes: Sequence[tf.TensorShape] | None = None
    ) -> OutputInfo:
        """Describes the outputs for inputs like `x`. The first call builds the model from the seed.

        With `varying_shapes`, which have unknown dimensions, all inputs that fit them share one trace.
        """
        bundle = ArrayBundle(x)
        compiler = self.train.compiler

        def trace_model(shapes: Sequence[tf.TensorShape] | None = None) -> OutputInfo:
            example_count = min(batch_size or DEFAULT_BATCH_SIZE, checks.count_rows(x, "x"))
            return trace_forward_pass(self._model, x, compiler, example_count, shapes)

        if varying_shapes and not compiler.options.run_eagerly:
            key = "output info", bundle.rank_signature, repr(varying_shapes)
            info = compiler.get_dynamic_shape_program(key, lambda: trace_model(varying_shapes))
            if info and all(spec.shape.rank for spec in tf.nest.flatten(info.output_spec)):
                return info
        return self._trace_cache.get_or_create(bundle.row_signature, trace_model)

    def _create_runner(
        self,
        step: Step,
        tracer: Tracer,
        options: EngineOptions,
        user_seed: int | None = None,
        cluster: Cluster | None = None,
    ) -> Runner:
        compiler = Compiler(tracer, self._trace_cache, options, cluster)
        metrics = [self._metrics] if self._metrics else []
        return Runner(
            compiler,
            ProgramFactory(compiler, StepBinding(step, tracer.seed_stream).call_on_batch, metrics),
            user_seed=user_seed,
            get_metrics=lambda: self._metrics.metrics,
        )
