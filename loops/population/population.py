"""`Population`: trains many Trainers of one architecture in one vectorized program."""

import copy
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from fusetape.kernels.types import Nest
from fusetape.layers.ensemble import Ensemble
from fusetape.loops import plots
from fusetape.loops.callbacks import Callback, Resumable, TensorBoard
from fusetape.loops.data import checks
from fusetape.loops.data.run_state import Logs
from fusetape.loops.data.stream_feed import is_stream
from fusetape.loops.engine.distribution import check_no_strategy
from fusetape.loops.population import preflight, ranking
from fusetape.loops.population.grouping import Grouping, Task
from fusetape.loops.population.job import DataSplit, FitJob
from fusetape.loops.population.members import Member, check_no_shared_state
from fusetape.loops.progress import Progress
from fusetape.loops.reporting import validate_callbacks
from fusetape.loops.runner import DirectoryPath, History
from fusetape.loops.trainer.feeds import Batch
from fusetape.loops.trainer.trainer import Trainer

logger = logging.getLogger(__name__)

MemberRows = Sequence[Sequence[int] | np.ndarray] | None
MemberCallbacks = Sequence[Callback] | Callable[[int], Sequence[Callback]]

_DEFAULT_BATCH_SIZE = 32


class Population:
    """Trains Trainers of one architecture, its members, in one vectorized, compiled program.

    Members may differ in seed, learning rate and schedule, weight decay, dropout, regularizers and examples.
    They remain ordinary Trainers: each can predict, be saved and continue training by itself.

    Args:
        trainers: The members. No two may share an optimizer or a trainable weight.

    Attributes:
        trainers: The members, as a list.
        failures: By member index, why a member failed in the latest `fit`: it diverged, or a runtime check
            failed.
        callbacks: Each member's callbacks in the latest `fit`.

    Raises:
        TypeError: An item of `trainers` is not a Trainer.
        ValueError: `trainers` is empty, or a distribution strategy is in use.

    Example:
        >>> import keras, numpy as np
        >>> from fusetape import layers, loops
        >>> def create_trainer(learning_rate):
        ...     return loops.Trainer(layers.Dense(1), "mse", keras.optimizers.SGD(learning_rate), seed=0)
        >>> x = np.linspace(-1, 1, 64, dtype="float32")[:, None]
        >>> population = loops.Population([create_trainer(0.001), create_trainer(0.1)])
        >>> histories = population.fit(x, 3 * x, epochs=10, verbose=0)
        >>> [row["member"] for row in population.ranking()]
        [1, 0]
        >>> tuple(population.mean()(x).shape)
        (64, 1)
    """

    def __init__(self, trainers: Iterable[Trainer]) -> None:
        # Pickles store the names of these attributes.
        self.trainers = list(trainers)
        if not self.trainers:
            raise ValueError("trainers is empty, but a Population needs at least one Trainer.")
        for index, trainer in enumerate(self.trainers):
            if not isinstance(trainer, Trainer):
                raise TypeError(f"trainers[{index}] must be a Trainer. Received: {trainer!r}.")
            check_no_strategy(trainer.model, "A Population")
        self.failures: dict[int, str] = {}
        self.callbacks: list[list[Callback]] = [[] for _ in self.trainers]
        self._grouping = Grouping([])

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_grouping": Grouping([])}

    @property
    def histories(self) -> list[History]:
        """The history of each member's latest `fit`."""
        return [trainer.history for trainer in self.trainers]

    def fit(
        self,
        x: Nest,
        y: Nest,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool = True,
        validation_data: Nest = None,
        sample_weight: Nest = None,
        callbacks: MemberCallbacks = (),
        checkpoint_dir: DirectoryPath = None,
        verbose: int = 1,
        *,
        rows: MemberRows = None,
        validation_rows: MemberRows = None,
        allow_changes: bool = False,
    ) -> list[History]:
        """Trains every member as `Trainer.fit` would.

        A member that diverges or fails a runtime check stops and is listed in `failures`. The others
        continue. The arguments are validated for all members before any of them trains.

        Args:
            x: The inputs: an array, or a tuple or dict of arrays, in memory or memory-mapped.
            y: The targets, also as arrays.
            epochs: The number of further epochs. With `checkpoint_dir`, the run's total.
            batch_size: The batch size of each member, 32 by default.
            shuffle: Whether to shuffle the examples in each epoch. Members that train together use the
                order of the first of them.
            validation_data: `(x, y)` or `(x, y, sample_weight)`, on which all members are evaluated after
                each epoch.
            sample_weight: The weight of each example in the loss.
            callbacks: Called with each member's `Report` after each epoch. Each member gets a copy of a
                stateful callback, such as `EarlyStopping`, and a separate `TensorBoard` directory. This may
                also be a function that maps a member's index to its callbacks.
            checkpoint_dir: The directory in which the run is saved, and from which the same call resumes.
            verbose: 0 for no output, 1 for a progress bar, 2 for a line after every epoch.
            rows: For each member, its training examples, as indices into `x` or a boolean mask. By default,
                all examples except its `validation_rows`.
            validation_rows: For each member, its validation examples, as indices into `x` or a boolean
                mask. It cannot be combined with `validation_data`.
            allow_changes: As for `Loop.run`. The members must keep their seeds and their groups.

        Returns:
            The history of each member.

        Raises:
            TypeError: The data is not arrays, or `validation_data` is not a pair or a triple.
            ValueError: An argument or the data is invalid, the members differ in architecture or share
                state, `checkpoint_dir` holds a different run, or every member failed.
        """
        if batch_size is None:
            batch_size = _DEFAULT_BATCH_SIZE
        batch_size = checks.validate_integer("batch_size", batch_size, 1)
        data = _convert_to_arrays(x, y, sample_weight)
        training, validation = self._create_splits(data, validation_data, rows, validation_rows, batch_size)
        members = self._build_members(training)
        self._check_data(members, training, validation)
        if members != self._grouping.members:  # this is the first call, or a Trainer has been mutated
            self._grouping = Grouping(members)
        if validation is not None:
            test_batch_size = self.trainers[0].choose_test_batch_size(validation.data.x, batch_size)
            validation = validation._replace(batch_size=test_batch_size or batch_size)
        user_callbacks = [_create_member_callbacks(callbacks, member.index) for member in members]
        all_callbacks = [
            [*member.trainer.updater.get_callbacks(), *user_callbacks[member.index]] for member in members
        ]
        epochs = checks.validate_integer("epochs", epochs, 0)
        directory = None if checkpoint_dir is None else Path(checkpoint_dir)
        job = FitJob(
            training,
            validation,
            epochs,
            shuffle,
            all_callbacks,
            directory,
            failures={},
            allow_changes=allow_changes,
        )
        tasks = self._grouping.plan_tasks(job)

        # These are assigned after the checks, so that a rejected call keeps those of the previous call.
        self.failures = job.failures
        self.callbacks = user_callbacks
        self._run_tasks(tasks, job, verbose)
        if len(self.failures) == len(members):
            raise ValueError(f"Every member failed. Member 0: {self.failures[0]}")
        for index, cause in sorted(self.failures.items()):
            logger.warning("Member %d has stopped. %s", index, cause)
        return self.histories

    def ranking(self, by: str | None = None, mode: str = "auto") -> list[dict[str, object]]:
        """Ranks the members by a value of the epoch whose weights they kept.

        Args:
            by: A name in the histories. By default "val_loss", or "loss" without validation.
            mode: "min" if lower is better, "max" if higher is, or "auto" to infer it as `EarlyStopping` does.

        Returns:
            One dict per member, best first. It holds the index under "member", the hyperparameters that
            differ between members, "epoch", and the scalars of that epoch. A failed member comes last, with
            NaN for those scalars and the cause under "failure".

        Raises:
            ValueError: No history contains `by`, or `mode` cannot be inferred.
        """
        return ranking.rank_members(self.trainers, self.callbacks, self.failures, by, mode)

    def summary(
        self, by: str | None = None, mode: str = "auto", print_fn: Callable[[str], None] = print
    ) -> None:
        """Prints the result of `ranking` as a table.

        Args:
            by: As for `ranking`.
            mode: As for `ranking`.
            print_fn: Called once with the whole table.

        Raises:
            ValueError: As for `ranking`.
        """
        print_fn(ranking.format_table(self.ranking(by, mode)))

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves a plot of the learning curves of all members.

        Args:
            path: The image file to write, such as "curves.png".
        """
        plots.plot_histories(self.histories, path)

    def mean(self) -> Ensemble:
        """Creates an ensemble of the members that have not failed.

        Returns:
            A layer that averages the outputs of their models. It shares their weights.

        Raises:
            ValueError: Every member failed.
        """
        if len(self.failures) == len(self.trainers):
            raise ValueError(f"Every member failed, so there is no mean. Member 0: {self.failures[0]}")
        models = [trainer.model for index, trainer in enumerate(self.trainers) if index not in self.failures]
        return Ensemble(models)

    def _create_splits(
        self,
        data: Batch,
        validation_data: Nest,
        rows: MemberRows,
        validation_rows: MemberRows,
        batch_size: int,
    ) -> tuple[DataSplit, DataSplit | None]:
        """Returns the training and validation splits for the arguments of `fit`."""
        row_count = checks.count_rows(data)
        validation = None
        if validation_data is not None:
            if validation_rows is not None:
                raise ValueError("Pass validation_data or validation_rows, not both.")
            if not isinstance(validation_data, list | tuple) or len(validation_data) not in (2, 3):
                raise TypeError("validation_data must be (x, y) or (x, y, sample_weight).")
            arrays = _convert_to_arrays(*validation_data)
            validation = DataSplit(arrays, self._select_all_rows(checks.count_rows(arrays)), batch_size)
        elif validation_rows is not None:
            validation_indices = self._validate_rows("validation_rows", validation_rows, row_count)
            validation = DataSplit(data, validation_indices, batch_size)
            if rows is None:
                rows = [np.delete(np.arange(row_count), indices) for indices in validation_indices]
        if rows is None:
            training_indices = self._select_all_rows(row_count)
        else:
            training_indices = self._validate_rows("rows", rows, row_count)
        return DataSplit(data, training_indices, batch_size), validation

    def _select_all_rows(self, row_count: int) -> list[np.ndarray]:
        return [np.arange(row_count)] * len(self.trainers)

    def _validate_rows(
        self, name: str, rows: Sequence[Sequence[int] | np.ndarray], row_count: int
    ) -> list[np.ndarray]:
        """Returns the argument `name` as an array of row indices for each member."""
        if len(rows) != len(self.trainers):
            raise ValueError(
                f"{name} must have one entry for each of the {len(self.trainers)} members. "
                f"Received: {len(rows)} entries."
            )
        return [
            checks.validate_row_indices(f"{name}[{index}]", member_rows, row_count)
            for index, member_rows in enumerate(rows)
        ]

    def _build_members(self, training: DataSplit) -> list[Member]:
        """Builds the models, and checks that they have one architecture and share no state."""
        for trainer in self.trainers:
            trainer.build(training.data.x, training.batch_size)
        members = [Member.get_or_create_member(index, trainer) for index, trainer in enumerate(self.trainers)]
        check_no_shared_state(members)
        for member in members:
            member.check_same_architecture(members[0])
        return members

    def _check_data(self, members: list[Member], training: DataSplit, validation: DataSplit | None) -> None:
        self.trainers[0].check_data(training.data)
        if validation is not None and validation.data is not training.data:
            try:
                self.trainers[0].check_data(validation.data)
            except ValueError as error:
                raise ValueError(f"In validation_data: {error}") from None
        preflight.check_finite(members, training)
        if validation is not None:
            preflight.check_finite(members, validation)

    def _run_tasks(self, tasks: list[Task], job: FitJob, verbose: int) -> None:
        """Trains `tasks` under one progress display, whose unit is one epoch of one member."""
        member_count = len(self.trainers)
        # A set, because the members of a group that falls back to sequential training start twice.
        started_members: set[Member] = set()
        group_size = 0

        def show_progress(epoch: float, logs: Logs | None) -> None:
            finished_count = len(started_members) - group_size
            member_range = f"{finished_count + 1}-{len(started_members)}"
            label = f"Members {member_range} of {member_count}, epoch {int(epoch)}/{job.epochs}"
            progress.show_progress(label, finished_count * job.epochs + group_size * epoch, logs)

        with Progress(member_count * job.epochs, verbose) as progress:
            for group in self._grouping.run_tasks(tasks, job._replace(show_progress=show_progress)):
                started_members.update(group)
                group_size = len(group)


def _convert_to_arrays(x: Nest, y: Nest, sample_weight: Nest = None) -> Batch:
    if is_stream(x) or y is None:
        raise TypeError(
            "A Population trains on arrays x and y, in memory or memory-mapped. "
            f"Received: x of type {type(x).__name__}, y of type {type(y).__name__}."
        )
    batch: Batch = checks.to_arrays(Batch(x, y, sample_weight))
    return batch


def _create_member_callbacks(callbacks: MemberCallbacks, member_index: int) -> list[Callback]:
    """Returns one member's callbacks for the `callbacks` argument of `fit`."""
    if callable(callbacks):
        return validate_callbacks(callbacks(member_index))

    def copy_if_stateful(callback: Callback) -> Callback:
        if isinstance(callback, TensorBoard):
            return TensorBoard(Path(callback.log_dir, f"member_{member_index}"), callback.update_freq)
        if isinstance(callback, Resumable):
            return copy.deepcopy(callback)
        return callback

    return [copy_if_stateful(callback) for callback in validate_callbacks(callbacks)]
