"""Reads numeric columns: infers the decimal mark and unit, and keeps new data consistent with training."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusetape.scripts.preprocessing import booleans, codes, missing, units
from fusetape.scripts.preprocessing.number_parsing import ParsedNumbers, convert_numbers, parse_numbers
from fusetape.scripts.readers.table import Column, Table, normalize_name

_SAMPLE_SIZE = 256
_MAX_MAGNITUDE = 1e150
_MARKS_BY_FLAG = {"point": ["."], "comma": [","], None: [".", ","]}

# A column's parse under each decimal mark that is valid for all its cells. A typed column has the key None.
_ParsesByMark = dict[str | None, ParsedNumbers]


@dataclasses.dataclass
class NumberFormat:
    """How a column was written in training. None means unknown.

    Attributes:
        decimal_mark: "." or ",".
        has_percent: Whether it had percent signs. If so, 50% is read as 50.
        is_typed: Whether it came from a workbook or Parquet, which store 50% as 0.5.
        magnitude_range: The minimum and the maximum absolute value.
        is_grouped: Whether it had thousands separators.
        uses_semicolons: Whether semicolons separated the file's cells, as is usual with decimal commas.
        unit: Its unit, such as "kg".
        currency: Its currency sign.
    """

    decimal_mark: str | None = None
    has_percent: bool | None = None
    is_typed: bool = False
    magnitude_range: list[float] | None = None
    is_grouped: bool = False
    uses_semicolons: bool = False
    unit: str | None = None
    currency: str | None = None

    def is_near_range(self, values: np.ndarray) -> bool:
        """Returns whether all `values` are within a factor of ten of `magnitude_range`."""
        if not self.magnitude_range:
            return False
        minimum, maximum = self.magnitude_range
        magnitudes = np.abs(values)
        return bool(((magnitudes >= minimum / 10) & (magnitudes <= maximum * 10)).all())


class NumberReader:
    """Reads the columns of one table as float64, with NaN for a missing cell.

    Args:
        table: The table.
        numeric_columns: The columns that may be numeric. They decide what an ambiguous 1,234 means.
        decimal: The value of --decimal: "point", "comma" or None.
        missing_markers: The value of --missing in training, or None for the defaults.
        extra_missing_markers: The value of --missing for new data.
        training_formats: For new data, the format that each column had in training.
        detects_units: Whether 12 kg is a number in training.
    """

    def __init__(
        self,
        table: Table,
        numeric_columns: Sequence[Column],
        decimal: str | None,
        missing_markers: Sequence[str] | None = None,
        extra_missing_markers: Sequence[str] = (),
        training_formats: Mapping[str, NumberFormat] | None = None,
        detects_units: bool = True,
    ) -> None:
        self.missing_markers = missing.resolve_markers(
            missing.NUMBER_MARKERS, missing_markers, extra_missing_markers
        )
        self._is_typed = table.is_typed
        self._uses_semicolons = table.separator == ";"
        self._numeric_columns = numeric_columns
        self._marks = _MARKS_BY_FLAG[decimal]
        self._training_formats = dict(training_formats or {})
        self._training_formats_by_key = {
            normalize_name(name): number_format for name, number_format in self._training_formats.items()
        }
        self._detects_units = detects_units and training_formats is None
        self._detected_formats: dict[str, NumberFormat] = {}

    def try_read_column(self, column: Column) -> np.ndarray | None:
        """Returns the column's values and records its format, or returns None if a cell is not a number."""
        parses = self._parse_column(column)
        if not parses:
            return None
        training_format = self._get_training_format(column)
        mark = self._select_mark(column, parses, training_format)
        parsed = parses.get(mark) or next(iter(parses.values()))
        values = self._resolve_percentages(column, parsed, training_format)
        self._detected_formats[column.name] = NumberFormat(
            decimal_mark=mark,
            has_percent=bool(parsed.has_percent.any()),
            is_typed=self._is_typed,
            magnitude_range=_compute_magnitude_range(column, values),
            is_grouped=parsed.is_grouped,
            uses_semicolons=self._uses_semicolons,
            unit=parsed.unit,
            currency=self._select_currency(column, parsed.currency_signs, training_format.currency),
        )
        return values

    def read_column(self, column: Column) -> np.ndarray:
        """Returns the column's values, or raises ValueError for the first cell that is not a number."""
        values = self.try_read_column(column)
        if values is None and self._get_training_format(column).magnitude_range == [0, 1]:
            column = dataclasses.replace(column, cells=booleans.replace_boolean_words(column.cells))
            values = self.try_read_column(column)
        if values is None:
            parsed = self._parse_best_effort(column.cells, self._get_unit(column))
            raise _create_invalid_cell_error(column, parsed, "Correct it, empty the cell, or give --missing.")
        return values

    def check_not_mostly_numeric(self, column: Column, remedy: str) -> None:
        """Raises ValueError if `column` consists of numbers with typos, and not of codes."""
        unit = self._get_unit(column)
        if self._parse_best_effort(column.sample_cells(), unit).is_invalid.mean() > 0.9:
            return  # clearly text, so the whole column need not be parsed
        parsed = self._parse_best_effort(column.cells, unit)
        is_number = np.isfinite(parsed.values)
        is_mostly_numeric = 0 < parsed.is_invalid.sum() <= is_number.sum()
        if is_mostly_numeric and not codes.are_codes(column.cells, is_number, parsed.is_invalid, parsed.unit):
            raise _create_invalid_cell_error(column, parsed, remedy)

    def get_detected_unit(self, name: str) -> str | None:
        """Returns the unit of a column that was read."""
        return self._detected_formats[name].unit

    def get_detected_format(self, name: str) -> NumberFormat:
        """Returns the format of a column that was read. Integers get the other columns' decimal mark."""
        number_format = self._detected_formats[name]
        marks = {other.decimal_mark for other in self._detected_formats.values()} - {None}
        if number_format.decimal_mark is None and len(marks) == 1:
            return dataclasses.replace(number_format, decimal_mark=marks.pop())
        return number_format

    def _get_training_format(self, column: Column) -> NumberFormat:
        # The exact name has priority, because two columns may differ only in letter case or width.
        if column.name in self._training_formats:
            return self._training_formats[column.name]
        return self._training_formats_by_key.get(normalize_name(column.name), NumberFormat())

    def _select_mark(
        self, column: Column, parses: _ParsesByMark, training_format: NumberFormat
    ) -> str | None:
        """Returns the column's decimal mark, or None if no cell depends on it."""
        if len(self._marks) == 1:
            return self._marks[0]
        if len(parses) == 1:
            return self._get_unambiguous_mark(parses)
        point_values = parses["."].values
        comma_values = parses[","].values
        is_ambiguous = np.abs(point_values - comma_values) > 0
        if not is_ambiguous.any():
            return None

        row = int(is_ambiguous.argmax())
        table_marks, changed_marks = self._table_marks
        marks = changed_marks or table_marks
        training_mark = training_format.decimal_mark
        if training_mark and not changed_marks:
            if training_mark in table_marks or self._fits_training_mark(
                parses, is_ambiguous, training_format
            ):
                return training_mark
        elif len(marks) == 1:
            return next(iter(marks))
        elif not marks and self._can_default_to_point(column, row, point_values):
            return "."
        smaller, larger = sorted([abs(point_values[row]), abs(comma_values[row])])
        problem = f"could mean {smaller:g} or {larger:.0f}. Give --decimal=point or --decimal=comma."
        raise column.create_cell_error(row, problem)

    def _fits_training_mark(
        self, parses: _ParsesByMark, is_ambiguous: np.ndarray, training_format: NumberFormat
    ) -> bool:
        """Returns whether the magnitudes, or else the file's conventions, support the mark of training."""
        parsed = parses[training_format.decimal_mark]
        (other_parsed,) = [parses[mark] for mark in parses if mark != training_format.decimal_mark]
        is_near_range = training_format.is_near_range(parsed.values[is_ambiguous])
        if is_near_range != training_format.is_near_range(other_parsed.values[is_ambiguous]):
            return is_near_range
        return (
            training_format.magnitude_range is not None
            and training_format.uses_semicolons == self._uses_semicolons
            and (training_format.is_grouped or not parsed.is_grouped)
        )

    def _can_default_to_point(self, column: Column, row: int, point_values: np.ndarray) -> bool:
        """Returns whether the ambiguous cell at `row` is like 1.234, and points do not group digits."""
        if self._uses_semicolons or "," in column.cells[row].as_py():
            return False
        if self._training_formats:
            return True
        # 1.200 beside 850 is ambiguous, because a writer that pads fractions would have written 850.000.
        cells = column.cells.filter(np.isfinite(point_values))
        has_padded_fraction = pc.any(pc.match_substring_regex(cells, r"\.\d\d0")).as_py()
        has_integer = pc.any(pc.match_substring_regex(cells, r"^[^.]*[1-9][^.]*$")).as_py()
        return not (has_padded_fraction and has_integer)

    @functools.cached_property
    def _table_marks(self) -> tuple[set[str], set[str]]:
        """The marks that some column shows unambiguously, and those that differ from its mark in training."""
        marks = set()
        changed_marks = set()
        for column in self._numeric_columns:
            mark = self._get_unambiguous_mark(self._parse_column(column))
            if mark:
                marks.add(mark)
                if self._get_training_format(column).decimal_mark not in (None, mark):
                    changed_marks.add(mark)
        return marks, changed_marks

    def _get_unambiguous_mark(self, parses: _ParsesByMark) -> str | None:
        if len(parses) != 1:
            return None
        (mark,) = parses
        if mark == "." and self._is_typed:
            return None  # a workbook's numbers are formatted with a point, whatever its text cells use
        return mark

    def _resolve_percentages(
        self, column: Column, parsed: ParsedNumbers, training_format: NumberFormat
    ) -> np.ndarray:
        """Returns the values on the scale of training: 50% is 50 if training had the sign, and else 0.5.

        A typed file does not record which numbers are displayed as percentages. Their magnitudes decide, if
        only one interpretation is near the range of training.
        """
        values = parsed.values
        has_percent = parsed.has_percent
        magnitudes = np.abs(values)
        training_maximum = np.inf
        if training_format.magnitude_range:
            training_maximum = training_format.magnitude_range[1]

        if training_format.has_percent is False and has_percent.any():
            limit = 3 * training_maximum
            if training_format.is_typed and limit < magnitudes[has_percent].max() <= 100 * max(1, limit):
                return np.where(has_percent, values / 100, values)
            problem = "has a percent sign, which this column lacked in training. Write it as in training."
            raise column.create_cell_error(int(has_percent.argmax()), problem)

        if training_format.has_percent or has_percent.any():
            lacks_percent = ~has_percent & (magnitudes > 0)
            is_ambiguous = lacks_percent
            if self._is_typed:
                max_percentage = min(3 * training_maximum, max(100, 1.25 * training_maximum))
                is_ambiguous = lacks_percent & (100 * magnitudes > max_percentage)
            if is_ambiguous.any():
                problem = (
                    "may be a fraction or a percentage, in a column of percentages. Give it a percent sign."
                )
                raise column.create_cell_error(int(is_ambiguous.argmax()), problem)
            return np.where(lacks_percent, values * 100, values)

        if training_format.is_typed and training_maximum <= 1:
            is_large = magnitudes > 10 * training_maximum
            if 2 * is_large.sum() > (magnitudes > 0).sum():
                problem = f"may be a percentage, since training saw none above {training_maximum:g}."
                raise column.create_cell_error(int(is_large.argmax()), f"{problem} Give it a percent sign.")
        return values

    def _select_currency(self, column: Column, signs: Sequence[str], training_sign: str | None) -> str | None:
        """Returns the column's currency sign, or raises ValueError if a cell has another."""
        expected_sign = training_sign or next(iter(signs), None)
        other_signs = [sign for sign in signs if sign != expected_sign]
        if other_signs and (training_sign or self._detects_units):
            row = pc.index(pc.match_substring(column.cells, other_signs[0]), True).as_py()
            problem = f"is in {other_signs[0]}, in a column of {expected_sign}. Write all in one currency."
            raise column.create_cell_error(row, problem)
        return expected_sign

    def _get_unit(self, column: Column) -> str | None:
        if self._detects_units:
            return units.detect_unit(column.sample_cells(), self.missing_markers)
        return self._get_training_format(column).unit

    def _parse_column(self, column: Column) -> _ParsesByMark:
        cells = column.cells
        if not pa.types.is_string(cells.type):
            if not pa.types.is_floating(cells.type):
                cells = cells.cast(pa.float64(), safe=False)
            return {None: convert_numbers(cells, self.missing_markers)}
        if not self._detects_units:
            return self._parse_with_each_mark(cells, self._get_unit(column))
        parses = self._parse_with_each_mark(cells, None)
        if not parses:
            unit = self._get_unit(column)
            if unit:
                parses = self._parse_with_each_mark(cells, unit)
        return parses

    def _parse_with_each_mark(self, cells: pa.ChunkedArray, unit: str | None) -> _ParsesByMark:
        marks = []
        for mark in self._marks:
            if not parse_numbers(cells[:_SAMPLE_SIZE], mark, unit, self.missing_markers).is_invalid.any():
                marks.append(mark)
        if not marks and self._is_typed and "." not in self._marks:
            marks = ["."]  # a workbook's numbers have a point even under --decimal=comma
        parses: _ParsesByMark = {}
        for mark in marks:
            parsed = parse_numbers(cells, mark, unit, self.missing_markers)
            if not parsed.is_invalid.any():
                parses[mark] = parsed
        return parses

    def _parse_best_effort(self, cells: pa.ChunkedArray, unit: str | None) -> ParsedNumbers:
        """Returns the parse under the decimal mark that leaves the fewest invalid cells."""
        parses = [parse_numbers(cells, mark, unit, self.missing_markers) for mark in self._marks]
        return min(parses, key=lambda parsed: parsed.is_invalid.sum())


def _compute_magnitude_range(column: Column, values: np.ndarray) -> list[float] | None:
    """Returns the minimum and maximum absolute value, or None if all are missing. Rejects huge values."""
    magnitudes = np.abs(values)
    maximum = float(np.fmax.reduce(magnitudes))
    if np.isnan(maximum):
        return None
    if maximum > _MAX_MAGNITUDE:
        row = int((magnitudes > _MAX_MAGNITUDE).argmax())
        raise column.create_cell_error(row, "is infinite or too large. Correct it, or empty the cell.")
    return [float(np.fmin.reduce(magnitudes)), maximum]


def _create_invalid_cell_error(column: Column, parsed: ParsedNumbers, remedy: str) -> ValueError:
    problem = "is not a number, in a column of numbers"
    if parsed.unit:
        problem += f" in {parsed.unit}"
    return column.create_cell_error(int(parsed.is_invalid.argmax()), f"{problem}. {remedy}")
