"""Builds, applies and pickles a Keras 3 or tf-keras optimizer, and checks that every weight is trained."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import tensorflow as tf

from fusetape.kernels.xla.private import use_primary_copies
from fusetape.layers.core import keras_state
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.fingerprints import compute_checksum
from fusetape.layers.introspection.keras_versions import (
    Optimizer,
    get_keras_module,
    get_variables,
    is_optimizer_v2,
)
from fusetape.layers.introspection.tracking import Module
from fusetape.loops.callbacks import Report
from fusetape.loops.engine.distribution import update_distributed_copies
from fusetape.loops.engine.variables import get_local_variables

# The attributes in which `exclude_from_weight_decay` stores its arguments.
_NAME_EXCLUSION_ATTRIBUTES = ("_exclude_from_weight_decay_names", "_exclude_from_weight_decay_pattern")
_EXCLUSION_ATTRIBUTES = ("_exclude_from_weight_decay", *_NAME_EXCLUSION_ATTRIBUTES)


# Pickles store this class's module and name, and the keys of `__getstate__`.
class Updater:
    """Scales the loss, computes the gradients and applies them, for one model and its optimizer.

    Attributes:
        model: The model.
        optimizer: The optimizer, wrapped in a LossScaleOptimizer if the model computes in float16.
        built_weights: The weights for which `build` created slot variables. Empty if the user built them.
    """

    def __init__(self, model: Module, optimizer: Optimizer) -> None:
        if not hasattr(optimizer, "apply_gradients"):
            raise TypeError(
                f"`optimizer` must be a Keras optimizer or its name. Received: optimizer={optimizer!r}."
            )
        keras_module = get_keras_module(optimizer)
        compute_dtypes = (getattr(module, "compute_dtype", None) for module in tracking.iter_modules(model))
        if "float16" in compute_dtypes and not hasattr(optimizer, "inner_optimizer"):
            optimizer = keras_module.mixed_precision.LossScaleOptimizer(optimizer)
        self.model = model
        self.optimizer = optimizer
        self.built_weights: list[Any] = []
        self._inner_optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        self._is_tf_keras = keras_module.__name__ == "tf_keras"

    def __getstate__(self) -> dict[str, Any]:
        """Avoids Keras's pickling, which drops the slot variables and requires a registered schedule."""
        slot_weight_indices = self._get_slot_weight_indices()
        values = []
        if slot_weight_indices:
            values = [variable.numpy() for variable in get_variables(self.optimizer)]
        return {
            "model": self.model,
            "optimizer": (type(self._inner_optimizer), _get_constructor_arguments(self._inner_optimizer)),
            "keras_state": keras_state.get_layer_states(self.model),
            "scaling": _get_loss_scale_config(self.optimizer),
            "undecayed": self.get_decay_exclusions(),
            "undecayed_names": _select_attributes(self._inner_optimizer, _NAME_EXCLUSION_ATTRIBUTES),
            "built_for": slot_weight_indices,
            "values": values,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        optimizer_class, arguments = state["optimizer"]
        optimizer = optimizer_class(**arguments)
        if state["scaling"]:
            wrapper_class, wrapper_arguments = state["scaling"]
            optimizer = wrapper_class(optimizer, **wrapper_arguments)
        keras_state.set_layer_states(state["model"], state["keras_state"])
        Updater.__init__(self, state["model"], optimizer)
        weights = self._get_weights()
        if state["undecayed"]:
            self._inner_optimizer.exclude_from_weight_decay([weights[index] for index in state["undecayed"]])
        vars(self._inner_optimizer).update(state["undecayed_names"])
        if state["built_for"]:
            self._create_slots([weights[index] for index in state["built_for"]])
            for variable, value in zip(get_variables(self.optimizer), state["values"], strict=True):
                variable.assign(value)

    def build(self) -> None:
        """Creates the slot variables, also for frozen fusetape layers, so that they can be unfrozen later.

        Keras cannot add slot variables to a built optimizer, so a new weight resets the optimizer's state.
        """
        trainable_weights = self._get_trainable_weights()
        if not trainable_weights:
            raise ValueError("The model has no trainable weights.")
        built_ids = set(map(id, self.built_weights))
        has_new_weight = bool(built_ids) and not built_ids.issuperset(map(id, trainable_weights))
        if has_new_weight:
            self._reset_optimizer()
        elif built_ids or getattr(self.optimizer, "built", False):
            return
        if hasattr(self._inner_optimizer, "build") or is_optimizer_v2(self._inner_optimizer):
            # The weights of a frozen fusetape layer keep `trainable=True`.
            weights = [weight for weight in tracking.get_weights(self.model) if weight.trainable]
            weights = self._convert_weights(weights) + trainable_weights
            self._create_slots(tracking.deduplicate_variables(weights))

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """Returns the loss to differentiate, which is scaled up if float16 gradients would underflow."""
        if not self._is_tf_keras:
            return self.optimizer.scale_loss(loss)
        if self.optimizer is self._inner_optimizer:
            return loss
        return self.optimizer.get_scaled_loss(loss)

    def compute_gradients(self, tape: tf.GradientTape, loss: tf.Tensor) -> list[tf.Tensor]:
        """Returns the gradient of each trainable weight.

        Raises:
            ValueError: The tape watched a variable outside the model, or a weight has no gradient.
        """
        tracked_ids = set(map(id, get_local_variables(tracking.get_weights(self.model))))
        for variable in get_local_variables(tape.watched_variables()):
            if id(variable) not in tracked_ids:
                raise ValueError(
                    f"The variable {tracking.get_variable_name(variable)} is used, but is not tracked by the "
                    "model, so it would not be trained. Make it an attribute of the model, or create it "
                    "with trainable=False."
                )
        weights = self._get_trainable_weights()
        variables = [tracking.get_tf_variable(weight) for weight in weights]
        gradients: list[tf.Tensor] = tape.gradient(loss, variables)
        unconnected_names = [
            tracking.get_variable_name(weight)
            for weight, gradient in zip(weights, gradients, strict=True)
            if gradient is None
        ]
        if unconnected_names:
            raise ValueError(
                f"No gradient reaches {', '.join(unconnected_names)}, which would not be trained. "
                "Use it in the model's output, or freeze it with trainable=False."
            )
        return gradients

    def apply_gradients(self, gradients: list[tf.Tensor]) -> None:
        """Runs one step of the optimizer, which also applies the weights' constraints."""
        if self._is_tf_keras and self.optimizer is not self._inner_optimizer:
            gradients = self.optimizer.get_unscaled_gradients(gradients)
        self.optimizer.apply_gradients(list(zip(gradients, self._get_trainable_weights(), strict=True)))

    @property
    def uses_moving_averages(self) -> bool:
        """Whether the optimizer, or one that it delegates to, has `use_ema`."""
        return any(getattr(optimizer, "use_ema", False) for optimizer in self.get_optimizers())

    def get_callbacks(self) -> list[Any]:
        """Returns the callbacks that the optimizer needs: a `MovingAverageCallback` for `use_ema`."""
        if self.uses_moving_averages:
            return [MovingAverageCallback(self)]
        return []

    def get_optimizers(self) -> list[Optimizer]:
        """Returns the optimizer without loss scaling, followed by those that it delegates to."""
        return [self._inner_optimizer, *getattr(self._inner_optimizer, "optimizers", ())]

    def assign_moving_averages(self) -> None:
        """Overwrites the weights with their moving averages."""
        weights = self.built_weights or self._get_trainable_weights()
        with use_primary_copies():
            self._inner_optimizer.finalize_variable_values(weights)
        update_distributed_copies(get_local_variables(weights))

    @contextlib.contextmanager
    def swap_in_moving_averages(self) -> Iterator[None]:
        """Assigns the moving averages, and on exit restores each weight that the block has not modified."""
        variables = get_local_variables(self.built_weights or self._get_trainable_weights())
        trained_values = [variable.read_value() for variable in variables]
        self.assign_moving_averages()
        checksums = [compute_checksum(variable.numpy()) for variable in variables]
        try:
            yield
        finally:
            for variable, value, checksum in zip(variables, trained_values, checksums, strict=True):
                if compute_checksum(variable.numpy()) == checksum:
                    variable.assign(value)
            update_distributed_copies(variables)

    def get_decay_exclusions(self) -> list[int]:
        """Returns the indices of the model's weights that `exclude_from_weight_decay` has excluded."""
        weights = self._get_weights()
        is_excluded = getattr(self._inner_optimizer, "_is_excluded_from_weight_decay", None)  # Keras 3.16
        if is_excluded is not None:
            return [index for index, weight in enumerate(weights) if is_excluded(weight)]
        is_decayed = getattr(self._inner_optimizer, "_use_weight_decay", lambda _: True)
        return [index for index, weight in enumerate(weights) if not is_decayed(weight)]

    def _reset_optimizer(self) -> None:
        """Returns the optimizer to its unbuilt state in place, since the user may hold a reference to it."""
        optimizer = self._inner_optimizer
        new_optimizer = type(optimizer)(**_get_constructor_arguments(optimizer))
        optimizer.__dict__ = vars(new_optimizer) | _select_attributes(optimizer, _EXCLUSION_ATTRIBUTES)

    def _create_slots(self, weights: list[Any]) -> None:
        self.built_weights = weights
        for weight in weights:
            if not hasattr(weight, "path"):  # Muon reads it, and a plain tf.Variable has none
                weight.path = tracking.get_variable_name(weight)
        if is_optimizer_v2(self._inner_optimizer):
            self._inner_optimizer._create_all_weights(weights)
        elif self._is_tf_keras or self.optimizer.built:
            self._inner_optimizer.build(weights)
        else:
            self.optimizer.build(weights)

    def _get_slot_weights(self) -> list[Any]:
        """Returns the weights that the optimizer has slot variables for, even if the user built it."""
        if self.built_weights:
            return self.built_weights
        if not self._is_tf_keras:
            return list(getattr(self._inner_optimizer, "_trainable_variables", ()))
        slot_keys = getattr(self._inner_optimizer, "_index_dict", None)
        if not slot_keys:
            return []
        weights_by_key = {self._inner_optimizer._var_key(weight): weight for weight in self._get_weights()}
        if not weights_by_key.keys() >= slot_keys.keys():
            return []
        return [weights_by_key[key] for key in slot_keys]

    def _get_slot_weight_indices(self) -> list[int]:
        """Returns the indices of `_get_slot_weights` in the model, or none if one has left the model."""
        model_variables = map(tracking.get_tf_variable, tracking.get_weights(self.model))
        indices_by_id = {id(variable): index for index, variable in enumerate(model_variables)}
        slot_ids = [id(tracking.get_tf_variable(weight)) for weight in self._get_slot_weights()]
        if not indices_by_id.keys() >= set(slot_ids):
            return []
        return [indices_by_id[slot_id] for slot_id in slot_ids]

    def _get_weights(self) -> list[Any]:
        return self._convert_weights(tracking.get_weights(self.model))

    def _get_trainable_weights(self) -> list[Any]:
        return self._convert_weights(tracking.get_trainable_weights(self.model))

    def _convert_weights(self, weights: list[Any]) -> list[Any]:
        """Returns the weights in the form that the optimizer accepts: tf-keras needs tf.Variables."""
        if self._is_tf_keras:
            return [tracking.get_tf_variable(weight) for weight in weights]
        return weights


def _select_attributes(optimizer: Optimizer, names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in vars(optimizer).items() if name in names}


def _get_constructor_arguments(optimizer: Optimizer) -> dict[str, Any]:
    """Returns the optimizer's config, with a schedule as the object itself, since it may have no config."""
    if is_optimizer_v2(optimizer) and callable(optimizer._hyper.get("learning_rate")):
        schedule = optimizer._hyper["learning_rate"]
        with tracking.patch_attributes(optimizer, _hyper={**optimizer._hyper, "learning_rate": 0.0}):
            return {**optimizer.get_config(), "learning_rate": schedule}
    learning_rate = getattr(optimizer, "_learning_rate", None)
    if learning_rate is None or tracking.is_variable(learning_rate):
        return dict(optimizer.get_config())
    with tracking.patch_attributes(optimizer, _learning_rate=None):
        return {**optimizer.get_config(), "learning_rate": learning_rate}


def _get_loss_scale_config(optimizer: Optimizer) -> tuple[type, dict[str, Any]] | None:
    """Returns the class and the arguments of a LossScaleOptimizer, and None for another optimizer."""
    if not hasattr(optimizer, "inner_optimizer"):
        return None
    names = ("dynamic", "initial_scale", "dynamic_growth_steps")
    arguments = {name: getattr(optimizer, name) for name in names if hasattr(optimizer, name)}
    return type(optimizer), arguments


class MovingAverageCallback:
    """Overwrites the weights with the optimizer's moving averages at the end of a run, as Keras does."""

    def __init__(self, updater: Updater) -> None:
        self._updater = updater

    def __call__(self, report: Report) -> None:
        """Does nothing after an epoch."""

    def finish(self, report: Report) -> None:
        if report.epoch:
            self._updater.assign_moving_averages()
