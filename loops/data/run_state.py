"""The counters, totals and history of a run."""

import dataclasses
from typing import Any, Self

import numpy as np

from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.layers.saving import migrations

Logs = dict[str, Any]


@dataclasses.dataclass
class RunState:
    """Everything besides its variables that a run needs in order to resume exactly."""

    seed: int
    # The epochs of earlier runs of the same Loop, so that a second run shuffles differently.
    initial_epoch: int
    epoch: int = 0
    step_in_epoch: int = 0  # within the current epoch
    total_steps: int = 0
    epoch_row_count: int = 0  # processed in the current epoch
    epoch_totals: list[float] | None = None  # of each scalar over those rows
    is_stopped: bool = False
    history: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    # For each name in the history, the epochs without a value, such as those that skip validation.
    missing_epochs: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    # The steps of earlier runs of the same Loop, so that a second run samples different rows.
    initial_step: int = 0
    # The step count of each batch shape, from which the compile policy decides whether to use XLA.
    shape_step_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    # `DataCursors` sets these two if earlier runs that were counted in steps have read the same data.
    batch_offset: int = 0  # the batches that those runs consumed
    shuffle_offset: int | None = None  # the initial step of the first, so that a pass keeps its order

    def get_shuffle_offset(self) -> int:
        """Returns the number that, with the seed and the pass, selects the order of a counted run's data."""
        return self.initial_step if self.shuffle_offset is None else self.shuffle_offset

    def to_json(self) -> dict[str, Any]:
        """Returns the fields under their checkpoint keys."""
        history = {name: np.asarray(values).tolist() for name, values in self.history.items()}
        return {
            keys.RUN_SEED: self.seed,
            keys.RUN_INITIAL_EPOCH: self.initial_epoch,
            keys.RUN_EPOCH: self.epoch,
            keys.RUN_STEP_IN_EPOCH: self.step_in_epoch,
            keys.RUN_TOTAL_STEPS: self.total_steps,
            keys.RUN_EPOCH_ROW_COUNT: self.epoch_row_count,
            keys.RUN_EPOCH_TOTALS: self.epoch_totals,
            keys.RUN_IS_STOPPED: self.is_stopped,
            keys.RUN_HISTORY: history,
            keys.RUN_MISSING_EPOCHS: self.missing_epochs,
            keys.RUN_INITIAL_STEP: self.initial_step,
            keys.RUN_SHAPE_COUNTS: self.shape_step_counts,
            keys.RUN_BATCH_OFFSET: self.batch_offset,
            keys.RUN_SHUFFLE_OFFSET: self.shuffle_offset,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Returns the state that `to_json` of this or an earlier release serialized."""
        content = migrations.migrate_run_state(content)
        history = {}
        for name, values in content[keys.RUN_HISTORY].items():
            history[name] = [np.array(value) if isinstance(value, list) else value for value in values]
        return cls(
            content[keys.RUN_SEED],
            content[keys.RUN_INITIAL_EPOCH],
            content[keys.RUN_EPOCH],
            content[keys.RUN_STEP_IN_EPOCH],
            content[keys.RUN_TOTAL_STEPS],
            content[keys.RUN_EPOCH_ROW_COUNT],
            content[keys.RUN_EPOCH_TOTALS],
            content[keys.RUN_IS_STOPPED],
            history,
            content[keys.RUN_MISSING_EPOCHS],
            content[keys.RUN_INITIAL_STEP],
            content[keys.RUN_SHAPE_COUNTS],
            content[keys.RUN_BATCH_OFFSET],
            content[keys.RUN_SHUFFLE_OFFSET],
        )

    def record_epoch(self, logs: Logs) -> None:
        """Appends one epoch's values to the history."""
        epoch_counts = (
            len(values) + len(self.missing_epochs.get(name, ())) for name, values in self.history.items()
        )
        epoch_index = max(epoch_counts, default=0)
        for name in self.history.keys() - logs.keys():
            self.missing_epochs.setdefault(name, []).append(epoch_index)
        for name, value in logs.items():
            if epoch_index and name not in self.history:
                self.missing_epochs[name] = list(range(epoch_index))
            self.history.setdefault(name, []).append(value)

    def get_logs_by_epoch(self) -> list[Logs]:
        """Returns the history as one dict of values for each finished epoch."""
        logs: list[Logs] = [{} for _ in range(self.epoch)]
        for name, values in self.history.items():
            missing_epochs = set(self.missing_epochs.get(name, ()))
            epochs = (epoch for epoch in range(self.epoch) if epoch not in missing_epochs)
            for epoch, value in zip(epochs, values, strict=False):
                logs[epoch][name] = value
        return logs
