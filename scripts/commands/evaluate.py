"""The `fusetape evaluate` command."""

import numpy as np
from absl.flags import FlagValues

from fusetape.scripts.preprocessing.targets import ClassificationTarget
from fusetape.scripts.report.scores import compute_evaluation, format_evaluation
from fusetape.scripts.run_directory import RunDirectory


def run_command(flags: FlagValues) -> None:
    """Prints the metrics of the run's model on the rows of --data that have a target value."""
    run_directory = RunDirectory(flags.run)
    preprocessor = run_directory.load_preprocessor()
    run_directory.check_builder(flags.model)
    target = preprocessor.target
    _, inputs, targets = preprocessor.read_data(flags, needs_target=True)

    is_labelled = ~np.isnan(targets)
    if not is_labelled.any():
        raise ValueError(
            f"No row of --data has a value for the target {target.name!r}. "
            "For unlabelled data, use fusetape predict."
        )
    if not is_labelled.all():
        print(f"Left out {np.sum(~is_labelled):,} of them, which have no target.")
    inputs = inputs[is_labelled]
    targets = targets[is_labelled]
    if isinstance(target, ClassificationTarget):
        unseen_count = np.sum(targets < 0)
        if unseen_count:
            print(f"{unseen_count:,} of them have a label that training did not see, and count as wrong.")

    predictions = target.predict(run_directory.load_predictor(flags.model), inputs, targets)
    print(format_evaluation(compute_evaluation(target, targets, predictions)))
