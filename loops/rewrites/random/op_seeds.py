"""Distinguishes the op seeds that users pass as `seed=` from those that TensorFlow assigns.

Under `tf.random.set_seed`, TensorFlow numbers the unseeded random ops of each graph 0, 1, 2, and so on.
While a step is traced, `AUTOMATIC_SEED_PATCH` makes it count from `FIRST_AUTOMATIC_SEED`, a value that users
are unlikely to pass.
"""

import tensorflow as tf

from fusetape.kernels import context
from fusetape.kernels.xla import private
from fusetape.kernels.xla.patches import SharedPatch

FIRST_AUTOMATIC_SEED = 0x7A3C_0000
_MAX_AUTOMATIC_COUNT = 2**16


def is_automatic(op_seed: int) -> bool:
    """Returns whether TensorFlow assigned `op_seed` under `AUTOMATIC_SEED_PATCH`."""
    return 0 <= op_seed - FIRST_AUTOMATIC_SEED < _MAX_AUTOMATIC_COUNT


def may_be_automatic(op_seed: int, graph: tf.Graph) -> bool:
    """Returns whether TensorFlow may have assigned `op_seed` in `graph`, traced without the patch."""
    # TensorFlow stores an op seed of 0 as the largest int32 if the global seed is also 0.
    return op_seed % tf.int32.max < private.count_automatic_seeds(graph) < FIRST_AUTOMATIC_SEED


def _get_first_seed() -> int:
    return FIRST_AUTOMATIC_SEED if context.get_context().is_in_step else 0


AUTOMATIC_SEED_PATCH = SharedPatch(
    apply=lambda: private.set_first_automatic_seed(_get_first_seed),
    revert=lambda: private.set_first_automatic_seed(None),
)
