"""Computes and formats a model's metrics beside those of a constant baseline."""

from typing import Any

import numpy as np

from fusetape.scripts import run_format
from fusetape.scripts.preprocessing.targets import ClassificationTarget, RegressionTarget

# The classes are imbalanced if the least frequent has less than this fraction of the most frequent's count.
_IMBALANCE_THRESHOLD = 1 / 3
_MAX_PRINTED_RECALLS = 20
_MAX_PRINTED_IMPORTANCES = 5

# A subset of metrics.json, with the keys in `run_format`.
Evaluation = dict[str, Any]


def compute_evaluation(
    target: ClassificationTarget | RegressionTarget, targets: np.ndarray, predictions: np.ndarray
) -> Evaluation:
    """Evaluates predictions against a baseline that predicts the majority class or the training mean.

    Args:
        target: The description of the target column.
        targets: The class index or value of each example. -1 is a class that training did not see.
        predictions: The result of `target.predict`.

    Returns:
        The metrics under `TEST`, and the baseline's under `BASELINE`. Binary classification adds the AUC.
        Imbalanced classes add the balanced accuracy, and the recall of each class under `RECALL`.
    """
    if isinstance(target, ClassificationTarget):
        return _evaluate_classification(target, targets, predictions)
    baseline = target.compute_metrics(targets, np.full((len(targets), 1), target.mean))
    baseline[run_format.BASELINE_PREDICTION] = target.mean
    return {run_format.TEST: target.compute_metrics(targets, predictions), run_format.BASELINE: baseline}


def format_evaluation(evaluation: Evaluation, prefix: str = "") -> str:
    """Formats `evaluation` for the terminal. `RECALL` and `IMPORTANCE` are optional."""
    lines = [prefix + format_metrics(evaluation[run_format.TEST])]

    baseline = dict(evaluation[run_format.BASELINE])
    if baseline:
        prediction = baseline.pop(run_format.BASELINE_PREDICTION)
        if isinstance(prediction, str):
            description = f"the commonest class, {prediction}"
        else:
            description = f"the mean, {prediction:.5g}"
        lines.append(f"Always answering {description}: {format_metrics(baseline)}")

    recalls = sorted(evaluation.get(run_format.RECALL, {}).items(), key=lambda item: item[1])
    if recalls:
        entries = [f"{label} {recall:.1%}" for label, recall in recalls]
        lines.append(f"Recall of each class, lowest first: {_join_truncated(entries, _MAX_PRINTED_RECALLS)}")

    importance = evaluation.get(run_format.IMPORTANCE)
    if importance:
        entries = [f"{name} {loss_increase:+.3g}" for name, loss_increase in importance.items()]
        listing = _join_truncated(entries, _MAX_PRINTED_IMPORTANCES)
        lines.append(f"Rise in the loss when a column is shuffled: {listing}")
    return "\n".join(lines)


def _evaluate_classification(
    target: ClassificationTarget, targets: np.ndarray, predictions: np.ndarray
) -> Evaluation:
    is_known_class = targets >= 0
    actual_classes = targets[is_known_class].astype(int)
    is_correct = predictions[is_known_class, 0] == actual_classes
    class_count = len(target.labels)
    example_counts = np.bincount(actual_classes, minlength=class_count)
    correct_counts = np.bincount(actual_classes, weights=is_correct, minlength=class_count)

    metrics = target.compute_metrics(targets, predictions)
    baseline = {
        "accuracy": example_counts.max() / len(targets),
        run_format.BASELINE_PREDICTION: target.labels[example_counts.argmax()],
    }
    evaluation: Evaluation = {run_format.TEST: metrics, run_format.BASELINE: baseline}

    present_classes = np.flatnonzero(example_counts)
    present_counts = example_counts[present_classes]
    if present_classes.size and present_counts.min() < _IMBALANCE_THRESHOLD * present_counts.max():
        recalls = correct_counts[present_classes] / present_counts
        present_labels = [target.labels[index] for index in present_classes]
        evaluation[run_format.RECALL] = dict(zip(present_labels, recalls, strict=True))
        metrics[run_format.BALANCED_ACCURACY] = float(np.mean(recalls))
        baseline[run_format.BALANCED_ACCURACY] = 1 / len(present_classes)
    if class_count == len(present_classes) == 2:
        last_class_probabilities = predictions[is_known_class, 3]
        metrics[run_format.AUC] = _compute_auc(actual_classes, last_class_probabilities)
    return evaluation


def _compute_auc(classes: np.ndarray, probabilities: np.ndarray) -> float:
    """Returns the ROC AUC of the `probabilities` of class 1: the normalized Mann-Whitney U statistic."""
    from scipy.stats import mannwhitneyu  # deferred, since it is slow to import

    positives = probabilities[classes == 1]
    negatives = probabilities[classes == 0]
    return float(mannwhitneyu(positives, negatives).statistic / (len(positives) * len(negatives)))


def _join_truncated(entries: list[str], max_count: int) -> str:
    if len(entries) > max_count:
        entries = [*entries[:max_count], "..."]
    return ", ".join(entries)


def format_metrics(metrics: dict[str, Any]) -> str:
    """Returns the names and values in one line, with an accuracy as a percentage."""
    entries = []
    for name, value in metrics.items():
        format_spec = ""  # a script's evaluation may also return lists and text
        if isinstance(value, float):
            format_spec = ".2%" if name.endswith("accuracy") and value <= 1 else ".5g"
        entries.append(f"{name.replace('_', ' ')} {value:{format_spec}}")
    return ", ".join(entries)
