"""The object that a Keras callback receives as `self.model` when a Trainer calls it."""

import os
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape.kernels.types import Nest
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import MetricsList
from fusetape.layers.saving import models
from fusetape.loops.engine.distribution import disable_distribution
from fusetape.loops.trainer.metrics import MetricCollection
from fusetape.loops.trainer.updater import Updater


class ModelProxy:
    """Adds what callbacks expect of a compiled Keras model. Any other attribute is that of the model.

    Args:
        updater: Holds the model and the optimizer.
        metric_collection: The Trainer's metrics.
        predict: `Trainer.predict`.
        evaluate: `Trainer.evaluate`.
    """

    def __init__(
        self,
        updater: Updater,
        metric_collection: MetricCollection,
        predict: Callable[..., Nest],
        evaluate: Callable[..., dict[str, Any]],
    ) -> None:
        with disable_distribution():
            counters = [tf.Variable(0, dtype=tf.int64, trainable=False) for _ in range(2)]
        vars(self).update(
            _model=updater.model,
            _metric_collection=metric_collection,
            _predict=predict,
            _evaluate=evaluate,
            optimizer=updater.optimizer,
            history=None,
            stop_training=False,
            stop_evaluating=False,
            train_function=None,
            # Only the callbacks of tf-keras read the rest.
            train_tf_function=None,
            distribute_strategy=tf.distribute.get_strategy(),
            _is_graph_network=False,
            _train_counter=counters[0],
            _test_counter=counters[1],
        )
        for weight in tracking.get_weights(updater.model):
            if not hasattr(weight, "path"):  # Keras 3's TensorBoard names histograms by it
                weight.path = tracking.get_variable_name(weight)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_model"), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._model, name, value)

    def __call__(self, *args: Nest, **kwargs: Nest) -> Nest:
        return self._model(*args, **kwargs)

    @property
    def layers(self) -> Sequence[object]:
        """The model's layers, or the model itself if it has no such attribute."""
        return getattr(self._model, "layers", [self._model])

    @property
    def metrics(self) -> list[MetricsList]:
        """Each metric's reported name and direction, in the form from which Keras 3 infers `mode`."""
        directions = [
            SimpleNamespace(name=name, _direction=metric._direction)
            for name, metric in self._metric_collection.metrics.items()
            if hasattr(metric, "_direction")
        ]
        return [MetricsList(directions)]

    def get_weights(self) -> list[np.ndarray]:
        return [np.array(weight.numpy()) for weight in tracking.get_weights(self._model)]

    def set_weights(self, values: Sequence[np.ndarray]) -> None:
        for weight, value in zip(tracking.get_weights(self._model), values, strict=True):
            weight.assign(value)

    def save(self, filepath: str | os.PathLike[str], **options: object) -> None:
        """Saves a Keras model in the format of Keras, and a fusetape layer with `layers.save`."""
        if hasattr(self._model, "save"):
            self._model.save(filepath, **options)
        else:
            models.save(self._model, filepath)

    def predict(self, x: Nest, batch_size: int | None = None, verbose: object = 0) -> Nest:
        return self._predict(x, batch_size)

    def evaluate(self, *args: Nest, verbose: object = 0, return_dict: bool = False, **kwargs: Nest) -> Nest:
        """As `Trainer.evaluate`, with the return types of `Model.evaluate`."""
        logs = self._evaluate(*args, **kwargs)
        if return_dict:
            return logs
        loss = logs.pop("loss")
        return [loss, *logs.values()] if logs else loss

    def make_train_function(self, force: bool = False) -> None:
        """Makes the loop look for mutations before the next step."""
        self.train_function = object()

    def _should_eval(self, epoch: int, validation_freq: int) -> bool:
        return True

    def _in_multi_worker_mode(self) -> bool:
        return False
