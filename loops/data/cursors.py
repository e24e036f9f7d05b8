"""Lets a run that is counted in steps continue in its data where the previous such run ended."""

import dataclasses
import weakref
from collections.abc import Hashable, Iterator

from fusetape.loops.data.array_feed import ArrayFeed
from fusetape.loops.data.chunks import Feed
from fusetape.loops.data.run_state import RunState
from fusetape.loops.data.stream_feed import StreamFeed

# A program that passes new data to each run would otherwise grow without bound.
_MAX_CURSORS = 1024
# An open iterator keeps its source and buffers alive. Older sources are read again from their start.
_MAX_OPEN_ITERATORS = 4


@dataclasses.dataclass
class Cursor:
    """The offsets of `RunState` for the next run on one source of data.

    Attributes:
        source: The stream, whose `id` is part of the key and is valid only while it is alive.
        feed: The stream's latest feed, with its open iterator.
    """

    batch_offset: int = 0
    shuffle_offset: int | None = None
    source: weakref.ref[object] | None = None
    feed: StreamFeed | None = None

    def update(self, run_state: RunState) -> None:
        """Records the offsets at which a run ended."""
        self.batch_offset = run_state.batch_offset + run_state.total_steps
        self.shuffle_offset = run_state.get_shuffle_offset()


class DataCursors:
    """The cursors of one Loop. Arrays are identified by content, and a Dataset or PyDataset by object."""

    def __init__(self) -> None:
        self._cursors: dict[Hashable, Cursor] = {}  # least recently used first

    def seek(self, feed: Feed, run_state: RunState, is_checkpointed: bool) -> Cursor:
        """Moves a new run to the end of the previous one on the same data.

        Args:
            feed: The new run's feed.
            run_state: The new run's state, whose offsets are set.
            is_checkpointed: Whether a checkpoint may replace `run_state`. The feed then opens its source
                again, as it does when another process resumes the run.

        Returns:
            The cursor to update when the run ends.
        """
        key = _compute_key(feed)
        if key is None:
            return Cursor()
        cursor = self._cursors.pop(key, Cursor())
        if isinstance(feed, StreamFeed):
            if cursor.source is None or cursor.source() is not feed.source:
                cursor = Cursor(source=weakref.ref(feed.source))
            if cursor.feed is not None and not is_checkpointed:
                feed.reuse_iterator(cursor.feed, cursor.batch_offset)
            cursor.feed = feed
        self._cursors[key] = cursor
        self._evict_oldest()
        run_state.batch_offset = cursor.batch_offset
        run_state.shuffle_offset = cursor.shuffle_offset
        return cursor

    def _evict_oldest(self) -> None:
        if len(self._cursors) > _MAX_CURSORS:
            del self._cursors[next(iter(self._cursors))]
        open_cursors = [cursor for cursor in self._cursors.values() if cursor.feed is not None]
        for cursor in open_cursors[:-_MAX_OPEN_ITERATORS]:
            cursor.feed = None


def _compute_key(feed: Feed) -> Hashable | None:
    """Returns None if no cursor is needed: a generator keeps its position, and `Sample` has no order."""
    if feed.epoch_length.total_steps is None:
        return None
    if isinstance(feed, ArrayFeed):
        return feed.compute_cursor_key()
    if isinstance(feed, StreamFeed) and not isinstance(feed.source, Iterator):
        return feed.get_cursor_key()
    return None
