"""Ranks hyperparameter trials on the validation split or by cross-validation, never on the test split."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl.flags import FlagValues

from fusetape import loops
from fusetape.loops.population.ranking import format_table
from fusetape.scripts import run_format
from fusetape.scripts.flag_format import format_flag
from fusetape.scripts.preprocessing.pipeline import PreparedData
from fusetape.scripts.training.ensemble import EnsembleTrainer, Member, choose_monitored_metric
from fusetape.scripts.training.hyperparameters import Hyperparameters

Metrics = dict[str, float]


class Split(NamedTuple):
    """The examples on which one model of a trial is trained, stopped early, and scored."""

    training_indices: np.ndarray
    validation_indices: np.ndarray
    scoring_indices: np.ndarray


class HyperparameterSearch:
    """Trains a model for each trial and split. The constructor builds them all, to reject errors early."""

    def __init__(self, flags: FlagValues, data: PreparedData, trials: Sequence[Hyperparameters]) -> None:
        self._data = data
        self._trials = trials
        self._monitored_metric = choose_monitored_metric(flags, data)
        self._splits = create_splits(flags, data)

        groups: dict[object, list[Member]] = {}
        for trial in trials:
            members = groups.setdefault(trial.population_key, [])
            for split_index, split in enumerate(self._splits):
                members.append(Member(trial, split_index, split.training_indices, split.validation_indices))
        self._groups = [(members, EnsembleTrainer(flags, data, members)) for members in groups.values()]

    def run_trials(self, checkpoint_dir: Path) -> tuple[Hyperparameters, list[dict[str, Any]]]:
        """Trains all trials, and prints their ranking.

        Returns:
            The best trial, and the ranking. Each of its rows has the flags that vary and a trial's mean
            metrics. Trials that diverged come last.

        Raises:
            ValueError: Every trial diverged.
        """
        mean_metrics = {}
        for trial, split_metrics in self._train_and_score(checkpoint_dir).items():
            if len(split_metrics) == len(self._splits):
                mean_metrics[trial] = self._average_metrics(split_metrics)
        if not mean_metrics:
            raise ValueError("Every trial of the search diverged. Lower --learning_rate.")

        ranked_trials = sorted(mean_metrics, key=lambda trial: self._get_sort_key(mean_metrics[trial]))
        diverged_trials = [trial for trial in self._trials if trial not in mean_metrics]
        varied_flags = _find_varied_flags(self._trials)
        ranking = []
        for trial in ranked_trials + diverged_trials:
            flag_values = trial.to_flag_values()
            row: dict[str, Any] = {name: flag_values[name] for name in varied_flags}
            row |= mean_metrics.get(trial, {run_format.FAILURE: run_format.FAILURE_DIVERGED})
            ranking.append(row)
        self._print_ranking(ranking, varied_flags)
        return ranked_trials[0], ranking

    def _train_and_score(self, checkpoint_dir: Path) -> dict[Hyperparameters, list[Metrics]]:
        """Returns the metrics of each trial on each split where its model did not fail."""
        metrics: dict[Hyperparameters, list[Metrics]] = {trial: [] for trial in self._trials}
        for group_index, (members, ensemble) in enumerate(self._groups):
            population = loops.Population(ensemble.trainers)
            group_checkpoint_dir = checkpoint_dir / f"{run_format.SEARCH_DIRECTORY_PREFIX}{group_index}"
            try:
                ensemble.fit_population(population, group_checkpoint_dir)
            except ValueError:
                # `Population.fit` raises if all members fail, but another group may still succeed.
                if len(population.failures) < len(members):
                    raise
            for member_index, member in enumerate(members):
                if member_index not in population.failures:
                    indices = self._splits[member.seed_index].scoring_indices
                    trainer = ensemble.trainers[member_index]
                    metrics[member.hyperparameters].append(self._compute_metrics(trainer, indices))
        return metrics

    def _compute_metrics(self, trainer: loops.Trainer, indices: np.ndarray) -> Metrics:
        """Scores predictions. The loss of `trainer.evaluate` would include each trial's regularization."""
        target = self._data.preprocessor.target
        targets = self._data.targets[indices]
        predictions = target.predict(trainer.predict, self._data.inputs[indices], targets)
        return target.compute_metrics(targets, predictions)

    def _average_metrics(self, split_metrics: Sequence[Metrics]) -> Metrics:
        """Returns the mean of each metric that all splits have, and the spread of the monitored one."""
        means = {}
        for name in split_metrics[0]:
            if all(name in metrics for metrics in split_metrics):
                means[name] = float(np.mean([metrics[name] for metrics in split_metrics]))
        if len(split_metrics) > 1:
            monitored_values = [metrics[self._monitored_metric] for metrics in split_metrics]
            key = self._monitored_metric + run_format.STANDARD_DEVIATION_SUFFIX
            means[key] = float(np.std(monitored_values, ddof=1))
        return means

    def _get_sort_key(self, metrics: Metrics) -> tuple[float, float]:
        """Returns a key that sorts the best trial first, with ties broken by the loss."""
        sign = -1 if self._monitored_metric == "accuracy" else 1
        return sign * metrics[self._monitored_metric], metrics["loss"]

    def _print_ranking(self, ranking: list[dict[str, Any]], varied_flags: list[str]) -> None:
        method = "on the validation rows"
        if len(self._splits) > 1:
            method = f"over {len(self._splits)} folds"
        print(f"Ranked by {self._monitored_metric}, {method}:\n{format_table(ranking)}")
        if varied_flags:
            print("Chose", *(format_flag(name, ranking[0][name]) for name in varied_flags), flush=True)


def create_splits(flags: FlagValues, data: PreparedData) -> list[Split]:
    """Returns a split for each of --folds, or else one split that is scored on the validation examples."""
    if flags.folds is not None:
        return _create_folds(flags, data)
    if not data.validation_indices.size:
        raise ValueError(
            "A search requires validation data, but --validation_split is 0. Increase it, or pass --folds."
        )
    return [Split(data.training_indices, data.validation_indices, data.validation_indices)]


def _create_folds(flags: FlagValues, data: PreparedData) -> list[Split]:
    """Returns cross-validation splits with equal training sizes, as one `Population` requires."""
    indices = data.non_test_indices
    validation_size = len(data.validation_indices) if flags.early_stopping else 0
    largest_fold_size = math.ceil(len(indices) / flags.folds)
    remainder_size = len(indices) - largest_fold_size
    if len(indices) < flags.folds or remainder_size - validation_size < 2:
        raise ValueError(f"{len(indices)} non-test rows are too few for --folds={flags.folds}. Reduce it.")

    splits = []
    for fold in np.array_split(np.arange(len(indices)), flags.folds):
        # The examples outside the fold, starting after its end and wrapping around.
        remainder = np.roll(indices, -fold[-1] - 1)[:remainder_size]
        splits.append(Split(remainder[validation_size:], remainder[:validation_size], indices[fold]))
    return splits


def _find_varied_flags(trials: Sequence[Hyperparameters]) -> list[str]:
    """Returns the names of the flags whose values differ among `trials`."""
    trial_values = [trial.to_flag_values() for trial in trials]
    names = []
    for name in trial_values[0]:
        if len({flag_values[name] for flag_values in trial_values}) > 1:
            names.append(name)
    return names
