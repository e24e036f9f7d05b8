"""Feeds for steps without data, and for steps whose rows are sampled inside the compiled call."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from fusetape.kernels.types import Nest
from fusetape.layers.core.inputs import map_arrays
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.loops.data import checks, chunks
from fusetape.loops.data.array_buffers import ArrayBundle
from fusetape.loops.data.array_feed import compute_bundle_checksum
from fusetape.loops.data.chunks import Chunk, DataCheck, EpochLength, Feed
from fusetape.loops.data.run_state import RunState
from fusetape.loops.rewrites.random.hashed_random import sample_integers

# A step's row of `Chunk.row_indices` starts with a random key: the seed and the step, as two int32 words
# each. The row count of each source follows.
_KEY_WORDS = 4


@dataclasses.dataclass
class Sample:
    """A data source from which each step samples `batch_size` rows, uniformly and with replacement.

    Pass one, or a tuple or dict of them, as the `data` of `Loop.run` together with `steps`. Each is sampled
    independently, so their lengths and batch sizes may differ.

    Args:
        data: An array, or a tuple or dict of arrays of equal length, whose rows are sampled together.
        batch_size: The number of rows that each step receives.

    Example:
        >>> import numpy as np
        >>> import tensorflow as tf
        >>> from fusetape import loops
        >>> loop = loops.Loop(lambda x: {"batch_sum": tf.reduce_sum(x)})
        >>> loop.run(loops.Sample(np.ones(100), batch_size=8), steps=4, verbose=0)
        {'batch_sum': [8.0]}
    """

    data: Nest
    batch_size: int = 32


def is_sampled(data: Nest) -> bool:
    """Returns whether `data` is None, or a structure that contains a `Sample`."""
    if data is None:
        return True
    leaves: list[object] = []
    map_arrays(leaves.append, data)
    return any(isinstance(leaf, Sample) for leaf in leaves)


class SampleFeed(Feed):
    """A feed over `Sample` data. A step's rows depend only on the seed and on the Loop's step count."""

    def __init__(self, samples: Nest, check: DataCheck, epoch_length: EpochLength) -> None:
        super().__init__(epoch_length)
        self._row_counts: list[int] = []  # by source index
        sample_specs: list[tuple[int, int]] = []

        def register_sample(sample: object) -> Nest:
            if not isinstance(sample, Sample):
                raise TypeError(
                    "If one source in `data` is a `Sample`, every source must be one. "
                    f"Received: a {type(sample).__name__}."
                )
            sample_arrays = checks.to_arrays(sample.data)
            batch_size = checks.validate_integer("batch_size", sample.batch_size, 1)
            source_index = len(self._row_counts)
            for _ in checks.iter_named_arrays(sample_arrays):
                sample_specs.append((source_index, batch_size))
            self._row_counts.append(checks.count_rows(sample_arrays))
            return sample_arrays

        arrays = map_arrays(register_sample, samples)
        check(arrays)
        self._bundle = ArrayBundle(arrays)
        self._sample_specs = tuple(sample_specs)
        self._max_steps = chunks.get_max_steps_per_chunk(_KEY_WORDS + len(self._row_counts))

    def compute_signature(self, saved_checksum: str | None) -> dict[str, object]:
        return {
            keys.ROW_COUNT: self._row_counts,
            keys.BATCH_SIZE: [batch_size for _, batch_size in self._sample_specs],
            keys.DATA: compute_bundle_checksum(self._bundle),
        }

    def get_example_chunk(self) -> Chunk:
        return self._create_chunk(seed=0, first_step=0, step_count=1, ends_epoch=False)

    def iter_chunks(self, run_state: RunState) -> Iterator[Chunk]:
        first_step = run_state.initial_step + run_state.total_steps
        end_step = first_step + (self.epoch_length.count_remaining_steps(run_state) or 0)
        for start in range(first_step, end_step, self._max_steps):
            stop = min(start + self._max_steps, end_step)
            yield self._create_chunk(run_state.seed, start, stop - start, ends_epoch=stop == end_step)

    def get_multi_epoch_chunk(self, run_state: RunState, max_epochs: int) -> Chunk | None:
        steps_per_epoch = self.epoch_length.steps or 1
        remaining_steps = (self.epoch_length.total_steps or 0) - run_state.total_steps
        available_epochs = min(self._max_steps, remaining_steps) // steps_per_epoch
        epoch_count = min(max_epochs, chunks.MAX_EPOCHS_PER_CALL, available_epochs)
        if epoch_count < 2 or run_state.total_steps % steps_per_epoch:
            return None
        first_step = run_state.initial_step + run_state.total_steps
        chunk = self._create_chunk(run_state.seed, first_step, epoch_count * steps_per_epoch, ends_epoch=True)
        return chunk._replace(epoch_count=epoch_count)

    def _create_chunk(self, seed: int, first_step: int, step_count: int, ends_epoch: bool) -> Chunk:
        seeds = np.full(step_count, seed, "<i8")
        steps = np.arange(first_step, first_step + step_count, dtype="<i8")
        key_words = np.stack([seeds, steps], axis=1).view("<i4")
        row_counts = np.tile(np.array(self._row_counts, np.int32), (step_count, 1))
        step_words = np.hstack([key_words, row_counts])
        return Chunk(self._bundle, step_words, ends_epoch, sample_specs=self._sample_specs)


def sample_row_indices(step_words: tf.Tensor, sample_specs: Sequence[tuple[int, int]]) -> list[tf.Tensor]:
    """Returns the row indices of one step for each array, inside a program.

    Args:
        step_words: The step's row of `Chunk.row_indices`.
        sample_specs: `Chunk.sample_specs`.
    """
    indices_by_source = {}
    for source_index, batch_size in dict(sample_specs).items():
        key = tf.concat([step_words[:_KEY_WORDS], [source_index]], 0)
        row_count = step_words[_KEY_WORDS + source_index]
        indices_by_source[source_index] = sample_integers([batch_size], key, tf.constant(0), row_count)
    return [indices_by_source[source_index] for source_index, _ in sample_specs]
