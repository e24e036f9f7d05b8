"""Fits the preprocessing on training data, and applies it to new data."""

import dataclasses
import json
from typing import NamedTuple, Self

import numpy as np
from absl.flags import FlagValues

from fusetape.scripts.preprocessing import json_format
from fusetape.scripts.preprocessing.array_features import ArrayFeatures
from fusetape.scripts.preprocessing.category_cells import CategoryReader, describe_merged_case_variants
from fusetape.scripts.preprocessing.column_kinds import ID_NAME, CellReaders
from fusetape.scripts.preprocessing.date_cells import DateReader
from fusetape.scripts.preprocessing.number_cells import NumberFormat, NumberReader
from fusetape.scripts.preprocessing.second_header import check_no_second_header
from fusetape.scripts.preprocessing.splits import split_rows
from fusetape.scripts.preprocessing.table_features import TableFeatures
from fusetape.scripts.preprocessing.targets import (
    ClassificationTarget,
    RegressionTarget,
    get_target_column,
    infer_target,
)
from fusetape.scripts.preprocessing.versions import VERSION, get_run_features, normalize_for_version
from fusetape.scripts.readers.source import DataSource, read_source
from fusetape.scripts.readers.table import Column, ExpectedSchema, generate_column_names, normalize_name


@dataclasses.dataclass
class Preprocessor:
    """Converts raw rows to inputs, and outputs to predictions. A run stores it as preparation.json.

    Attributes:
        features: The conversion of the input columns or arrays.
        target: The conversion of the target.
        number_formats: The format of each numeric column, including a numeric target.
        missing_markers: The value of --missing in training.
        column_names: The columns of the training table, in its order.
        has_header: Whether the training table had a header.
        separator: Its separator, if it was text.
        encoding: Its code page, if it was text and not Unicode.
        version: The run's format version. Version 1 is stored as 2, since the other fields describe it fully.
    """

    features: TableFeatures | ArrayFeatures
    target: ClassificationTarget | RegressionTarget
    number_formats: dict[str, NumberFormat]
    missing_markers: list[str] | None
    column_names: list[str] = dataclasses.field(default_factory=list)
    has_header: bool = True
    separator: str | None = None
    encoding: str | None = None
    version: int = VERSION

    def to_json(self) -> str:
        """Returns the text of preparation.json, which includes the steps for an exported model's callers."""
        formats = {
            name: json_format.encode_number_format(value) for name, value in self.number_formats.items()
        }
        content = {
            json_format.VERSION_KEY: self.version,
            json_format.FEATURES_KEY: json_format.encode_features(
                self.features, self.missing_markers, self.version
            ),
            json_format.TARGET_KEY: json_format.encode_target(self.target),
            json_format.NUMBER_FORMATS_KEY: formats,
            json_format.MISSING_MARKERS_KEY: self.missing_markers,
            json_format.COLUMN_NAMES_KEY: self.column_names,
            json_format.HAS_HEADER_KEY: self.has_header,
            json_format.SEPARATOR_KEY: self.separator,
            json_format.ENCODING_KEY: self.encoding,
        }
        return json.dumps(content, indent=1, ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parses the text of a preparation.json of this or an earlier format version."""
        try:
            content = json.loads(text)
            version = content[json_format.VERSION_KEY]
            if version < VERSION:
                from fusetape.layers.saving import migrations  # imports TensorFlow, which is slow

                migrations.migrate_preparation(content)
            if version <= VERSION:
                return cls._decode_content(content)
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f"The run's preparation.json is damaged: {error!r}.") from None
        raise ValueError(
            f"This run has format version {version}, but this fusetape reads up to {VERSION}. "
            "Upgrade fusetape to open it."
        )

    @classmethod
    def _decode_content(cls, content: json_format.Section) -> Self:
        format_sections = content[json_format.NUMBER_FORMATS_KEY]
        formats = {name: json_format.decode_number_format(value) for name, value in format_sections.items()}
        return cls(
            json_format.decode_features(content[json_format.FEATURES_KEY]),
            json_format.decode_target(content[json_format.TARGET_KEY]),
            formats,
            content[json_format.MISSING_MARKERS_KEY],
            content[json_format.COLUMN_NAMES_KEY],
            content[json_format.HAS_HEADER_KEY],
            content[json_format.SEPARATOR_KEY],
            content[json_format.ENCODING_KEY],
            content[json_format.VERSION_KEY],
        )

    def read_data(
        self, flags: FlagValues, needs_target: bool = False
    ) -> tuple[DataSource, np.ndarray, np.ndarray]:
        """Reads --data with the conventions of training, and prints a report.

        Returns:
            The source, its inputs, and its target values. The last is empty unless `needs_target` is set.
        """
        has_header = self.has_header if flags.header is None else flags.header
        source = read_source(flags, self._create_schema(has_header), for_training=False)
        readers = self._create_readers(source, flags)
        report = [f"Read {len(source):,} rows.", *source.table.notes]
        targets = np.empty(0)
        try:
            inputs = self.features.transform(source, readers, report)
            if needs_target:
                targets = self.target.read_values(source, readers)
        except ValueError:
            # A units row fails as an invalid cell, whose message would hide the cause.
            names = list(self.number_formats)
            if isinstance(self.features, TableFeatures):
                names.extend(self.features.dates)
            columns = _select_columns(source, names)
            check_no_second_header(columns, readers.numbers.missing_markers, has_header, are_numeric=True)
            raise
        print("\n".join(report))
        return source, inputs, targets

    def get_id_columns(self, source: DataSource) -> list[Column]:
        """Returns the columns of `source` that were IDs in training, or are named like an ID."""
        if not isinstance(self.features, TableFeatures):
            return []
        id_keys = set(map(normalize_name, self.features.ids))
        columns = []
        for column in source.table.columns:
            key = normalize_name(column.name)
            has_id_name = ID_NAME.search(normalize_for_version(column.name, self.version))
            if key != normalize_name(self.target.name) and (key in id_keys or has_id_name):
                columns.append(column)
        return columns

    def _create_schema(self, has_header: bool) -> ExpectedSchema:
        category_keys = []
        if isinstance(self.features, TableFeatures):
            for vocabulary in self.features.categories.values():
                category_keys.extend(vocabulary)
        if isinstance(self.target, ClassificationTarget):
            category_keys.extend(self.target.keys)
        return ExpectedSchema(
            names=[*self.features.names, self.target.name],
            categories=set(map(normalize_name, category_keys)),
            get_headerless_names=None if has_header else self._get_headerless_names,
            separator=self.separator,
            encoding=self.encoding,
            normalizes_width=get_run_features(self.version).normalizes_width,
        )

    def _create_readers(self, source: DataSource, flags: FlagValues) -> CellReaders:
        extra_markers = _normalize_markers(flags.missing, self.version) or ()
        numbers = NumberReader(
            source.table,
            _select_columns(source, list(self.number_formats)),
            flags.decimal,
            self.missing_markers,
            extra_markers,
            self.number_formats,
        )
        categories = CategoryReader(self.missing_markers, extra_markers)
        dates = DateReader(flags.dates, numbers.missing_markers)
        return CellReaders(numbers, categories, dates, self.version)

    def _get_headerless_names(self, column_count: int) -> list[str]:
        """Returns the column names of training, with or without the target to match `column_count`."""
        if column_count == len(self.column_names):
            return self.column_names
        input_names = [name for name in self.column_names if name != self.target.name]
        if column_count == len(input_names):
            return input_names
        expected = "a header"
        if input_names:
            expected = f"{len(self.column_names)}, or {len(input_names)} without the target"
        raise ValueError(
            f"The table has {column_count} columns and no header, but this run needs {expected}."
        )


class PreparedData(NamedTuple):
    """Data that is ready to train on.

    Attributes:
        preprocessor: The fitted preprocessing.
        inputs: The model's input for each row.
        targets: Each row's class index, or its value in the target's units. NaN if it is missing.
        training_indices: The sorted indices of the training rows.
        validation_indices: Those of the validation rows.
        test_indices: Those of the test rows.
        report: Lines that describe the split and each column.
        row_indices: Each row's index among the rows of the file, which include skipped ones.
        non_test_indices: The validation and then the training rows, shuffled and stratified by class.
    """

    preprocessor: Preprocessor
    inputs: np.ndarray
    targets: np.ndarray
    training_indices: np.ndarray
    validation_indices: np.ndarray
    test_indices: np.ndarray
    report: list[str]
    row_indices: np.ndarray
    non_test_indices: np.ndarray

    @property
    def has_raw_inputs(self) -> bool:
        """Whether the model encodes its inputs. Arrays are scaled beforehand, as are tables in version 1."""
        return not self.preprocessor.features.imputes_missing


def prepare_data(flags: FlagValues, piped: bytes | None = None, version: int = VERSION) -> PreparedData:
    """Reads and splits --data, and fits the preprocessing on the training rows.

    Args:
        flags: The parsed flags of `train`.
        piped: The content of --data, if it is a pipe that the caller has already read.
        version: The format version that the run began under.
    """
    has_header = flags.header is not False
    source = read_source(flags, _create_training_schema(flags, version), for_training=True, piped=piped)
    target_column = get_target_column(source, flags.target)
    missing_markers = _normalize_markers(flags.missing, version)
    numeric_columns = _select_numeric_candidates(source, target_column, flags)
    readers = _create_training_readers(source, numeric_columns, missing_markers, flags, version)
    if source.array is None:
        check_no_second_header(numeric_columns, readers.numbers.missing_markers, has_header)

    target, targets = infer_target(target_column, flags.task, readers)
    split = split_rows(targets, isinstance(target, ClassificationTarget), source.test_row_count, flags)
    if isinstance(target, RegressionTarget):
        target.mean = float(targets[split.training].mean())
        target.scale = float(targets[split.training].std()) or 1.0
    report = [
        f"Read {len(source):,} rows: {len(split.training):,} for training, "
        f"{len(split.validation):,} for validation and {len(split.test):,} for the test.",
        *_describe_unlabelled_rows(target_column, targets),
        *source.table.notes,
        _describe_target(target, target_column, readers),
    ]

    features: TableFeatures | ArrayFeatures
    numeric_names: list[str] = []
    if source.array is None:
        features, inputs = TableFeatures.fit(source, target_column, split.training, flags, readers, report)
        numeric_names.extend(features.numbers)
    else:
        features, inputs = ArrayFeatures.fit(source.array, split.training, source.test_row_count, report)
    if isinstance(target, RegressionTarget):
        numeric_names.append(target.name)

    preprocessor = Preprocessor(
        features=features,
        target=target,
        number_formats={name: readers.numbers.get_detected_format(name) for name in numeric_names},
        missing_markers=missing_markers,
        column_names=source.table.column_names,
        has_header=has_header,
        separator=source.table.separator,
        encoding=source.table.encoding,
        version=max(version, 2),
    )
    return PreparedData(
        preprocessor=preprocessor,
        inputs=inputs,
        targets=targets,
        training_indices=split.training,
        validation_indices=split.validation,
        test_indices=split.test,
        report=report,
        row_indices=source.row_indices,
        non_test_indices=split.non_test,
    )


def _create_training_schema(flags: FlagValues, version: int) -> ExpectedSchema:
    schema = ExpectedSchema([], normalizes_width=get_run_features(version).normalizes_width)
    if flags.target:
        schema = schema._replace(names=[flags.target])
    if flags.header is False:
        schema = schema._replace(get_headerless_names=generate_column_names)
    return schema


def _select_numeric_candidates(source: DataSource, target_column: Column, flags: FlagValues) -> list[Column]:
    """Returns the columns that no flag prevents from being numeric."""
    excluded_names = set()
    if source.array is None:
        excluded_names = {source.table[name].name for name in (*flags.ignore, *flags.categorical)}
    if flags.task == "classification":
        excluded_names.add(target_column.name)
    return [column for column in source.table.columns if column.name not in excluded_names]


def _create_training_readers(
    source: DataSource,
    numeric_columns: list[Column],
    missing_markers: list[str] | None,
    flags: FlagValues,
    version: int,
) -> CellReaders:
    run_features = get_run_features(version)
    numbers = NumberReader(
        source.table,
        numeric_columns,
        flags.decimal,
        missing_markers,
        detects_units=run_features.detects_units,
    )
    categories = CategoryReader(
        missing_markers,
        keeps_codes=run_features.keeps_codes,
        merges_booleans=run_features.merges_booleans,
        keeps_genotypes=run_features.keeps_genotypes,
    )
    dates = DateReader(flags.dates, numbers.missing_markers, run_features.reads_short_years)
    return CellReaders(numbers, categories, dates, version)


def _select_columns(source: DataSource, names: list[str]) -> list[Column]:
    """Returns the columns of `source` that match any of `names`."""
    keys = set(map(normalize_name, names))
    return [column for column in source.table.columns if normalize_name(column.name) in keys]


def _normalize_markers(markers: list[str] | None, version: int) -> list[str] | None:
    """Returns the values of --missing in the character width of the cells."""
    if markers is None:
        return None
    return [normalize_for_version(marker, version) for marker in markers]


def _describe_unlabelled_rows(target_column: Column, targets: np.ndarray) -> list[str]:
    """Returns one line for the report, or none if every row has a target."""
    rows = np.flatnonzero(np.isnan(targets))
    if not rows.size:
        return []
    first_row = int(rows[0])
    location = target_column.locate_row(first_row)
    line = f"Left out {rows.size:,} of them, which have no target. The first is {location}."
    cell = target_column.cells[first_row].as_py()
    if isinstance(cell, str) and cell.strip():
        line += f" If {cell!r} is a value, give --missing."
    return [line]


def _describe_target(
    target: ClassificationTarget | RegressionTarget, column: Column, readers: CellReaders
) -> str:
    if isinstance(target, RegressionTarget):
        return f"  {target.name}: the target, a number (regression)"
    labels = target.labels[:10]
    if len(target.labels) > 10:
        labels.append("...")
    merge_description = describe_merged_case_variants(readers.categories.fit_column(column))
    class_description = f"{len(target.labels):,} classes ({', '.join(labels)})"
    return f"  {target.name}: the target, {class_description}{merge_description}"
