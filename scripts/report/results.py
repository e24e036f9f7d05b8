"""Evaluates a trained model, and writes it to the run directory with its metrics and report."""

import functools
import json
from typing import Any

import numpy as np

from fusetape import layers, loops
from fusetape.layers.saving.archive import write_atomically
from fusetape.scripts import run_format
from fusetape.scripts.custom_models import is_custom_model, save_custom_model
from fusetape.scripts.output_files import write_csv, write_text
from fusetape.scripts.preprocessing.pipeline import PreparedData
from fusetape.scripts.report.importance import compute_permutation_importance
from fusetape.scripts.report.plots import draw_report
from fusetape.scripts.report.scores import compute_evaluation
from fusetape.scripts.run_directory import RunDirectory

# Small, so that the test rows and the permutation importance sample share one compiled program.
_BATCH_SIZE = 256


def write_results(
    run_directory: RunDirectory,
    data: PreparedData,
    model: layers.Layer,
    history: dict[str, list[float]],
    ranking: list[dict[str, Any]] | None,
) -> None:
    """Writes every result file of a run.

    Args:
        run_directory: The directory to write to.
        data: The data that `model` was trained on, with its splits.
        model: The trained model.
        history: The training history of the first ensemble member.
        ranking: The rows of the hyperparameter search, or None if there was no search.
    """
    target = data.preprocessor.target
    predictor = functools.partial(loops.Predictor(model, check_finite=False), batch_size=_BATCH_SIZE)
    write_text(run_directory.preprocessor_path, data.preprocessor.to_json())
    if is_custom_model(model):
        save_custom_model(model, run_directory.weights_path)
    else:
        layers.save(model, run_directory.model_path)

    has_test_split = data.test_indices.size > 0
    split_name, indices = _select_report_split(data)
    inputs = data.inputs[indices]
    targets = data.targets[indices]
    predictions = target.predict(predictor, inputs, targets)
    importance = compute_permutation_importance(data.preprocessor, predictor, inputs, targets)

    metrics: dict[str, Any] = {run_format.HISTORY: history}
    if ranking is not None:
        metrics[run_format.SEARCH] = ranking
    if has_test_split:
        metrics |= compute_evaluation(target, targets, predictions)
    else:
        metrics[run_format.TEST] = {}
    metrics[run_format.IMPORTANCE] = importance
    write_text(run_directory.metrics_path, json.dumps(metrics, indent=1))

    if has_test_split:
        row_numbers = (data.row_indices[indices] + 1).tolist()
        columns = [row_numbers, target.format_values(targets), target.format_predictions(predictions)[0]]
        write_csv(run_directory.test_predictions_path, run_format.TEST_PREDICTIONS_HEADER, columns)
    # The report is written last, since its presence marks the run as finished.
    with write_atomically(run_directory.report_path) as temporary_path:
        draw_report(temporary_path, history, importance, target, targets, predictions[:, 0], split_name)


def _select_report_split(data: PreparedData) -> tuple[str, np.ndarray]:
    """Returns the name and indices of the first non-empty split among test, validation and training."""
    if data.test_indices.size:
        return "test", data.test_indices
    if data.validation_indices.size:
        return "validation", data.validation_indices
    return "training", data.training_indices
