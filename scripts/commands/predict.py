"""The `fusetape predict` command."""

from pathlib import Path

import numpy as np
from absl.flags import FlagValues

from fusetape.scripts.output_files import write_csv, write_text
from fusetape.scripts.preprocessing.targets import ClassificationTarget
from fusetape.scripts.readers.files import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES
from fusetape.scripts.readers.source import compute_checksum, get_data_path
from fusetape.scripts.run_directory import RunDirectory

_NON_CSV_SUFFIXES = (*WORKBOOK_SUFFIXES, *PARQUET_SUFFIXES, ".json", ".npy", ".npz")


def run_command(flags: FlagValues) -> None:
    """Writes a CSV row for each row of --data: the predicted label or value, and then the ID columns."""
    output_path = Path(flags.out).expanduser()
    _check_output_path(output_path, flags)
    run_directory = RunDirectory(flags.run)
    preprocessor = run_directory.load_preprocessor()
    run_directory.check_builder(flags.model)
    target = preprocessor.target
    if flags.probabilities and not isinstance(target, ClassificationTarget):
        raise ValueError(
            f"--probabilities requires a classification model, but the target {target.name!r} is numeric."
        )

    source, inputs, _ = preprocessor.read_data(flags)
    predictor = run_directory.load_predictor(flags.model)
    header = [target.name]
    columns = target.format_predictions(target.predict(predictor, inputs))
    if isinstance(target, ClassificationTarget):
        header.append("confidence")
        if flags.probabilities:
            header += [f"probability of {label}" for label in target.labels]
            columns += predictor(inputs).astype(float).round(6).T.tolist()
    for column in preprocessor.get_id_columns(source):
        header.append(column.name)
        columns.append(column.written_cells.to_pylist())

    # A skipped input row gets an empty output row, so that the two files stay aligned.
    aligned_columns = np.full((len(columns), source.file_row_count), None, object)
    aligned_columns[:, source.row_indices] = np.array(columns, object)
    write_csv(output_path, header, list(aligned_columns))
    write_text(_get_checksum_path(output_path), compute_checksum(output_path))
    print(f"Wrote {len(inputs):,} predictions to {output_path}.")


def _check_output_path(output_path: Path, flags: FlagValues) -> None:
    """Raises `ValueError` if `output_path` implies another format, or would overwrite a user's file."""
    if output_path.suffix.lower() in _NON_CSV_SUFFIXES:
        raise ValueError(f"predict writes only CSV, but --out ends in {output_path.suffix}. Use .csv.")
    if not output_path.exists():
        return
    if output_path.samefile(get_data_path(flags)) or not output_path.is_file():
        raise ValueError(f"The predictions would overwrite {output_path}. Choose another --out.")
    if flags.overwrite or output_path.stat().st_size == 0:
        return
    checksum_path = _get_checksum_path(output_path)
    if not checksum_path.is_file() or checksum_path.read_text("utf-8") != compute_checksum(output_path):
        raise ValueError(
            f"The predictions would overwrite {output_path}, which predict did not write, or which has been "
            "modified. Choose another --out, or pass --overwrite."
        )


def _get_checksum_path(output_path: Path) -> Path:
    """Returns the hidden file whose checksum marks `output_path` as the unmodified output of predict."""
    # The CSV header cannot serve as the mark, since a user's file of labels may have the same one.
    return output_path.with_name(f".{output_path.name}.fusetape")
