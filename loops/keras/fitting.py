"""`fit`: runs a Keras model on the engine, or delegates to `Model.fit` if the engine cannot run it."""

import warnings
from collections.abc import Container, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal

import keras
import tensorflow as tf

from fusetape.kernels.types import Nest
from fusetape.layers.core import keras_objects
from fusetape.layers.introspection.keras_versions import (
    Model,
    get_keras_module,
    is_keras_layer,
    use_compiled_trainable_state,
)
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.loops.checkpoints.session import RunSpec
from fusetape.loops.data.feeds import create_epoch_length
from fusetape.loops.data.stream_feed import is_infinite, is_stream
from fusetape.loops.engine.options import JitCompile
from fusetape.loops.keras import data as keras_data
from fusetape.loops.keras.steps import KerasLoops, get_signature_roots
from fusetape.loops.keras.untrained_weights import check_weights_in_model_fit
from fusetape.loops.keras_hooks import FitHooks, Validation
from fusetape.loops.runner import DirectoryPath
from fusetape.loops.trainer.data_options import ClassWeights, split_validation_data
from fusetape.loops.trainer.feeds import Batch

_TF_KERAS_OPTIONS = frozenset({"max_queue_size", "workers", "use_multiprocessing"})
# `Model.fit` calls these methods and the engine does not, so it would ignore an override.
_BYPASSED_METHODS = ("evaluate", "make_train_function", "make_test_function")


