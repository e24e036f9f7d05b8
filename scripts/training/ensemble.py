"""Trains several models of one architecture together, each on its own split of the data."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from absl.flags import FlagValues

from fusetape import layers, loops
from fusetape.loops.callbacks import Callback
from fusetape.loops.population.cross_validation import pad_to_full_batches
from fusetape.scripts.preprocessing.array_features import ArrayFeatures
from fusetape.scripts.preprocessing.pipeline import PreparedData
from fusetape.scripts.preprocessing.targets import ClassificationTarget
from fusetape.scripts.training import encoding, network
from fusetape.scripts.training.hyperparameters import Hyperparameters
from fusetape.scripts.training.job import enter_strategy_scope

# These determine the defaults of --epochs, --members and --monitor for a table.
_TARGET_STEP_COUNT = 1500
_MIN_EPOCHS = 20
_MIN_EPOCHS_FOR_LARGE_DATA = 4
_MAX_EPOCHS = 50
_EXAMPLE_BUDGET = 4_000_000  # summed over all members and epochs
_MAX_MEMBERS = 6
_MAX_MAJORITY_FRACTION = 0.8  # above it, accuracy is uninformative


class Member(NamedTuple):
    """One model of an ensemble or of a search. Members with the same `seed_index` have the same seed."""

    hyperparameters: Hyperparameters
    seed_index: int
    training_indices: np.ndarray
    validation_indices: np.ndarray


def create_members(flags: FlagValues, data: PreparedData, hyperparameters: Hyperparameters) -> list[Member]:
    """Returns the ensemble's members. Their validation splits rotate, so every non-test row is trained on."""
    validation_size = len(data.validation_indices)
    members = []
    for index in range(_choose_member_count(flags, data, hyperparameters)):
        rotated_indices = np.roll(data.non_test_indices, -index * validation_size)
        validation_indices = np.sort(rotated_indices[:validation_size])
        training_indices = np.sort(rotated_indices[validation_size:])
        members.append(Member(hyperparameters, index, training_indices, validation_indices))
    return members


def choose_monitored_metric(flags: FlagValues, data: PreparedData) -> str:
    """Returns the metric that selects the best epoch and the best trial: "loss" or "accuracy"."""
    target = data.preprocessor.target
    if not isinstance(target, ClassificationTarget):
        if flags.monitor == "accuracy":
            raise ValueError(
                f"--monitor=accuracy requires classification, but the target {target.name!r} is numeric. "
                "Use --monitor=loss."
            )
        return "loss"
    if flags.monitor:
        return str(flags.monitor)
    class_counts = np.bincount(data.targets[data.training_indices].astype(int))
    majority_fraction = class_counts.max() / len(data.training_indices)
    if data.has_raw_inputs and majority_fraction <= _MAX_MAJORITY_FRACTION:
        return "accuracy"
    return "loss"


