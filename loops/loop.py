"""`Loop`: a custom training loop that runs many steps of the user's step function in each compiled call."""

from collections.abc import Callable, Sequence
from typing import Any

from fusetape.kernels.types import Nest
from fusetape.layers.introspection.keras_versions import Metric
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.loops.callbacks import Callback
from fusetape.loops.data import checks
from fusetape.loops.data.chunks import EpochLength
from fusetape.loops.data.feeds import ONE_PASS, Data, create_feed
from fusetape.loops.data.run_state import Logs
from fusetape.loops.engine.cluster import create_cluster
from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.distribution import check_no_strategy
from fusetape.loops.engine.options import EngineOptions, JitCompile
from fusetape.loops.engine.program_factory import ProgramFactory
from fusetape.loops.engine.reported_values import ReportedValues
from fusetape.loops.engine.single_step import SingleStep
from fusetape.loops.engine.step_binding import Arguments, StepBinding
from fusetape.loops.engine.trace_cache import TraceCache
from fusetape.loops.engine.tracer import Tracer
from fusetape.loops.runner import DirectoryPath, History, Runner

_DEFAULT_REPORT_INTERVAL = 100


class Loop(Runner):
    """A custom training loop: your `GradientTape` step, compiled together with the loop around it.

    Created in the scope of a mirrored strategy, it trains on all replicas with the result of one device.

    Args:
        step: Takes one batch, and returns a dict of scalars, one scalar (the loss) or None. A tuple of
            arrays arrives as separate arguments. A parameter named `seed` receives a new pair of integers
            in each step, for stateless random ops.
        state: The models, optimizers and variables that the step updates. They may be unbuilt.
        seed: Seeds the shuffling, dropout, and the weights that are not built yet.
        metrics: Keras metrics that the step updates. Each epoch resets and reports them.
        jit_compile: "auto" compiles the ops that are verified against eager execution, unless XLA runs them
            slowly. Any other op runs on TensorFlow's kernel. True also compiles the slow ones, and False
            compiles nothing.
        run_eagerly: Whether to run the same loop op by op, for debugging.
        check_finite: Whether to reject data that holds a NaN or infinity.
        stop_on_divergence: Whether to roll back a step with a non-finite loss or weight, and raise
            `DivergenceError`.

    Attributes:
        history: The history of the latest run so far, even if it was interrupted.

    Raises:
        TypeError: `step` is not callable.
        ValueError: `seed` or `jit_compile` is invalid, or the strategy is unsupported.

    Example:
        >>> import keras, numpy as np, tensorflow as tf
        >>> from fusetape import layers, loops
        >>> model = layers.Dense(1)
        >>> optimizer = keras.optimizers.SGD(0.1)
        >>> def train_step(x, y):
        ...     with tf.GradientTape() as tape:
        ...         loss = tf.reduce_mean((model(x) - y) ** 2)
        ...     weights = model.trainable_variables
        ...     optimizer.apply(tape.gradient(loss, weights), weights)
        ...     return {"loss": loss}
        >>> x = np.linspace(-1, 1, 64, dtype="float32")[:, None]
        >>> loop = loops.Loop(train_step, [model, optimizer], seed=0)
        >>> history = loop.run((x, 3 * x), epochs=50, verbose=0)
        >>> history["loss"][-1] < 1e-3
        True
    """

    def __init__(
        self,
        step: Callable[..., Any],
        state: Nest = (),
        seed: int | None = None,
        *,
        metrics: Sequence[Metric] = (),
        jit_compile: JitCompile = "auto",
        run_eagerly: bool = False,
        check_finite: bool = True,
        stop_on_divergence: bool = True,
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function, not {step!r}.")
        self.step = step
        self.metrics = metrics
        self.check_finite = check_finite
        cluster = create_cluster(state)
        compiler = Compiler(
            Tracer(state, seed, cluster=cluster),
            create_trace_cache(step, state, metrics),
            EngineOptions(jit_compile, run_eagerly, stop_on_divergence),
            cluster,
        )
        binding = StepBinding(step, compiler.tracer.seed_stream)
        super().__init__(
            compiler,
            ProgramFactory(compiler, ReportedValues(binding.call_on_batch), metrics),
            user_seed=seed,
            get_metrics=lambda: {metric.name: metric for metric in metrics},
        )
        self._single_step = SingleStep(compiler, binding.call_with_arguments)

    def run(
        self,
        data: Data = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        callbacks: Sequence[Callback] = (),
        checkpoint_dir: DirectoryPath = None,
        verbose: int = 1,
        validate: Callable[[], Logs] | None = None,
        *,
        steps: int | None = None,
        report_every: int | None = None,
        allow_changes: bool = False,
    ) -> History:
        """Trains for a number of epochs or steps.

        Args:
            data: An array, a tuple or dict of arrays (in memory or memory-mapped), a batched Dataset, a
                generator or a PyDataset. With `steps` it may also be None, or a tuple or dict of `Sample`.
            epochs: The number of further epochs, 1 by default. With `checkpoint_dir`, the run's total.
            batch_size: 32 by default. A partial last batch is used too.
            shuffle: Whether to shuffle the examples in each epoch. A Dataset keeps its own order.
            callbacks: Called with each epoch's `Report`.
            checkpoint_dir: The directory in which the run is saved, and from which the same call resumes.
            verbose: 0 for no output, 1 for a progress bar, 2 for a line after every epoch.
            validate: Called after each epoch. The values that it returns are reported with the prefix `val_`.
            steps: The number of further steps, in place of `epochs`. With `checkpoint_dir`, the run's total.
            report_every: With `steps`, the number of steps that count as an epoch, 100 by default.
            allow_changes: Whether to resume from `checkpoint_dir` with another learning rate, data or step.
                The differences are logged. By default they raise an error.

        Returns:
            For each scalar of the step, a list of its mean over each epoch's examples. For each metric, a
            list of its result after each epoch.

        Raises:
            CheckError: A runtime check failed, such as an assertion or an index. That step is rolled back.
            DivergenceError: The loss or a weight is not finite. That step is rolled back.
            TypeError: The step returned a list or tuple, or `data` holds an unsupported type.
            ValueError: An argument or the data is invalid, or `checkpoint_dir` holds a different run.
        """
        if self.compiler.cluster is None:
            check_no_strategy(self.state, "A Loop that was created without a strategy")
        epoch_length, epoch_count = resolve_run_length(epochs, steps, report_every)
        check_data = checks.check_all_finite if self.check_finite else lambda _: None
        feed = create_feed(data, batch_size, shuffle, check_data, epoch_length)
        return self.run_feed(
            feed, epoch_count, callbacks, checkpoint_dir, verbose, validate, allow_changes=allow_changes
        )

    def run_step(self, *args: Nest, **kwargs: Nest) -> Any:
        """Runs one compiled step, for a training loop that Python must drive.

        Args:
            *args: The step's positional arguments: arrays, tensors, numbers, or nests of them.
            **kwargs: The step's keyword arguments.

        Returns:
            The step's outputs as tensors, not reduced.

        Raises:
            CheckError: A runtime check failed. The step is rolled back.
            DivergenceError: The loss or a weight is not finite. The step is rolled back.
            ValueError: An argument is not finite, and `check_finite` is set. The loop has a strategy.
        """
        if not self.steps_done:
            check_no_strategy(self.state, "run_step")
        arguments: Arguments = dict(enumerate(args))
        arguments.update(kwargs)
        outputs = self._single_step(arguments, self.steps_done + 1, self.check_finite)
        self.steps_done += 1
        return outputs


def create_trace_cache(step: Callable[..., Any], state: Nest, metrics: Sequence[Metric] = ()) -> TraceCache:
    """Returns the trace cache of a custom step. Checkpoints store the names of its roots."""
    return TraceCache({keys.STATE: state, keys.METRICS: metrics, keys.STEP: step})


def resolve_run_length(
    epochs: int | None, steps: int | None, report_every: int | None
) -> tuple[EpochLength, int]:
    """Returns the length and the number of epochs for the arguments of `Loop.run`."""
    if (steps is None and report_every is not None) or (steps is not None and epochs is not None):
        raise ValueError(
            "Pass either epochs, or steps and optionally report_every. "
            f"Received: epochs={epochs}, steps={steps}, report_every={report_every}."
        )
    if steps is None:
        return ONE_PASS, 1 if epochs is None else epochs
    if report_every is None:
        report_every = _DEFAULT_REPORT_INTERVAL
    report_every = checks.validate_integer("report_every", report_every, 1)
    steps = checks.validate_integer("steps", steps, 0)
    return EpochLength(report_every, steps), -(-steps // report_every)
