"""`Experiment`: the model, step and data that a user's script hands to `run_app`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from fusetape import loops
from fusetape.kernels.types import Nest
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.tracking import Module
from fusetape.loops.callbacks import Callback
from fusetape.loops.data.feeds import Data
from fusetape.loops.runner import History

EvaluationFunction = Callable[[], Any]
Hook = Callable[[], object]

DEFAULT_REPORT_INTERVAL = 100


class TrainFunction(Protocol):
    """Trains on an experiment's data. The arguments are as for `Loop.run`."""

    def __call__(
        self, *, epochs: int | None, steps: int | None, report_every: int | None, **run_options: Any
    ) -> History: ...


class Experiment:
    """A model with its training step and data, for `run_app`.

    Args:
        model: The layer, tf.Module or Keras model that `predict` and `export` use. It may be unbuilt.
        step: The training step, as for `Loop`.
        data: The training data, as for `Loop.run`.
        state: The optimizers, other models and variables that `step` updates.
        validate: Returns a dict of values. It runs after each epoch, and they are reported with the prefix
            `val_`.
        evaluate: Returns a dict of values. It runs after training and in the `evaluate` command. Defaults to
            `validate`.
        finish: Runs after the last step, and before the weights are saved and evaluated.
        predict: Replaces the `predict` command, which by default applies `model` to an array file.
        input_spec: The input of the exported model, as for `layers.export`. Defaults to what a fusetape layer
            was called with, and for another model to the first array of `data`.
        callbacks: As for `Loop.run`.
        shuffle: As for `Loop.run`.
        **loop_options: The keyword-only arguments of `Loop`, such as `metrics` and `check_finite`.

    Raises:
        TypeError: `model` is not a module, or one of the functions is not callable.
    """

    def __init__(
        self,
        model: Module,
        step: Callable[..., Any],
        data: Data = None,
        state: Nest = (),
        *,
        validate: EvaluationFunction | None = None,
        evaluate: EvaluationFunction | None = None,
        finish: Hook | None = None,
        predict: Hook | None = None,
        input_spec: Nest = None,
        callbacks: Sequence[Callback] = (),
        shuffle: bool = True,
        **loop_options: Any,
    ) -> None:
        if not tracking.is_module(model):
            raise TypeError(f"`model` must be a tf.Module or a Keras layer. Received: {model!r}.")
        functions = {"validate": validate, "evaluate": evaluate, "finish": finish, "predict": predict}
        for name, function in functions.items():
            if not (function is None or callable(function)):
                raise TypeError(f"`{name}` must be a function without arguments. Received: {function!r}.")
        self.model = model
        self.step = step
        self.data = data
        items = state if isinstance(state, list | tuple) else [state]  # a dict's keys identify its weights
        self.state = [model, *(item for item in items if item is not model)]
        self.validate = validate
        self.evaluate = evaluate or validate
        self.finish = finish
        self.predict = predict
        self.input_spec = input_spec
        self.callbacks = list(callbacks)
        self.shuffle = shuffle
        self._options = loop_options

    @staticmethod
    def from_trainer(trainer: loops.Trainer, x: Data, y: Nest = None, **options: Any) -> "Experiment":
        """Creates an experiment that runs `trainer.fit`, for a model with an ordinary loss.

        Args:
            trainer: The model, loss, optimizer and metrics.
            x: As for `Trainer.fit`.
            y: As for `Trainer.fit`.
            **options: `evaluate`, `finish`, `predict`, `input_spec`, `callbacks` and `shuffle` as for
                `Experiment`, and the arguments of `Trainer.fit` that are not flags, such as
                `validation_data`. `evaluate` defaults to evaluating `validation_data`.

        Returns:
            The experiment.
        """
        return _TrainerExperiment(trainer, x, y, **options)

    def get_inputs(self) -> Data:
        """Selects the part of the data that the model is assumed to receive.

        Returns:
            The first item of `data` if that is a tuple, and otherwise `data`.
        """
        return self.data[0] if isinstance(self.data, tuple) else self.data

    def create_train_function(self, seed: int) -> TrainFunction:
        """Creates the `Loop`. `run_app` calls this in the scope of the distribution strategy.

        Args:
            seed: The value of --seed.

        Returns:
            `Loop.run`, with the experiment's data and validation.
        """
        loop = loops.Loop(self.step, self.state, seed, **self._options)
        return functools.partial(loop.run, self.data, shuffle=self.shuffle, validate=self.validate)


class _TrainerExperiment(Experiment):
    """Its `data` is the `x` of `Trainer.fit`, and its options are further arguments of that method."""

    def __init__(self, trainer: loops.Trainer, x: Data, y: Nest, **options: Any) -> None:
        if not isinstance(trainer, loops.Trainer):
            raise TypeError(f"`trainer` must be a loops.Trainer. Received: {trainer!r}.")
        if "validate" in options:
            raise TypeError("A Trainer does not accept `validate`. Pass `validation_data`.")
        if options.get("validation_data") is not None:
            options.setdefault("evaluate", self._evaluate_validation_data)
        super().__init__(trainer.model, trainer.train_step, x, y=y, **options)
        self._trainer = trainer

    def get_inputs(self) -> Data:
        return self.data

    def create_train_function(self, seed: int) -> TrainFunction:
        return self._fit  # a Trainer without a seed has drawn one from the global seed, which --seed sets

    def _fit(
        self, *, epochs: int | None, steps: int | None, report_every: int | None, **run_options: Any
    ) -> History:
        if steps is not None:
            steps_per_epoch = min(steps, report_every or DEFAULT_REPORT_INTERVAL)
            epochs, remainder = divmod(steps, steps_per_epoch)
            if remainder:
                raise ValueError(
                    "A Trainer runs whole epochs, so --steps must be a multiple of --report_every. "
                    f"Received: --steps={steps}, --report_every={steps_per_epoch}."
                )
            run_options["steps_per_epoch"] = steps_per_epoch
        return self._trainer.fit(
            self.data, epochs=epochs or 1, shuffle=self.shuffle, **self._options, **run_options
        )

    def _evaluate_validation_data(self) -> dict[str, Any]:
        data = self._options["validation_data"]
        steps = self._options.get("validation_steps")
        if not isinstance(data, list | tuple):
            return self._trainer.evaluate(data, steps=steps)
        return self._trainer.evaluate(
            **dict(zip(("x", "y", "sample_weight"), data, strict=False)), steps=steps
        )
