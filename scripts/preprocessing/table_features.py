"""Converts a table's columns to the model's inputs, with statistics from the training rows only."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from absl.flags import FlagValues

from fusetape.scripts.preprocessing.category_cells import (
    CategoricalColumn,
    describe_merged_case_variants,
    find_codes,
)
from fusetape.scripts.preprocessing.column_kinds import CellReaders, DropReason, classify_column
from fusetape.scripts.preprocessing.date_cells import DateFormat, DatetimeColumn, format_date
from fusetape.scripts.preprocessing.date_parsing import TIME_ONLY
from fusetape.scripts.preprocessing.scaling import fits_float32, standardize_values
from fusetape.scripts.preprocessing.versions import normalize_for_version
from fusetape.scripts.readers.source import DataSource
from fusetape.scripts.readers.table import Column, normalize_casefold

MAX_TOTAL_CATEGORIES = 1_000_000

_MAX_INPUT_MAGNITUDE = 1e20
_ROWS_PER_BLOCK = 4000  # not a power of two, which would map every column to the same cache set
_CONSTANT_DESCRIPTION = "left out, as it has only one value"


class _FittedColumn(NamedTuple):
    """The result for one training column. One that is kept has `inputs`, and one of the fields after it."""

    description: str  # for the report
    is_id: bool = False
    inputs: tuple[np.ndarray, ...] = ()
    scaling: tuple[float, float] | None = None
    vocabulary: list[str] | None = None
    date_format: DateFormat | None = None


@dataclasses.dataclass
class TableFeatures:
    """The inputs are the numbers, then each category's code, then each date's days and seconds.

    Attributes:
        numbers: The (mean, scale) of each numeric column. It is (0, 1) if the model standardizes the column.
        categories: The vocabulary of each categorical column. A code is an index into it, or -1.
        ids: The dropped columns that `predict` copies to its output.
        dates: The format that each date column had in training.
        imputes_missing: Whether every number is standardized and a missing one imputed before the model.
    """

    numbers: dict[str, tuple[float, float]]
    categories: dict[str, list[str]]
    ids: list[str] = dataclasses.field(default_factory=list)
    dates: dict[str, DateFormat] = dataclasses.field(default_factory=dict)
    imputes_missing: bool = True

    @classmethod
    def fit(
        cls,
        source: DataSource,
        target_column: Column,
        training_indices: np.ndarray,
        flags: FlagValues,
        readers: CellReaders,
        report: list[str],
    ) -> tuple[Self, np.ndarray]:
        """Returns the features and the inputs of all rows, and appends a line for each column to `report`."""
        table = source.table
        imputes_missing = not readers.run_features.encodes_in_model
        overrides = {table[name].name: "numeric" for name in flags.numeric}
        overrides |= {table[name].name: "categorical" for name in flags.categorical}
        overrides |= {table[name].name: "ignore" for name in flags.ignore}

        def fit_column(column: Column) -> _FittedColumn:
            content = classify_column(column, overrides.get(column.name), readers, len(table.columns))
            if isinstance(content, DropReason):
                return _FittedColumn(content.value, is_id=content.is_id)
            if isinstance(content, DatetimeColumn):
                return _fit_dates(content, training_indices)
            if isinstance(content, CategoricalColumn):
                return _fit_categories(content, training_indices)
            unit = readers.numbers.get_detected_unit(column.name)
            return _fit_numbers(content, training_indices, unit, imputes_missing)

        def get_sort_key(name: str) -> str:
            return normalize_casefold(normalize_for_version(name, readers.version))

        columns = [column for column in table.columns if column is not target_column]
        fitted_columns = {}
        with ThreadPoolExecutor(pa.cpu_count()) as executor:
            for column, fitted in zip(columns, executor.map(fit_column, columns), strict=True):
                report.append(f"  {column.name}: {fitted.description}")
                fitted_columns[column.name] = fitted

        features = cls({}, {}, [], {}, imputes_missing)
        # Sorted by name, so that the order of the file's columns does not change the model.
        for name in sorted(fitted_columns, key=get_sort_key):
            features._add_column(name, fitted_columns[name])
        if not features.names:
            raise ValueError("No column is left to learn from. " + ";".join(report[1:11]))
        category_count = sum(map(len, features.categories.values()))
        if category_count > MAX_TOTAL_CATEGORIES:
            raise ValueError(
                f"The table has {category_count:,} categories, and the limit is {MAX_TOTAL_CATEGORIES:,}. "
                "Give --ignore for some columns."
            )
        inputs = [values for name in features.names for values in fitted_columns[name].inputs]
        return features, _stack_columns(inputs)

    @property
    def names(self) -> list[str]:
        """The column names, in the order of the model's inputs."""
        return [*self.numbers, *self.categories, *self.dates]

    @property
    def input_slices(self) -> dict[str, slice]:
        """The slice of the model's inputs that each column fills."""
        slices = {}
        start = 0
        for name in self.names:
            width = 2 if name in self.dates else 1
            slices[name] = slice(start, start + width)
            start += width
        return slices

    def transform(self, source: DataSource, readers: CellReaders, report: list[str]) -> np.ndarray:
        """Returns the inputs for new rows, and appends the counts of unseen categories to `report`."""
        if source.array is not None:
            raise ValueError("This run was trained on a table, so --data must be a table too.")
        table = source.table
        inputs = []
        for name, (mean, scale) in self.numbers.items():
            values = standardize_values(
                readers.numbers.read_column(table[name]), mean, scale, self.imputes_missing
            )
            is_too_large = np.abs(values) > _MAX_INPUT_MAGNITUDE
            if is_too_large.any():
                row = int(is_too_large.argmax())
                raise table[name].create_cell_error(row, "is far larger than any that training saw.")
            inputs.append(values)
        for name, vocabulary in self.categories.items():
            codes, _ = readers.categories.encode_column(table[name], vocabulary)
            unseen_count = np.count_nonzero(codes < 0)
            if unseen_count:
                report.append(
                    f"  {name}: {unseen_count:,} of the rows have a category that training did not see"
                )
            inputs.append(codes)
        for name, date_format in self.dates.items():
            inputs.extend(readers.dates.read_column(table[name], date_format).T)
        return _stack_columns(inputs)

    def _add_column(self, name: str, fitted: _FittedColumn) -> None:
        if fitted.is_id:
            self.ids.append(name)
        elif fitted.scaling is not None:
            self.numbers[name] = fitted.scaling
        elif fitted.vocabulary is not None:
            self.categories[name] = fitted.vocabulary
        elif fitted.date_format is not None:
            self.dates[name] = fitted.date_format


