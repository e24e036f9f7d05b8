"""Splits the labelled rows into training, validation and test rows."""

from typing import NamedTuple

import numpy as np
from absl.flags import FlagValues


class Split(NamedTuple):
    """Row indices. The first three are sorted."""

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    non_test: np.ndarray  # the validation and then the training rows, in shuffled order


def split_rows(targets: np.ndarray, stratify: bool, test_row_count: int, flags: FlagValues) -> Split:
    """Splits the rows whose target is not NaN, by --test_split, --validation_split and --seed.

    Args:
        targets: The target value of each row.
        stratify: Whether any contiguous part of the shuffled rows keeps the proportions of the classes.
        test_row_count: If not 0, this many trailing rows are the test split, and --test_split is ignored.
        flags: The parsed flags.
    """
    labelled_rows = np.flatnonzero(~np.isnan(targets))
    is_given_test_row = labelled_rows >= len(targets) - test_row_count
    rng = np.random.default_rng(flags.seed)
    rows = rng.permutation(labelled_rows[~is_given_test_row])
    if stratify:
        rows = _interleave_classes(rows, targets, rng)

    if test_row_count:
        test_size = 0
        test = labelled_rows[is_given_test_row]
    else:
        test_size = _compute_split_size(flags.test_split, len(rows))
        test = np.sort(rows[:test_size])
    validation_size = _compute_split_size(flags.validation_split, len(rows))
    if len(rows) - test_size - validation_size < 2:
        raise ValueError(
            f"Only {len(rows)} rows have a target, which leaves too few to train on after the splits."
        )
    non_test = rows[test_size:]
    return Split(np.sort(non_test[validation_size:]), np.sort(non_test[:validation_size]), test, non_test)


def _interleave_classes(rows: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns `rows` sorted by each row's relative position within its class, with ties broken at random."""
    rows = rows[np.argsort(targets[rows], kind="stable")]
    _, starts, counts = np.unique(targets[rows], return_index=True, return_counts=True)
    index_in_class = np.arange(len(rows)) - np.repeat(starts, counts)
    relative_position = (index_in_class + 0.5) / np.repeat(counts, counts)
    return rows[np.argsort(relative_position + rng.uniform(0, 1e-9, len(rows)))]


def _compute_split_size(fraction: float, row_count: int) -> int:
    if fraction <= 0:
        return 0
    return max(1, round(fraction * row_count))
