"""A feed that batches a different subset of the examples for each member."""

import numpy as np

from fusetape.kernels.types import Nest
from fusetape.layers.introspection.fingerprints import compute_checksum
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.loops.data.array_feed import ArrayFeed
from fusetape.loops.data.chunks import EpochLength


class MembersFeed(ArrayFeed):
    """Each batch is the concatenation of the batches that the members would receive if they trained alone.

    Args:
        arrays: The data of all members.
        row_indices: The indices into `arrays` of each member's examples, of shape (members, examples).
        batch_size: The batch size of one member.
        shuffle: Whether to shuffle in each epoch. All members use the same permutation.
    """

    def __init__(self, arrays: Nest, row_indices: np.ndarray, batch_size: int, shuffle: bool) -> None:
        self._member_row_indices = row_indices
        super().__init__(arrays, len(row_indices) * batch_size, shuffle, EpochLength(), row_indices.size)

    def compute_signature(self, saved_checksum: str | None) -> dict[str, object]:
        signature = super().compute_signature(saved_checksum)
        indices_checksum = compute_checksum(self._member_row_indices)
        return signature | {keys.DATA: f"{signature[keys.DATA]}, rows {indices_checksum}"}

    def _get_row_order(self, seed: int, pass_index: int) -> np.ndarray:
        member_count, row_count = self._member_row_indices.shape
        member_batch_size = self.batch_size // member_count
        permutation = self._create_permutation(row_count, seed, pass_index)
        indices = self._member_row_indices[:, permutation]
        full_row_count = row_count // member_batch_size * member_batch_size
        full_batches, partial_batch = np.split(indices, [full_row_count], axis=1)
        full_batches = full_batches.reshape(member_count, -1, member_batch_size).swapaxes(0, 1)
        return np.concatenate([full_batches.ravel(), partial_batch.ravel()])
