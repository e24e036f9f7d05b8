"""The test scores of `fusetape train` with default flags: python benchmarks/accuracy.py [extra flags].

FUSETAPE_MNIST is the path of MNIST's .npz file.
FUSETAPE_FASHION is a directory of Fashion-MNIST's IDX files.
"""

import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn import datasets, linear_model

from fusetape.scripts.main import run_command

SEEDS = range(5)
DATASET_LOADERS = {
    "breast_cancer": datasets.load_breast_cancer,
    "wine": datasets.load_wine,
    "diabetes": datasets.load_diabetes,
}


def train_and_score(run_directory: Path, *flags: str) -> dict[str, float]:
    """Runs `fusetape train`, and returns its test metrics."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as stderr:
        exit_code = run_command(["train", f"--out={run_directory}", "--overwrite", *flags, *sys.argv[1:]])
    if exit_code:
        raise RuntimeError(stderr.getvalue())
    return json.loads((run_directory / "metrics.json").read_text())["test"]


def score_linear_regression(x: np.ndarray, y: np.ndarray, run_directory: Path) -> float:
    """Returns the R² on the run's test rows of a linear regression fitted to all other rows."""
    row_numbers = np.loadtxt(
        run_directory / "test_predictions.csv", int, delimiter=",", skiprows=1, usecols=0
    )
    test_indices = row_numbers - 1
    model = linear_model.LinearRegression().fit(np.delete(x, test_indices, 0), np.delete(y, test_indices))
    return float(model.score(x[test_indices], y[test_indices]))


def print_scores(directory: Path) -> None:
    run_directory = directory / "run"
    csv_path = directory / "table.csv"
    for name, load_dataset in DATASET_LOADERS.items():
        dataset = load_dataset(as_frame=True)
        dataset.frame.to_csv(csv_path, index=False)
        scores = []
        baseline_scores = []
        for seed in SEEDS:
            metrics = train_and_score(
                run_directory, f"--data={csv_path}", "--target=target", f"--seed={seed}"
            )
            scores.append(metrics.get("accuracy", metrics.get("r2", 0)))
            if "r2" in metrics:
                baseline_scores.append(
                    score_linear_regression(dataset.data.to_numpy(), dataset.target.to_numpy(), run_directory)
                )
        line = f"{name}: {np.mean(scores):.4f}"
        if baseline_scores:
            line += f" (R²; linear regression {np.mean(baseline_scores):.4f})"
        print(line, flush=True)
    for variable in ("FUSETAPE_MNIST", "FUSETAPE_FASHION"):
        data_path = os.environ.get(variable)
        if data_path:
            metrics = train_and_score(run_directory, f"--data={data_path}")
            print(f"{variable}: {metrics['accuracy']:.4f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_scores(Path(temporary_directory))
