"""Batches from NumPy arrays. The arrays stay in place, and each call receives only row indices."""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from fusetape.kernels.types import Nest
from fusetape.kernels.xla import hardware
from fusetape.layers.introspection.fingerprints import compute_checksum, compute_fingerprint
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.loops.data import checks, chunks
from fusetape.loops.data.array_buffers import ArrayBundle, pack_structure
from fusetape.loops.data.chunks import Chunk, EpochLength, Feed
from fusetape.loops.data.run_state import RunState

# Larger data is streamed to a GPU instead of being copied whole, to leave device memory for the model.
MAX_DEVICE_BYTES = 2**29
# A streamed read releases its mapped pages after each region of the file that is this many chunks long.
_CHUNKS_PER_REGION = 8


class ArrayFeed(Feed):
    """A feed over arrays that are in memory or memory-mapped.

    Args:
        row_count: The rows in one pass. It defaults to the length of `arrays`.

    Attributes:
        tail_size: The rows in the partial last batch of a pass, or 0.
        compiled_tail_size: The tail size for which the program has a step. Any other tail is a separate
            chunk. This does not affect which rows a step receives.
        is_streamed: Whether batches are copied into buffers one chunk ahead, as a memory-mapped file
            requires. This does not affect which rows a step receives either.
        get_local_rows: On one of several workers, maps a batch size to the rows of a streamed batch to read.
    """

    def __init__(
        self,
        arrays: Nest,
        batch_size: int,
        shuffle: bool,
        epoch_length: EpochLength,
        row_count: int | None = None,
    ) -> None:
        super().__init__(epoch_length)
        self.bundle = ArrayBundle(arrays)
        self.row_count = row_count or checks.count_rows(arrays)
        self.batch_size = min(batch_size, self.row_count)
        self._shuffle = bool(shuffle)
        self._batches_per_pass = -(-self.row_count // self.batch_size)
        self.steps_per_epoch = epoch_length.steps or self._batches_per_pass
        self.tail_size = self.row_count % self.batch_size
        self.compiled_tail_size = self.tail_size
        total_bytes = sum(array.nbytes for array in self.bundle.arrays)
        exceeds_device_limit = hardware.uses_gpu() and total_bytes > MAX_DEVICE_BYTES
        self.is_streamed = exceeds_device_limit or any(map(checks.is_memory_mapped, self.bundle.arrays))
        self.get_local_rows: Callable[[int], slice] | None = None
        # The seed and index of the latest pass, and its row indices.
        self._cached_pass: tuple[tuple[int, int], np.ndarray] | None = None

    def compute_signature(self, saved_checksum: str | None) -> dict[str, object]:
        return {
            keys.ROW_COUNT: self.row_count,
            keys.BATCH_SIZE: self.batch_size,
            keys.SHUFFLE: self._shuffle,
            keys.DATA: compute_bundle_checksum(self.bundle),
        }

    def compute_cursor_key(self) -> str:
        """Returns a digest of the arrays and batching. It reads about one chunk of a larger array."""
        checksums = []
        for array in self.bundle.arrays:
            stride = 1 + array.nbytes // chunks.BYTES_PER_CHUNK
            checksums.append(compute_checksum(array[::stride]))
        return compute_fingerprint([self.row_count, self.batch_size, self._shuffle, *checksums])

    def get_example_chunk(self) -> Chunk:
        return self._create_chunk(np.zeros((1, self.batch_size), np.int32), ends_epoch=False, tail_size=0)

    def iter_chunks(self, run_state: RunState) -> Iterator[Chunk]:
        epoch_chunks = self._generate_chunks(run_state)
        if self.is_streamed:
            return chunks.prefetch_chunks(epoch_chunks)
        return epoch_chunks

    def get_multi_epoch_chunk(self, run_state: RunState, max_epochs: int) -> Chunk | None:
        epochs_per_chunk = chunks.get_max_steps_per_chunk(self.batch_size) // self._batches_per_pass
        epoch_count = min(max_epochs, chunks.MAX_EPOCHS_PER_CALL, epochs_per_chunk)
        if epoch_count < 2 or self.is_streamed or self.epoch_length.steps or self._has_uncompiled_tail:
            return None
        first_pass = run_state.initial_epoch + run_state.epoch
        passes = [self._get_pass_batches(run_state.seed, first_pass + index) for index in range(epoch_count)]
        return Chunk(
            self.bundle,
            np.concatenate(passes),
            ends_epoch=True,
            epoch_count=epoch_count,
            tail_size=self.tail_size,
            compiled_tail_size=self.compiled_tail_size,
        )

    @property
    def _has_uncompiled_tail(self) -> bool:
        return self.tail_size not in (0, self.compiled_tail_size)

    def _get_pass_batches(self, seed: int, pass_index: int) -> np.ndarray:
        """Returns the row indices of each batch of a pass. A partial batch is padded with unused zeros."""
        if self._cached_pass is None or self._cached_pass[0] != (seed, pass_index):
            row_indices = np.zeros(self._batches_per_pass * self.batch_size, np.int64)
            row_indices[: self.row_count] = self._get_row_order(seed, pass_index)
            self._cached_pass = ((seed, pass_index), row_indices.reshape(self._batches_per_pass, -1))
        return self._cached_pass[1]

    def _get_row_order(self, seed: int, pass_index: int) -> np.ndarray:
        """Returns the `row_count` row indices of a pass. A subclass may select other rows."""
        return self._create_permutation(self.row_count, seed, pass_index)

    def _create_permutation(self, count: int, seed: int, pass_index: int) -> np.ndarray:
        if not self._shuffle:
            return np.arange(count)
        return np.random.default_rng([seed, pass_index]).permutation(count)

    def _locate_next_batch(self, run_state: RunState) -> tuple[int, int]:
        """Returns the index of the pass that the next step reads, and the index of its batch in that pass."""
        if not self.epoch_length.continues_across_epochs:
            return run_state.initial_epoch + run_state.epoch, run_state.step_in_epoch
        consumed_batches = run_state.batch_offset + run_state.total_steps
        finished_passes, batch_index = divmod(consumed_batches, self._batches_per_pass)
        return run_state.get_shuffle_offset() + finished_passes, batch_index

    def _get_max_steps(self) -> int:
        if self.is_streamed:
            return chunks.get_chunk_capacity([array[: self.batch_size] for array in self.bundle.arrays])
        return chunks.get_max_steps_per_chunk(self.batch_size)

    def _generate_chunks(self, run_state: RunState) -> Iterator[Chunk]:
        pass_index, start = self._locate_next_batch(run_state)
        remaining_steps = self.epoch_length.count_remaining_steps(run_state) or self._batches_per_pass
        joins_passes = self.epoch_length.steps and self.epoch_length.pass_mode == "join"
        max_steps = self._get_max_steps()
        while remaining_steps:
            batches = self._get_pass_batches(run_state.seed, pass_index)
            stop = min(self._batches_per_pass, start + remaining_steps)
            if joins_passes:
                remaining_steps -= stop - start
            else:
                remaining_steps = 0
            tail_size = self.tail_size if stop == self._batches_per_pass else 0
            boundaries = {*range(start, stop, max_steps), stop}
            if tail_size and self._has_uncompiled_tail:
                boundaries.add(stop - 1)
            for chunk_start, chunk_stop in itertools.pairwise(sorted(boundaries)):
                row_indices = batches[chunk_start:chunk_stop]
                if chunk_stop == stop:
                    yield self._create_chunk(row_indices, ends_epoch=not remaining_steps, tail_size=tail_size)
                else:
                    yield self._create_chunk(row_indices, ends_epoch=False, tail_size=0)
            pass_index += 1
            start = 0

    def _create_chunk(self, row_indices: np.ndarray, ends_epoch: bool, tail_size: int) -> Chunk:
        bundle = self.bundle
        if tail_size and self._has_uncompiled_tail:
            tail_arrays = [array[row_indices[0, :tail_size]] for array in bundle.arrays]
            bundle = ArrayBundle(pack_structure(bundle.structure, tail_arrays))
            return Chunk(bundle, np.arange(tail_size)[None], ends_epoch, skip_xla=True)
        chunk = Chunk(
            bundle, row_indices, ends_epoch, tail_size=tail_size, compiled_tail_size=self.compiled_tail_size
        )
        return self._stream_chunk(chunk) if self.is_streamed else chunk

    def _stream_chunk(self, chunk: Chunk) -> Chunk:
        """Returns `chunk` with its examples copied into buffers. Rows that are not read use no memory."""
        buffers = chunks.allocate_chunk_buffers([array[: self.batch_size] for array in self.bundle.arrays])
        buffer_indices = np.arange(chunk.row_indices.size).reshape(chunk.row_indices.shape)

        def read_bundle(is_selected: np.ndarray) -> ArrayBundle:
            self._read_examples(chunk.row_indices.reshape(-1), buffers, buffer_indices[is_selected])
            return ArrayBundle(pack_structure(self.bundle.structure, buffers))

        is_local = np.full(buffer_indices.shape, self.get_local_rows is None)
        read_all_rows = None
        if self.get_local_rows is not None:
            is_local[:, self.get_local_rows(self.batch_size)] = True
            is_local[-1] |= chunk.tail_size > 0
            read_all_rows = functools.partial(read_bundle, ~is_local)
        return chunk._replace(
            bundle=read_bundle(is_local), row_indices=buffer_indices, read_all_rows=read_all_rows
        )

    def _read_examples(
        self, source_indices: np.ndarray, buffers: list[np.ndarray], buffer_indices: np.ndarray
    ) -> None:
        """Copies the example at `source_indices[i]` to row `i` of `buffers`, for each of `buffer_indices`."""
        # Read in file order, one region at a time: the kernel maps many pages around each page that is read.
        buffer_indices = buffer_indices[np.argsort(source_indices[buffer_indices])]
        region_bytes = _CHUNKS_PER_REGION * chunks.BYTES_PER_CHUNK
        for array, buffer in zip(self.bundle.arrays, buffers, strict=True):
            regions = source_indices[buffer_indices] * array[:1].nbytes // region_bytes
            region_starts = np.flatnonzero(np.diff(regions)) + 1
            for region_indices in np.split(buffer_indices, region_starts):
                buffer[region_indices] = array[source_indices[region_indices]]
                checks.release_mapped_pages(array)


def compute_bundle_checksum(bundle: ArrayBundle) -> str:
    """Returns one checksum of all the arrays in `bundle`."""
    return compute_fingerprint([_compute_blockwise_checksum(array) for array in bundle.arrays])


def _compute_blockwise_checksum(array: np.ndarray) -> str:
    """Hashes one block at a time, so that a strided or memory-mapped array is never fully in memory."""
    row_bytes = max(1, array[:1].nbytes)
    rows_per_block = max(1, chunks.BYTES_PER_CHUNK // row_bytes)
    block_checksums = []
    for start in range(0, len(array), rows_per_block):
        block_checksums.append(compute_checksum(array[start : start + rows_per_block]))
        checks.release_mapped_pages(array)
    return compute_fingerprint(block_checksums)
