"""`Trainer`: `fit`, `evaluate` and `predict` for any tf.Module, on the engine of `Loop`."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fusetape.kernels.types import Nest
from fusetape.kernels.xla.tracing import disable_autograph
from fusetape.layers.core import calling, keras_objects
from fusetape.layers.core.keras_objects import Identifier
from fusetape.layers.introspection.tracking import Module
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.layers.saving import migrations
from fusetape.loops.callbacks import Callback
from fusetape.loops.checkpoints.session import RunSpec
from fusetape.loops.data import checks
from fusetape.loops.data.feeds import Data, create_epoch_length
from fusetape.loops.engine.distribution import check_no_strategy
from fusetape.loops.engine.options import EngineOptions, JitCompile
from fusetape.loops.engine.trace_cache import TraceCache
from fusetape.loops.runner import Counters, DirectoryPath, History
from fusetape.loops.trainer.data_options import ClassWeights, apply_data_options
from fusetape.loops.trainer.feeds import Batch, FeedFactory
from fusetape.loops.trainer.hooks import KerasCallback, create_hooks
from fusetape.loops.trainer.metrics import MetricCollection
from fusetape.loops.trainer.model_proxy import ModelProxy
from fusetape.loops.trainer.multi_output_loss import MultiOutputLoss, StepLogs
from fusetape.loops.trainer.pickling import create_picklable_proxy
from fusetape.loops.trainer.runners import TrainerRunners
from fusetape.loops.trainer.steps import TrainerSteps
from fusetape.loops.trainer.updater import Updater


class Trainer:
    """Supervised training with a compiled loop, and the `fit`, `evaluate` and `predict` of Keras.

    Regularizers, constraints, loss scaling and the training flag are applied automatically. A Trainer can be
    pickled, and trains on all replicas if it is created in the scope of a mirrored strategy.

    Args:
        model: A fusetape layer, any callable tf.Module, or a Keras layer or model. It may be unbuilt.
        loss: A Keras loss by name or as an object, or a `function(targets, outputs)`. For several outputs, a
            dict or list with one for each. Cross-entropy is computed from logits if the model ends in
            softmax, sigmoid, or a Dense with no activation.
        optimizer: A Keras optimizer by name or as an object. It provides schedules, clipping, gradient
            accumulation and weight decay.
        metrics: Keras metrics by name or as objects, or functions. For several outputs, a dict or list of
            lists.
        seed: Seeds the shuffling, dropout, and the weights that are not built yet.
        loss_weights: The factor of each output's loss, by name or position. The default is 1.
        weighted_metrics: Like `metrics`, but weighted by `sample_weight`.
        jit_compile: As for `Loop`.
        run_eagerly: As for `Loop`.
        check_finite: As for `Loop`.
        stop_on_divergence: As for `Loop`.

    Raises:
        TypeError: `loss` is None, or another argument has an unsupported type.
        ValueError: A name is unknown, two metrics have the same name, or the strategy is unsupported.

    Example:
        >>> import keras, numpy as np
        >>> from fusetape import layers, loops
        >>> x = np.linspace(-1, 1, 64)[:, None]
        >>> trainer = loops.Trainer(layers.Dense(1), "mse", keras.optimizers.SGD(0.1), ["mae"], seed=0)
        >>> history = trainer.fit(x, 3 * x, epochs=50, verbose=0)
        >>> sorted(history)
        ['loss', 'mae']
        >>> trainer.evaluate(x, 3 * x)["mae"] < 0.01
        True
        >>> trainer.predict(x).shape
        (64, 1)
    """

    def __init__(
        self,
        model: Module,
        loss: Identifier | Nest,
        optimizer: Identifier = "adam",
        metrics: Nest = (),
        seed: int | None = None,
        *,
        loss_weights: Nest = None,
        weighted_metrics: Nest = (),
        jit_compile: JitCompile = "auto",
        run_eagerly: bool = False,
        check_finite: bool = True,
        stop_on_divergence: bool = True,
    ) -> None:
        calling.validate_model(model)
        self._arguments = {
            "loss": loss,
            "loss_weights": loss_weights,
            "metrics": metrics,
            "weighted_metrics": weighted_metrics,
            "seed": seed,
            "jit_compile": jit_compile,
            "run_eagerly": run_eagerly,
            "stop_on_divergence": stop_on_divergence,
        }
        output_names = getattr(model, "output_names", None) or ()
        multi_output_loss = MultiOutputLoss(loss, loss_weights, output_names)
        self.updater = Updater(model, keras_objects.resolve_identifier("optimizer", optimizer))
        self.metric_collection = MetricCollection(
            metrics or (), weighted_metrics or (), output_names, has_one_loss=not tf.nest.is_nested(loss)
        )
        self._trace_cache = TraceCache(
            {
                keys.MODEL: model,
                keys.OPTIMIZER: self.optimizer,
                keys.LOSS: multi_output_loss.losses,
                keys.LOSS_WEIGHTS: loss_weights,
                keys.METRICS: [metrics, weighted_metrics],
            }
        )
        options = EngineOptions(jit_compile, run_eagerly, stop_on_divergence)
        self._steps = TrainerSteps(self.updater, multi_output_loss, self.metric_collection)
        self._runners = TrainerRunners(
            self.updater,
            self.train_step,
            self.test_step,
            self.metric_collection,
            self._trace_cache,
            options,
            seed,
        )
        self.loop = self._runners.train
        self.test_loop = self._runners.test
        self._feeds = FeedFactory(self._steps, self._trace_cache, self._runners.get_output_info, check_finite)

    @property
    def model(self) -> Any:
        """The model. It can be mutated, but a different model needs a new Trainer."""
        return self.updater.model

    @property
    def optimizer(self) -> Any:
        """The optimizer, wrapped in a LossScaleOptimizer if the model computes in float16."""
        return self.updater.optimizer

    @property
    def history(self) -> History:
        """The history of the latest `fit` so far, even if it was interrupted."""
        return self.loop.history

    @property
    def jit_compiled(self) -> bool:
        """Whether XLA compiles the training step."""
        return self.loop.jit_compiled

    @property
    def jit_reason(self) -> str:
        """A sentence that lists the training step's fallback ops, or else explains `jit_compiled`."""
        return self.loop.jit_reason

    @property
    def fallback_ops(self) -> list[str]:
        """The types of the training step's ops that run on TensorFlow's kernels, between XLA regions."""
        return self.loop.fallback_ops

    @property
    def check_finite(self) -> bool:
        """Whether data that holds a NaN or infinity is rejected."""
        return self._feeds.check_finite

    @check_finite.setter
    def check_finite(self, check_finite: bool) -> None:
        self._feeds.check_finite = check_finite

    def fit(
        self,
        x: Data,
        y: Nest = None,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool = True,
        validation_data: Nest | tf.data.Dataset = None,
        sample_weight: Nest = None,
        callbacks: Sequence[Callback | KerasCallback] | None = (),
        checkpoint_dir: DirectoryPath = None,
        verbose: int = 1,
        *,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_split: float = 0.0,
        class_weight: ClassWeights = None,
        validate_ema: bool = False,
        allow_changes: bool = False,
    ) -> History:
        """Trains the model.

        Args:
            x: An array, or a list, tuple or dict of arrays. Alternatively a batched Dataset, a generator or
                a PyDataset of `(x, y)` or `(x, y, sample_weight)`.
            y: The targets, if `x` holds arrays.
            epochs: The number of further epochs. With `checkpoint_dir`, the run's total.
            batch_size: 32 by default, and only for arrays. A partial last batch is used too.
            shuffle: Whether to shuffle the examples in each epoch. A Dataset keeps its own order.
            validation_data: `(x, y)`, `(x, y, sample_weight)`, or a source of batches as for `x`. It is
                evaluated after each epoch, and its values are reported with the prefix `val_`.
            sample_weight: Non-negative weights for the loss and `weighted_metrics`, if `x` holds arrays.
            callbacks: Callables that receive each epoch's `Report`, and callbacks of Keras 3 or tf-keras.
            checkpoint_dir: The directory in which the run is saved, and from which the same call resumes.
            verbose: 0 for no output, 1 for a progress bar, 2 for a line after every epoch.
            steps_per_epoch: If set, each epoch has this many steps, and continues in the data where the
                previous one stopped.
            validation_steps: If set, validation uses only this many batches from the start.
            validation_split: The fraction of the arrays, taken from their end, to use as validation data.
            class_weight: Maps class indices to the sample weight of their training examples, 1 by default.
            validate_ema: Whether validation and the callbacks after each epoch see the moving averages of
                the weights, which the optimizer keeps under `use_ema`. Training is unaffected.
            allow_changes: As for `Loop.run`.

        Returns:
            For the loss and each metric, a list with one value for each epoch.

        Raises:
            CheckError: A runtime check failed, such as an assertion or an index. That step is rolled back.
            DivergenceError: The loss or a weight is not finite. That step is rolled back.
            TypeError: The targets are strings, or `validation_data` or a callback has an unsupported type.
            ValueError: The data does not match the model or the loss, a weight would not be trained, two
                arguments conflict, or `checkpoint_dir` holds a different run.
        """
        epochs = checks.validate_integer("epochs", epochs, 0)
        if self.loop.compiler.cluster is None:
            check_no_strategy(self.model, "A Trainer that was created without a strategy")
        epoch_length = create_epoch_length("steps_per_epoch", steps_per_epoch)
        data, validation_data = apply_data_options(
            Batch(x, y, sample_weight), validation_data, validation_split, class_weight
        )
        feed = self._feeds.create_feed(data, batch_size, shuffle, epoch_length)
        validation_feed = None
        if validation_data is not None:
            validation_feed = self._feeds.create_validation_feed(
                validation_data, validation_steps, batch_size
            )
        feed.get_example_chunk()  # for a Dataset, this checks the first batch and builds the model
        self._build_optimizer()
        spec = RunSpec(
            feed,
            epochs,
            validation_feed,
            metadata={keys.VALIDATE_EMA: True} if validate_ema else {},
            roots=self._trace_cache.roots,
            validation_state=self.test_loop.compiler.tracer.get_random_state(),
            allow_changes=allow_changes,
        )
        create_proxy = functools.partial(
            ModelProxy, self.updater, self.metric_collection, self.predict, self.evaluate
        )
        hooks = create_hooks(
            self._runners, self.updater, spec, callbacks, create_proxy, verbose, validate_ema
        )
        return self.loop.run_with_hooks(spec, hooks, checkpoint_dir)

    def evaluate(
        self,
        x: Data,
        y: Nest = None,
        batch_size: int | None = None,
        sample_weight: Nest = None,
        steps: int | None = None,
    ) -> dict[str, Any]:
        """Computes the loss and the metrics with `training=False`.

        Args:
            x: As for `fit`.
            y: As for `fit`.
            batch_size: By default a large size if it cannot change the results, and otherwise 32.
            sample_weight: As for `fit`.
            steps: If set, only this many batches from the start are evaluated.

        Returns:
            The loss, including regularization penalties, and each metric, by name.

        Raises:
            CheckError: A runtime check failed.
            ValueError: The data does not match the model or the loss.
        """
        epoch_length = create_epoch_length("steps", steps, "restart")
        feed = self._feeds.create_test_feed(Batch(x, y, sample_weight), batch_size, epoch_length)
        return self._runners.evaluate_feed(feed)

    def predict(self, x: Nest, batch_size: int | None = None) -> Any:
        """Computes the model's outputs with `training=False`.

        Args:
            x: An array, or a list, tuple or dict of arrays. Alternatively a finite Dataset of inputs, or of
                tuples that start with them.
            batch_size: By default up to 1,024, depending on the size of an example.

        Returns:
            The outputs as NumPy arrays, in the structure that the model returns.

        Raises:
            CheckError: A runtime check failed.
            ValueError: `x` is empty or an infinite Dataset, or is not finite while `check_finite` is set.
        """
        return self._runners.inference.predict(x, batch_size, self.check_finite)

    def build(self, x: Nest, batch_size: int | None = None) -> None:
        """Creates the model's weights and the optimizer's slot variables, as the first `fit` would.

        Args:
            x: Example inputs: an array, or a list, tuple or dict of arrays.
            batch_size: The batch size of a stateful layer's state, 32 by default.

        Raises:
            ValueError: The model has no trainable weights.
        """
        self._trace_cache.invalidate_if_mutated()
        self._steps.bind_outputs(self._runners.get_output_info(checks.to_arrays(x), batch_size))
        self._build_optimizer()

    # `Population` uses the next five methods to trace and check its members.

    @disable_autograph
    def train_step(self, x: Nest, y: Nest, weights: Nest = None) -> StepLogs:
        """Updates the model on one batch with the sample weights `weights`, inside the loop's trace."""
        return self._steps.train_step(x, y, weights)

    @disable_autograph
    def test_step(self, x: Nest, y: Nest, weights: Nest = None) -> StepLogs:
        """Evaluates one batch with the sample weights `weights`, inside the loop's trace."""
        return self._steps.test_step(x, y, weights)

    def run_forward_passes(self, x: Nest, y: Nest, weights: Nest = None) -> None:
        """Runs both steps without the gradients and the update, which is faster to trace."""
        self._steps.compute_loss(x, y, weights, training=True)
        self.test_step(x, y, weights)

    def check_data(self, arrays: Nest, batch_size: int | None = None) -> None:
        """Raises an error unless `(x, y)` or `(x, y, sample_weight)` matches the model and the loss."""
        self._feeds.check_data(arrays, batch_size)

    def choose_test_batch_size(self, x: Nest, default_size: int | None) -> int | None:
        """Returns a large batch size for `x` if that cannot change a result, and else `default_size`."""
        return self._feeds.choose_test_batch_size(x, default_size)

    def __getstate__(self) -> dict[str, Any]:
        """Returns what further training needs, without the traces. Pickles store these keys."""
        arguments = self._arguments | {"check_finite": self.check_finite}
        seed_state = self.loop.compiler.tracer.seed_stream.state.numpy()
        return {
            "updater": self.updater,
            "arguments": tf.nest.map_structure(create_picklable_proxy, arguments),
            "progress": (*self.loop.get_counters(), seed_state),
            "history": self.history,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.migrate_trainer_state(state)
        updater = state["updater"]
        Trainer.__init__(self, updater.model, optimizer=updater.optimizer, **state["arguments"])
        self.updater.built_weights = updater.built_weights
        *counters, seed_state = state["progress"]
        self.loop.set_counters(Counters(*counters))
        self.loop.history = state["history"]
        self.loop.compiler.tracer.seed_stream.state.assign(seed_state)

    def _build_optimizer(self) -> None:
        self._trace_cache.get_or_create("optimizer", self.updater.build)