def fit(
    model: Model,
    x: Nest | tf.data.Dataset = None,
    y: Nest = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | Literal["auto"] = "auto",
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    validation_split: float = 0.0,
    validation_data: Nest | tf.data.Dataset = None,
    shuffle: bool | str = True,
    class_weight: ClassWeights = None,
    sample_weight: Nest = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Container[int] = 1,
    *,
    checkpoint_dir: DirectoryPath = None,
    allow_changes: bool = False,
    check_finite: bool = True,
    jit_compile: JitCompile = "auto",
    **tf_keras_options: object,
) -> Any:
    """Trains a Keras model as `Model.fit` does, but runs many calls of its `train_step` per compiled call.

    The arguments from `x` to `validation_freq` mean what they do in the model's version of Keras.

    In these cases it delegates to `Model.fit`, with no speedup:

    - Sparse or ragged tensors, or a Dataset whose examples vary in shape.
    - A generator or PyDataset with `class_weight` or `workers`.
    - Data of infinite length without `steps_per_epoch` or `validation_steps`, or a validation generator
      without `validation_steps`.
    - `shuffle="batch"`, a `BackupAndRestore` callback, or a step limit in `keras.config`.
    - A model that overrides `evaluate`, `make_train_function` or `make_test_function`.

    Args:
        model: A Keras 3 or tf-keras model on which `compile` has been called.
        x: The inputs, as an array, tensor or DataFrame, or a list or dict of them. Or a Dataset, generator
            or PyDataset that yields batches of inputs, targets and, optionally, sample weights.
        y: The targets. It must be None if `x` yields batches.
        batch_size: The number of examples per step, 32 by default. It is ignored if `x` yields batches.
        epochs: The index of the epoch before which training stops.
        verbose: 0 is silent, 1 or "auto" shows a progress bar, and 2 prints one line per epoch.
        callbacks: Keras callbacks. One that has per-batch hooks limits each compiled call to one step.
        validation_split: The fraction of the arrays, taken from their end, to use as validation data.
        validation_data: A tuple `(x, y)` or `(x, y, sample_weight)`, or a Dataset, generator or PyDataset.
            It overrides `validation_split`.
        shuffle: Whether to shuffle the training data before each epoch. A Dataset or generator is not
            shuffled.
        class_weight: Maps each class index to the weight of its examples in the training loss.
        sample_weight: The weight of each example in the training loss. It must be None if `x` yields batches.
        initial_epoch: The index of the first epoch.
        steps_per_epoch: The number of steps in an epoch. The default is one pass over the data.
        validation_steps: The number of batches in each validation. The default is all of them.
        validation_batch_size: The number of examples per validation batch. The default is `batch_size`.
        validation_freq: The number of epochs between validations, or a list of the epochs, counted from 1,
            after which to validate.
        checkpoint_dir: The directory in which to save checkpoints. If it holds one, the run resumes from it,
            with the state of its callbacks.
        allow_changes: As for `Loop.run`.
        check_finite: Whether to reject data that holds a NaN or infinity.
        jit_compile: "auto", True or False, as for `Loop`. The model's `jit_compile` is ignored.
        **tf_keras_options: tf-keras's `max_queue_size`, `workers` and `use_multiprocessing`.

    Returns:
        The model's `History` callback, whose `history` maps each metric's name to its value in each epoch.

    Raises:
        TypeError: `model` is not a Keras model, or a keyword argument is unknown.
        ValueError: `model` is not compiled, or its strategy is unsupported. The data is invalid, such as a
            label that is out of range. The loss depends on a trainable weight that Keras does not track and
            `train_step` does not update. `checkpoint_dir` holds a different run, or is set in a case that is
            delegated to `Model.fit`.
        CheckError: A runtime check in the step failed, such as that of an embedding index.
        DivergenceError: The loss or a weight is not finite, and there is no `TerminateOnNaN` callback.

    Example:
        >>> import keras, numpy as np
        >>> from fusetape.loops.keras import fit
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.1), "mse")
        >>> x = np.linspace(-1, 1, 64, dtype="float32")[:, None]
        >>> history = fit(model, x, 3 * x, epochs=50, verbose=0)
        >>> history.history["loss"][-1] < 1e-3
        True
    """
    _check_arguments(model, tf_keras_options)
    keras_module = get_keras_module(model)
    user_callbacks = _flatten_callbacks(keras_module, callbacks)
    x, x_sample = keras_data.peek_first_batch(x)
    validation_data, validation_sample = keras_data.peek_first_batch(validation_data)

    unsupported_feature = _find_unsupported_setting(model, user_callbacks, shuffle)
    if unsupported_feature is None:
        if x_sample is not x and (class_weight or tf_keras_options):
            unsupported_feature = "a generator or PyDataset with `class_weight` or worker options"
        elif _has_unbounded_epochs(x, steps_per_epoch, validation_data, validation_steps):
            unsupported_feature = "unbounded data without `steps_per_epoch` or `validation_steps`"
        elif not all(map(keras_data.is_dense, (x_sample, y, sample_weight, validation_sample))):
            unsupported_feature = "data other than dense batches of one shape"
    if unsupported_feature is not None:
        if checkpoint_dir is not None:
            raise ValueError(
                f"`checkpoint_dir` cannot be used with {unsupported_feature}, for which `fit` delegates to "
                f"`Model.fit`. Remove one of the two. Received: checkpoint_dir={checkpoint_dir!r}."
            )
        with check_weights_in_model_fit(model):
            return model.fit(
                x=x,
                y=y,
                batch_size=batch_size,
                epochs=epochs,
                verbose=verbose,
                callbacks=callbacks,
                validation_split=validation_split,
                validation_data=validation_data,
                shuffle=shuffle,
                class_weight=class_weight,
                sample_weight=sample_weight,
                initial_epoch=initial_epoch,
                steps_per_epoch=steps_per_epoch,
                validation_steps=validation_steps,
                validation_batch_size=validation_batch_size,
                validation_freq=validation_freq,
                **tf_keras_options,
            )

    epoch_indices = range(initial_epoch, _limit_epochs(keras_module, epochs))
    if verbose == "auto":
        verbose = 1
    train_inputs, validation_inputs = _select_validation_inputs(
        keras_module, Batch(x, y, sample_weight), validation_data, validation_split
    )
    with use_compiled_trainable_state(model):
        loops = KerasLoops.get_or_create(model, user_callbacks, jit_compile)
        train_feed = loops.create_feed(
            "train",
            keras_data.adapt_data(keras_module, train_inputs, class_weight),
            keras_data.get_epoch_length(keras_module, x, steps_per_epoch),
            batch_size=batch_size,
            shuffle=bool(shuffle),
            check_finite=check_finite,
        )
        validation_feed = None
        validation = None
        if validation_inputs is not None:
            validation_feed = loops.create_feed(
                "test",
                keras_data.adapt_data(keras_module, validation_inputs),
                create_epoch_length("validation_steps", validation_steps or None, "restart"),
                batch_size=validation_batch_size or batch_size,
                shuffle=False,
                check_finite=check_finite,
            )
            validation = Validation(loops.test, validation_feed, validation_freq)

        hooks = FitHooks(
            keras_module,
            model,
            user_callbacks,
            loops.trace_cache,
            validation,
            epoch_indices,
            train_feed.steps_per_epoch,
            verbose,
        )
        spec = RunSpec(
            train_feed,
            len(epoch_indices),
            validation_feed,
            metadata={keys.INITIAL_EPOCH: initial_epoch},
            roots=get_signature_roots(model),
            validation_state=loops.test.compiler.tracer.get_random_state(),
            allow_changes=allow_changes,
        )
        loops.train.run_with_hooks(spec, hooks, checkpoint_dir)
    return model.history