class EnsembleTrainer:
    """Builds and trains a model for each of `members`, which must have the same `population_key`.

    Attributes:
        trainers: The `Trainer` of each member.
    """

    def __init__(
        self,
        flags: FlagValues,
        data: PreparedData,
        members: Sequence[Member],
        strategy: tf.distribute.Strategy | None = None,
    ) -> None:
        self._flags = flags
        self._data = data
        self._monitored_metric = choose_monitored_metric(flags, data)
        self._training_indices = [member.training_indices for member in members]
        self._validation_indices = [member.validation_indices for member in members]
        self._has_validation = self._validation_indices[0].size > 0

        hyperparameters = members[0].hyperparameters
        self._batch_size = _choose_batch_size(data, hyperparameters)
        self._epochs = _choose_epoch_count(flags, data, self._batch_size)
        if data.has_raw_inputs and hyperparameters.batch_size is None:
            self._training_indices, self._batch_size = pad_to_full_batches(
                self._training_indices, self._batch_size, np.random.default_rng(flags.seed)
            )
        total_steps = self._epochs * math.ceil(len(self._training_indices[0]) / self._batch_size)

        self._encoder = _build_encoder(flags, data, hyperparameters)
        if flags.model is None:
            network.check_weight_count(data, hyperparameters, self._encoder, len(members))
        seeds = [flags.seed, *np.random.default_rng(flags.seed).integers(2**31, size=len(members)).tolist()]
        with enter_strategy_scope(strategy):
            self.trainers = [
                network.create_trainer(
                    flags, data, member.hyperparameters, self._encoder, total_steps, seeds[member.seed_index]
                )
                for member in members
            ]

    def train_model(self, checkpoint_dir: Path, tensorboard_dir: Path | None) -> layers.Layer:
        """Trains the members, and returns a model that averages their outputs."""
        if len(self.trainers) == 1:
            self._fit_single_member(checkpoint_dir, tensorboard_dir)
            return self.trainers[0].model
        population = loops.Population(self.trainers)
        self.fit_population(population, checkpoint_dir, tensorboard_dir)
        # The shared encoder runs once, in front of the ensemble.
        heads = [layers.Sequential(model.layers[1:]) for model in population.mean().members]
        input_shape = self._data.inputs.shape[1:]
        return layers.Sequential([self._encoder, layers.Ensemble(heads)], input_shape=input_shape)

    def fit_population(
        self, population: loops.Population, checkpoint_dir: Path, tensorboard_dir: Path | None = None
    ) -> None:
        """Fits `population`, which consists of `trainers`. Only the first member logs to TensorBoard."""

        def create_member_callbacks(member_index: int) -> list[Callback]:
            if member_index == 0:
                return self._create_callbacks(tensorboard_dir)
            return self._create_callbacks(None)

        validation_rows = self._validation_indices if self._has_validation else None
        population.fit(
            self._data.inputs,
            self._encode_targets(),
            self._epochs,
            self._batch_size,
            callbacks=create_member_callbacks,
            checkpoint_dir=checkpoint_dir,
            allow_changes=self._flags.allow_changes,
            rows=self._training_indices,
            validation_rows=validation_rows,
        )

    def _fit_single_member(self, checkpoint_dir: Path, tensorboard_dir: Path | None) -> None:
        """Fits the only member with its `Trainer`, which unlike a `Population` supports a strategy."""
        inputs = self._data.inputs
        targets = self._encode_targets()
        validation_data = None
        if self._has_validation:
            validation_indices = self._validation_indices[0]
            validation_data = (inputs[validation_indices], targets[validation_indices])
        training_indices = self._training_indices[0]
        self.trainers[0].fit(
            inputs[training_indices],
            targets[training_indices],
            self._epochs,
            self._batch_size,
            validation_data=validation_data,
            callbacks=self._create_callbacks(tensorboard_dir),
            checkpoint_dir=checkpoint_dir,
            allow_changes=self._flags.allow_changes,
        )

    def _encode_targets(self) -> np.ndarray:
        """Returns the targets as the loss expects them. Missing ones become 0, but are in no split."""
        return self._data.preprocessor.target.encode_values(np.nan_to_num(self._data.targets))

    def _create_callbacks(self, tensorboard_dir: Path | None) -> list[Callback]:
        callbacks: list[Callback] = []
        if tensorboard_dir is not None:
            callbacks.append(loops.TensorBoard(tensorboard_dir))
        if self._flags.early_stopping and self._has_validation:
            monitor = f"val_{self._monitored_metric}"
            tie_break = None if monitor == "val_loss" else "val_loss"
            callbacks.append(loops.EarlyStopping(monitor, self._flags.patience, tie_break=tie_break))
        return callbacks


def _choose_member_count(flags: FlagValues, data: PreparedData, hyperparameters: Hyperparameters) -> int:
    """Returns --members, or by default as many as fit in `_EXAMPLE_BUDGET`."""
    if flags.members is not None:
        return int(flags.members)
    if not data.has_raw_inputs or flags.distribute != "none" or flags.model is not None:
        return 1
    epochs = _choose_epoch_count(flags, data, _choose_batch_size(data, hyperparameters))
    examples_per_member = len(data.training_indices) * epochs
    return int(np.clip(_EXAMPLE_BUDGET // examples_per_member, 1, _MAX_MEMBERS))


def _build_encoder(flags: FlagValues, data: PreparedData, hyperparameters: Hyperparameters) -> layers.Layer:
    if flags.model is not None and isinstance(data.preprocessor.features, ArrayFeatures):
        return layers.Activation(None)  # a user's model receives arrays in their own shape
    return encoding.build_encoder(data, _choose_bin_count(flags, data, hyperparameters))


def _choose_bin_count(flags: FlagValues, data: PreparedData, hyperparameters: Hyperparameters) -> int:
    """Returns --bins or its default, which is 0 without hidden layers so that the model is linear."""
    if flags.bins is not None:
        return int(flags.bins)
    if flags.model is None and not hyperparameters.hidden:
        return 0
    return encoding.choose_bin_count(data)


def _choose_batch_size(data: PreparedData, hyperparameters: Hyperparameters) -> int:
    """Returns --batch_size, or by default a power of two that gives an epoch enough steps."""
    if hyperparameters.batch_size is not None:
        return hyperparameters.batch_size
    example_count = len(data.training_indices)
    if not data.has_raw_inputs:
        return min(256, max(16, 1 << (example_count // 400).bit_length()))
    max_batch_size = 512 if example_count > 100_000 else 256
    return int(np.clip(2 ** round(np.log2(example_count / 20)), 16, max_batch_size))


def _choose_epoch_count(flags: FlagValues, data: PreparedData, batch_size: int) -> int:
    """Returns --epochs, which is always set for arrays, or by default about `_TARGET_STEP_COUNT` steps."""
    if flags.epochs is not None:
        return int(flags.epochs)
    example_count = len(data.training_indices)
    min_epochs = np.clip(_EXAMPLE_BUDGET // example_count, _MIN_EPOCHS_FOR_LARGE_DATA, _MIN_EPOCHS)
    return int(np.clip(_TARGET_STEP_COUNT * batch_size // example_count, min_epochs, _MAX_EPOCHS))
