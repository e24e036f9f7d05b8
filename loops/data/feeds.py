"""Selects the feed class for a user's data."""

from typing import TypeAlias

from fusetape.kernels.types import Nest
from fusetape.loops.data import checks
from fusetape.loops.data.array_feed import ArrayFeed
from fusetape.loops.data.chunks import DataCheck, EpochLength, Feed, PassMode
from fusetape.loops.data.sample_feed import Sample, SampleFeed, is_sampled
from fusetape.loops.data.stream_feed import Stream, StreamFeed, is_stream

Data: TypeAlias = Nest | Stream | Sample | None

ONE_PASS = EpochLength()
_DEFAULT_BATCH_SIZE = 32


def create_feed(
    data: Data, batch_size: int | None, shuffle: bool, check: DataCheck, epoch_length: EpochLength = ONE_PASS
) -> Feed:
    """Returns a feed over `data`, which passes every row to `check` before a step receives it.

    Raises:
        ValueError: `batch_size` or `epoch_length` does not apply to this type of data.
    """
    if is_stream(data):
        if batch_size is not None:
            raise ValueError(
                "A Dataset or generator is already batched, so `batch_size` must be None. "
                f"Received: batch_size={batch_size}."
            )
        return StreamFeed(data, shuffle, check, epoch_length)
    if is_sampled(data):
        if epoch_length.total_steps is None or batch_size is not None:
            raise ValueError(
                "A run without data, or with `Sample` data, requires `steps`, and accepts neither `epochs` "
                f"nor `batch_size`. Received: steps={epoch_length.total_steps}, batch_size={batch_size}."
            )
        return SampleFeed(data, check, epoch_length)
    arrays = checks.to_arrays(data)
    if batch_size is None:
        batch_size = _DEFAULT_BATCH_SIZE
    batch_size = checks.validate_integer("batch_size", batch_size, 1)
    feed = ArrayFeed(arrays, batch_size, shuffle, epoch_length)
    check(arrays)
    return feed


def create_epoch_length(name: str, steps: int | None, pass_mode: PassMode = "join") -> EpochLength:
    """Returns the length that the argument `name`, such as `steps_per_epoch`, selects. None is one pass."""
    if steps is None:
        return ONE_PASS
    return EpochLength(checks.validate_integer(name, steps, 1), pass_mode=pass_mode)
