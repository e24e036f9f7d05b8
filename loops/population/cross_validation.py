"""K-fold cross-validation, with one member of a Population for each fold, and helpers that split indices."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fusetape.kernels.types import Nest
from fusetape.layers.core.inputs import map_arrays
from fusetape.loops.data import checks
from fusetape.loops.population.population import Population
from fusetape.loops.trainer.feeds import Batch
from fusetape.loops.trainer.trainer import Trainer


class CrossValidation(NamedTuple):
    """The result of `cross_validate`.

    The scores and predictions of a fold whose member failed are NaN. `population.failures` gives the cause.

    Attributes:
        scores: For each fold, the result of `Trainer.evaluate` on it.
        predictions: For each example, the output of the member that did not train on it.
        folds: For each fold, the indices of its examples.
        population: The trained members, in the order of the folds.
    """

    scores: list[dict[str, Any]]
    predictions: Nest
    folds: list[np.ndarray]
    population: Population


def cross_validate(
    make_trainer: Callable[[], Trainer],
    x: Nest,
    y: Nest,
    folds: int | Sequence[Sequence[int] | np.ndarray] = 5,
    *,
    seed: int = 0,
    sample_weight: Nest = None,
    validation_split: float = 0.0,
    **options: Any,
) -> CrossValidation:
    """Runs k-fold cross-validation: for each fold, trains a new Trainer on the other folds and evaluates it.

    The Trainers train together, as a `Population`.

    Args:
        make_trainer: Returns a Trainer with a new model and optimizer on each call.
        x: The inputs: an array, or a tuple or dict of arrays.
        y: The targets, also as arrays.
        folds: The number of random folds, which are stratified by class if `y` holds integers. Or the
            indices of each fold, which together must contain every example exactly once.
        seed: Seeds the assignment of examples to folds and to validation splits.
        sample_weight: The weight of each example, in training and evaluation.
        validation_split: The fraction of each member's training examples to hold out for validation, as
            `EarlyStopping` needs. They never include its test fold.
        **options: Further arguments of `Population.fit`, such as `epochs`.

    Returns:
        A named tuple of `scores` (the result of `Trainer.evaluate` for each fold), `predictions` (the
        out-of-fold output for each example), `folds` (the indices of each fold) and `population`. The scores
        and predictions of a fold whose member failed are NaN, and `population.failures` gives the cause.

    Raises:
        TypeError: `make_trainer` does not return a Trainer, or the data is not arrays.
        ValueError: `folds`, `validation_split` or an argument of `Population.fit` is invalid, or every member
            failed.

    Example:
        >>> import keras, numpy as np
        >>> from fusetape import layers, loops
        >>> def create_trainer():
        ...     return loops.Trainer(layers.Dense(1), "mse", keras.optimizers.SGD(0.5), seed=0)
        >>> x = np.linspace(-1, 1, 48, dtype="float32")[:, None]
        >>> result = loops.cross_validate(create_trainer, x, 3 * x, folds=3, epochs=30, verbose=0)
        >>> [score["loss"] < 0.01 for score in result.scores]
        [True, True, True]
        >>> result.predictions.shape
        (48, 1)
    """
    data = checks.to_arrays(Batch(x, y, sample_weight))
    row_count = checks.count_rows(data)
    rng = np.random.default_rng(seed)
    if isinstance(folds, Sequence | np.ndarray):
        test_indices = _validate_folds(folds, row_count)
        training_indices = [np.delete(np.arange(row_count), fold) for fold in test_indices]
    else:
        fold_count = checks.validate_integer("folds", folds, 2)
        test_indices = split_stratified_folds(data.y, fold_count, rng)
        training_indices = _sample_equal_complements(test_indices, row_count, rng)
    if validation_split:
        splits = [split_validation_indices(indices, validation_split, rng) for indices in training_indices]
        training_indices = [training for training, _ in splits]
        options["validation_rows"] = [validation for _, validation in splits]
    population = Population(make_trainer() for _ in test_indices)
    population.fit(data.x, data.y, sample_weight=data.sample_weight, rows=training_indices, **options)

    scores, fold_outputs = _evaluate_folds(population, data, test_indices)
    original_order = np.argsort(np.concatenate(test_indices))
    predictions = tf.nest.map_structure(lambda *arrays: np.concatenate(arrays)[original_order], *fold_outputs)
    return CrossValidation(scores, predictions, test_indices, population)


def split_stratified_folds(y: Nest, fold_count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns the indices of random folds, stratified if `y` holds class ids. None exceeds the first."""
    row_count = checks.count_rows(y)
    if fold_count > row_count:
        raise ValueError(
            "folds must not exceed the number of examples. "
            f"Received: folds={fold_count}, with {row_count} examples."
        )
    order = rng.permutation(row_count)
    if isinstance(y, np.ndarray) and y.size == row_count and y.dtype.kind in "biu":
        order = order[np.argsort(y.ravel()[order], kind="stable")]
    return [np.sort(order[fold_index::fold_count]) for fold_index in range(fold_count)]


