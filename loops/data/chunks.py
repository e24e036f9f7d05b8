"""The interface between data and programs: a feed yields chunks, each with the batches of many steps."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from fusetape.kernels.types import Nest
from fusetape.loops.data.array_buffers import ArrayBundle, allocate_aligned
from fusetape.loops.data.run_state import RunState

MAX_EPOCHS_PER_CALL = 256
BYTES_PER_CHUNK = 2**24
_ROWS_PER_CHUNK = 2**16

# Receives every row before a step does, and raises if one is invalid.
DataCheck = Callable[[Nest], None]
PassMode = Literal["join", "cut", "restart", "once"]


class Chunk(NamedTuple):
    """Consecutive steps of one batch size.

    Attributes:
        bundle: The arrays that hold the rows.
        row_indices: Shape (steps, batch size). Step i trains on the rows `row_indices[i]` of `bundle`.
        ends_epoch: Whether the last step ends an epoch.
        epoch_count: The number of epochs, of equally many steps, that the chunk spans.
        tail_size: If not 0, the last step of each epoch uses only this many of its rows.
        compiled_tail_size: The size of the partial batch for which the program has a step, even if unused.
        sample_specs: For `Sample` data, the source index and batch size of each array. The program then
            samples the rows of step i itself, from the seed in `row_indices[i]`.
        skip_xla: Whether the shape is too rare to be worth compiling.
        varying_shapes: If the examples of a stream have differed in shape, up to the batch after this chunk,
            the shape of each array with those dimensions unknown.
        read_all_rows: If `bundle` has only one worker's rows of each full batch, a function that returns it
            with all of them.
    """

    bundle: ArrayBundle
    row_indices: np.ndarray
    ends_epoch: bool
    epoch_count: int = 1
    tail_size: int = 0
    compiled_tail_size: int = 0
    sample_specs: tuple[tuple[int, int], ...] | None = None
    skip_xla: bool = False
    varying_shapes: list[tf.TensorShape] | None = None
    read_all_rows: Callable[[], ArrayBundle] | None = None


class EpochLength(NamedTuple):
    """Defines where epochs end. By default, an epoch is one pass over the data.

    Attributes:
        steps: The number of steps in an epoch.
        total_steps: The length of a run that is counted in steps. Its epochs are the intervals of reports.
        pass_mode: With `steps`, "join" concatenates the passes over the data, "cut" also ends an epoch at
            the end of a pass, "restart" begins a new pass in each epoch, and "once" makes a single pass.
    """

    steps: int | None = None
    total_steps: int | None = None
    pass_mode: PassMode = "join"

    @property
    def continues_across_epochs(self) -> bool:
        """Whether an epoch starts with the batch after the last one of the previous epoch."""
        return self.steps is not None and self.pass_mode != "restart"

    def count_remaining_steps(self, run_state: RunState) -> int | None:
        """Returns the steps left in the current epoch, or None if the epoch is one pass over the data."""
        if self.steps is None:
            return None
        if self.total_steps is None:
            return self.steps - run_state.step_in_epoch
        steps_until_report = self.steps - run_state.total_steps % self.steps
        return min(steps_until_report, self.total_steps - run_state.total_steps)


class Feed:
    """A source of chunks.

    Attributes:
        steps_per_epoch: None if it is unknown.
    """

    def __init__(self, epoch_length: EpochLength) -> None:
        self.epoch_length = epoch_length
        self.steps_per_epoch = epoch_length.steps

    def compute_signature(self, saved_checksum: str | None) -> dict[str, object]:
        """Returns the entries of a run's signature that identify the data, by checkpoint key.

        Args:
            saved_checksum: The data's entry in the checkpoint that the run resumes from, if any.
        """
        raise NotImplementedError

    def get_example_chunk(self) -> Chunk:
        """Returns a chunk of the usual shape, with which to build the model and trace the step."""
        raise NotImplementedError

    def iter_chunks(self, run_state: RunState) -> Iterator[Chunk]:
        """Yields the remaining chunks of the current epoch."""
        raise NotImplementedError

    def get_multi_epoch_chunk(self, run_state: RunState, max_epochs: int) -> Chunk | None:
        """Returns a chunk of 2 to `max_epochs` whole epochs, or None if the epochs cannot be combined."""
        return None


def get_max_steps_per_chunk(batch_size: int) -> int:
    """Returns the upper bound on the steps in any chunk of `batch_size`."""
    return max(1, _ROWS_PER_CHUNK // batch_size)


def get_chunk_capacity(batch: list[np.ndarray]) -> int:
    """Returns how many batches of the size of `batch` fit in a streamed chunk."""
    batch_bytes = max(1, sum(array.nbytes for array in batch))
    max_steps = get_max_steps_per_chunk(len(batch[0]))
    return max(1, min(max_steps, BYTES_PER_CHUNK // batch_bytes))


def allocate_chunk_buffers(batch: list[np.ndarray]) -> list[np.ndarray]:
    """Returns a buffer of full capacity for each array of `batch`, so that all chunks have one shape."""
    capacity = get_chunk_capacity(batch)
    return [allocate_aligned((capacity * len(array), *array.shape[1:]), array.dtype) for array in batch]


def prefetch_chunks(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Yields `chunks`, and reads the next one on a background thread while the caller trains."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, chunks, None)
        while (chunk := future.result()) is not None:
            future = executor.submit(next, chunks, None)
            yield chunk