def _check_arguments(model: Model, tf_keras_options: dict[str, object]) -> None:
    if not (is_keras_layer(model) and hasattr(model, "train_step")):
        raise TypeError(
            f"`model` must be a Keras model. Received: {type(model).__name__}. "
            "For a tf.Module, use `loops.Trainer`."
        )
    unknown_names = tf_keras_options.keys() - _TF_KERAS_OPTIONS
    if unknown_names:
        raise TypeError(f"fit() got an unexpected keyword argument {min(unknown_names)!r}.")
    if get_keras_module(model) is keras:
        keras_objects.check_tensorflow_backend()
    if not (getattr(model, "compiled", False) or getattr(model, "optimizer", None)):
        raise ValueError("`model` must be compiled. Call `model.compile(optimizer, loss)` before `fit`.")


def _flatten_callbacks(keras_module: ModuleType, callbacks: Any) -> list[keras.callbacks.Callback]:
    if isinstance(callbacks, keras_module.callbacks.CallbackList):
        return list(callbacks.callbacks)
    return list(tf.nest.flatten(callbacks or []))


def _find_unsupported_setting(
    model: Model, callbacks: Sequence[keras.callbacks.Callback], shuffle: bool | str
) -> str | None:
    """Returns the description of a setting that only `Model.fit` implements, or None."""
    keras_module = get_keras_module(model)
    if any(isinstance(callback, keras_module.callbacks.BackupAndRestore) for callback in callbacks):
        return "a `BackupAndRestore` callback"
    if keras_module is keras and keras.config.max_steps_per_epoch():
        return "`keras.config.set_max_steps_per_epoch`"
    if shuffle == "batch":
        return '`shuffle="batch"`'
    for name in _BYPASSED_METHODS:
        if getattr(type(model), name) is not getattr(keras_module.Model, name):
            return f"a model that overrides `{name}`"
    return None


def _has_unbounded_epochs(
    x: Any, steps_per_epoch: int | None, validation_data: Any, validation_steps: int | None
) -> bool:
    """Returns whether a training epoch or a validation pass may never end."""
    if is_infinite(x) and steps_per_epoch in (None, -1):
        return True
    may_be_infinite = isinstance(validation_data, Iterator) or is_infinite(validation_data)
    return may_be_infinite and not validation_steps


def _limit_epochs(keras_module: ModuleType, epochs: int) -> int:
    """Applies `keras.config.max_epochs`, with the warning that Keras 3 emits."""
    if keras_module is not keras:
        return epochs
    max_epochs: int = keras.config.max_epochs() or 0
    if 0 < max_epochs < epochs:
        warnings.warn(f"Limiting epochs to {max_epochs}", stacklevel=3)
        return max_epochs
    return epochs


def _select_validation_inputs(
    keras_module: ModuleType, inputs: Batch, validation_data: Any, validation_split: float
) -> tuple[Batch, Batch | None]:
    """Returns the training inputs, and the validation inputs or None."""
    if validation_data is None:
        if validation_split:
            return split_validation_data(keras_module, inputs, validation_split)
        return inputs, None
    if is_stream(validation_data):
        return inputs, Batch(validation_data, None)
    return inputs, Batch(*keras_module.utils.unpack_x_y_sample_weight(validation_data))