def split_validation_indices(
    indices: np.ndarray, fraction: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the training and the validation indices, which are a random `fraction` of `indices`."""
    if not 0 < fraction < 1:
        raise ValueError(f"validation_split must be between 0 and 1. Received: validation_split={fraction}.")
    validation_count = max(1, round(fraction * len(indices)))
    validation, training = np.split(rng.permutation(indices), [validation_count])
    return np.sort(training), np.sort(validation)


def pad_to_full_batches(
    member_indices: Sequence[np.ndarray], batch_size: int, rng: np.random.Generator
) -> tuple[list[np.ndarray], int]:
    """Avoids a partial last batch, which would double the compile time.

    Args:
        member_indices: The training indices of each member, all of the same length.
        batch_size: The maximum batch size.
        rng: Chooses the examples to repeat.

    Returns:
        Each member's indices, shuffled and with a few repeated to fill the last batch, and the smallest batch
        size that keeps the number of batches.
    """
    row_count = len(member_indices[0])
    batch_count = math.ceil(row_count / batch_size)
    balanced_batch_size = math.ceil(row_count / batch_count)
    order = rng.permutation(row_count)
    padded_indices = [
        np.resize(indices[order], batch_count * balanced_batch_size) for indices in member_indices
    ]
    return padded_indices, balanced_batch_size


def _validate_folds(
    folds: Sequence[Sequence[int] | np.ndarray] | np.ndarray, row_count: int
) -> list[np.ndarray]:
    """Returns the indices of each fold as an array, and raises unless they partition the examples."""
    fold_indices = [
        checks.validate_row_indices(f"folds[{index}]", fold, row_count) for index, fold in enumerate(folds)
    ]
    if not np.array_equal(np.sort(np.concatenate(fold_indices)), np.arange(row_count)):
        raise ValueError(f"folds must contain each index from 0 to {row_count - 1} exactly once.")
    return fold_indices


def _sample_equal_complements(
    folds: list[np.ndarray], row_count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Returns the indices outside each fold, truncated at random to one size so that members share a step."""
    training_count = row_count - len(folds[0])
    complements = []
    for fold in folds:
        shuffled = rng.permutation(np.delete(np.arange(row_count), fold))
        complements.append(np.sort(shuffled[:training_count]))
    return complements


def _evaluate_folds(
    population: Population, data: Batch, folds: list[np.ndarray]
) -> tuple[list[dict[str, Any]], list[Nest]]:
    """Returns each member's scores and outputs on its fold, which are NaN if the member failed."""
    trainers = population.trainers
    scores = {}
    outputs = {}
    for index, trainer in enumerate(trainers):
        if index not in population.failures:
            fold = map_arrays(operator.itemgetter(folds[index]), data)
            scores[index] = trainer.evaluate(fold.x, fold.y, sample_weight=fold.sample_weight)
            outputs[index] = trainer.predict(fold.x)
    reference_index = min(scores)  # `fit` has raised if every member failed
    for index in population.failures:
        scores[index] = _create_nan_scores(
            scores[reference_index], trainers[reference_index], trainers[index]
        )
        outputs[index] = _create_nan_outputs(outputs[reference_index], len(folds[index]))
    indices = range(len(folds))
    return [scores[index] for index in indices], [outputs[index] for index in indices]


def _create_nan_scores(scores: dict[str, Any], reference: Trainer, failed: Trainer) -> dict[str, Any]:
    """Returns NaN for each of the reference's scores, under the failed Trainer's names for its metrics."""
    names = dict(zip(reference.metric_collection.metrics, failed.metric_collection.metrics, strict=True))
    return {names.get(name, name): value * np.nan for name, value in scores.items()}


def _create_nan_outputs(outputs: Nest, row_count: int) -> Nest:
    """Returns `row_count` rows of NaN in the structure of `outputs`. Integers become floats."""

    def create_array(output: np.ndarray) -> np.ndarray:
        dtype = np.float64 if output.dtype.kind in "biu" else output.dtype
        return np.full((row_count, *output.shape[1:]), np.nan, dtype)

    return tf.nest.map_structure(create_array, outputs)