def _fit_numbers(
    values: np.ndarray, training_indices: np.ndarray, unit: str | None, imputes_missing: bool
) -> _FittedColumn:
    is_missing = np.isnan(values)
    training_values = values.take(training_indices)
    if is_missing.any():
        training_values = training_values[~is_missing[training_indices]]
    if not training_values.size:
        return _FittedColumn("left out, as it is empty")
    is_constant = training_values.min() == training_values.max()
    # Missingness itself can be the signal, as in a checkbox that is 1 or empty.
    has_informative_missingness = len(training_values) < len(training_indices) and not imputes_missing
    if is_constant and not has_informative_missingness:
        return _FittedColumn(_CONSTANT_DESCRIPTION)

    mean = float(training_values.mean())
    scale = 1.0 if is_constant else float(training_values.std())
    description = "number"
    if unit:
        description += f" in {unit}"
    description += _describe_missing(is_missing)
    if not imputes_missing and fits_float32(mean, scale):
        return _FittedColumn(description, inputs=(values.astype(np.float32),), scaling=(0.0, 1.0))
    standardized = standardize_values(values, mean, scale, imputes_missing)
    return _FittedColumn(description, inputs=(standardized,), scaling=(mean, scale))


def _fit_dates(dates: DatetimeColumn, training_indices: np.ndarray) -> _FittedColumn:
    training_values = dates.values[training_indices]
    training_values = training_values[~np.isnan(training_values[:, 0])]
    if (training_values == training_values[:1]).all():
        return _FittedColumn(_CONSTANT_DESCRIPTION)
    if dates.format.order == TIME_ONLY:
        description = "time of day"
    else:
        days = training_values[:, 0]
        description = f"date, {format_date(days.min())} to {format_date(days.max())}"
    description += _describe_missing(np.isnan(dates.values[:, 0]))
    return _FittedColumn(description, inputs=tuple(dates.values.T), date_format=dates.format)


def _fit_categories(categories: CategoricalColumn, training_indices: np.ndarray) -> _FittedColumn:
    training_codes = np.flatnonzero(np.bincount(categories.codes[training_indices]))
    vocabulary = [categories.keys[code] for code in training_codes]
    merge_description = describe_merged_case_variants(categories)
    if len(vocabulary) == 1:
        return _FittedColumn(_CONSTANT_DESCRIPTION + merge_description)
    codes = find_codes(vocabulary, categories.keys)[categories.codes]
    description = f"category, {len(vocabulary):,} values{merge_description}"
    return _FittedColumn(description, inputs=(codes,), vocabulary=vocabulary)


def _describe_missing(is_missing: np.ndarray) -> str:
    if not is_missing.any():
        return ""
    return f", {is_missing.sum():,} missing"


def _stack_columns(columns: list[np.ndarray]) -> np.ndarray:
    """Returns `columns` as a row-major float32 matrix, filled in blocks of rows that fit in cache."""
    matrix = np.empty((len(columns[0]), len(columns)), np.float32)

    def fill_block(start: int) -> None:
        rows = slice(start, start + _ROWS_PER_BLOCK)
        matrix[rows] = np.array([column[rows] for column in columns], np.float32).T

    with ThreadPoolExecutor(pa.cpu_count()) as executor:
        list(executor.map(fill_block, range(0, len(matrix), _ROWS_PER_BLOCK)))
    return matrix
