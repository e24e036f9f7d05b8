"""`fusetape train` against scikit-learn's HistGradientBoosting, both with default settings.

FUSETAPE_TABLES is the directory that holds the files. Both models get the same rows, columns
and dates. Those of `HELD_OUT_TABLES` are in R's package modeldata, and are written as CSV without row names.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas
from settings import CLI_PATH
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from tables import print_header, print_row

# The target column of each file, and the columns to ignore because they leak the target.
TUNING_TABLES = {
    "california.csv": ("median_house_value", []),
    "wine.csv": ("quality", []),
    "bike.csv": ("cnt", ["casual", "registered"]),
    "seattle.csv": ("temp_max", ["temp_min"]),
    "mammography.csv": ("cls", []),
}
# These played no part in choosing the defaults. A table that informs a change must move to `TUNING_TABLES`.
HELD_OUT_TABLES = {
    "hotel_rates.csv": ("avg_price_per_room", []),
    "check_times.csv": ("check_time", ["status"]),
    "wa_churn.csv": ("churn", []),
}
TUNING_SEEDS = range(3)
HELD_OUT_SEEDS = range(5)


def score_gradient_boosting(path: Path, target: str, run_directory: Path, seed: int) -> float:
    """Returns the accuracy or R² on the run's test rows of a model fitted to all other rows."""
    preparation = json.loads((run_directory / "preparation.json").read_text("utf-8"))
    features = preparation["features"]
    table = pandas.read_csv(path, sep=None, engine="python")
    categorical_columns = table[list(features["categories"])].astype("category")
    x = table[list(features["numbers"])].join(categorical_columns)
    for name in features["dates"]:
        dates = pandas.to_datetime(table[name]).dt
        x[f"{name} year"] = dates.year
        x[f"{name} month"] = dates.month
        x[f"{name} day"] = dates.day_of_year
        x[f"{name} weekday"] = dates.day_of_week
        x[f"{name} timestamp"] = dates.as_unit("s").astype(int)

    test_indices = pandas.read_csv(run_directory / "test_predictions.csv")["row"] - 1
    is_test = np.isin(x.index, test_indices)
    if "labels" in preparation["target"]:
        model = HistGradientBoostingClassifier(random_state=seed)
    else:
        model = HistGradientBoostingRegressor(random_state=seed)
    model.fit(x[~is_test], table[target][~is_test])
    return float(model.score(x[is_test], table[target][is_test]))


def compare_on_table(path: Path, target: str, ignored_columns: Sequence[str], seeds: Sequence[int]) -> None:
    """Prints both mean scores over `seeds`, their paired difference, and the maximum training time."""
    flags = [f"--data={path}", f"--target={target}", f"--ignore={','.join(ignored_columns)}"]
    scores = []
    baseline_scores = []
    durations = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as run_directory:
            command = [CLI_PATH, "train", f"--out={run_directory}", *flags, f"--seed={seed}"]
            start_time = time.perf_counter()
            subprocess.run(command, capture_output=True, check=True)
            durations.append(time.perf_counter() - start_time)
            metrics = json.loads(Path(run_directory, "metrics.json").read_text())["test"]
            metric_name = "accuracy" if "accuracy" in metrics else "r2"
            scores.append(metrics[metric_name])
            baseline_scores.append(score_gradient_boosting(path, target, Path(run_directory), seed))
    differences = np.subtract(scores, baseline_scores)
    standard_error = differences.std(ddof=1) / np.sqrt(len(differences))
    print_row(
        path.stem,
        metric_name,
        f"{np.mean(scores):.4f}",
        f"{np.mean(baseline_scores):.4f}",
        f"{differences.mean():+.4f} ± {standard_error:.4f}",
        f"{max(durations):.1f}",
    )


def main() -> None:
    print_header("Dataset", "Metric", "fusetape", "HistGradientBoosting", "Difference", "Maximum time, s")
    if "FUSETAPE_TABLES" not in os.environ:
        return
    for tables, seeds in ((TUNING_TABLES, TUNING_SEEDS), (HELD_OUT_TABLES, HELD_OUT_SEEDS)):
        for file_name, (target, ignored_columns) in tables.items():
            path = Path(os.environ["FUSETAPE_TABLES"], file_name)
            if path.is_file():
                compare_on_table(path, target, ignored_columns, seeds)
            else:
                print(f"Skipped {path}, which does not exist.", file=sys.stderr)


if __name__ == "__main__":
    main()
