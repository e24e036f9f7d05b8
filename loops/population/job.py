"""The validated arguments of one call of `Population.fit`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fusetape.kernels.types import Nest
from fusetape.loops.callbacks import Callback
from fusetape.loops.data.run_state import Logs
from fusetape.loops.population.members import Member, create_batch_spec
from fusetape.loops.trainer.feeds import Batch


class DataSplit(NamedTuple):
    """The training or validation data of all members.

    Attributes:
        data: The arrays that all members share.
        row_indices: For each member, the indices into `data` of its examples.
        batch_size: The batch size of one member.
    """

    data: Batch
    row_indices: Sequence[np.ndarray]
    batch_size: int

    def get_batch_specs(self, member: Member) -> list[Nest]:
        """Returns the TensorSpecs of the member's first batch, then those of a partial last batch, if any."""
        row_count = len(self.row_indices[member.index])
        batch_sizes = (min(row_count, self.batch_size), row_count % self.batch_size)
        return [create_batch_spec(self.data, batch_size) for batch_size in batch_sizes if batch_size]


class FitJob(NamedTuple):
    """The arguments of one call of `Population.fit`, and the failures that it collects.

    Attributes:
        callbacks: For each member, its optimizer's callbacks and then the user's.
        failures: The cause of each failure so far, by member index.
        show_progress: Receives the number of epochs that the current group has done, which may be
            fractional, and the logs if an epoch has just ended.
    """

    training: DataSplit
    validation: DataSplit | None
    epochs: int
    shuffle: bool
    callbacks: Sequence[Sequence[Callback]]
    checkpoint_dir: Path | None
    failures: dict[int, str]
    allow_changes: bool = False
    show_progress: Callable[[float, Logs | None], None] = lambda epoch, logs: None

    def get_first_batch_spec(self, member: Member) -> Nest:
        """Returns the TensorSpecs of the member's first training batch."""
        return self.training.get_batch_specs(member)[0]

    def get_group_directory(self, first_member: Member) -> Path | None:
        """Returns the checkpoint directory of the group that starts with `first_member`."""
        if self.checkpoint_dir is None:
            return None
        return self.checkpoint_dir / f"member_{first_member.index}"
