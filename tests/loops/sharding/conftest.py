"""Runs the replicas of a sharded function one after another on one device.

`tests/integration/distributed` runs whole steps on real replicas.
"""

import collections
import itertools

import numpy as np
import pytest
import tensorflow as tf

from fusetape.kernels.graph.blocks import build_block
from fusetape.kernels.graph.interpreter import Interpreter
from fusetape.loops.sharding.layouts import Sharded
from fusetape.loops.sharding.sharded_trace import Replica, ShardedTrace


class SimulatedGroup:
    """Returns what the other replicas sent in their latest run. Each pass makes one more exchange right."""

    def __init__(self, size, position, messages):
        self.size = size
        self.call_counts = collections.Counter()
        self._position = position
        self._messages = messages
        self._op_indices = itertools.count()

    def all_gather(self, words):
        op_index = next(self._op_indices)

        def exchange_words(array):
            self.call_counts[op_index] += 1
            key = op_index, self.call_counts[op_index]
            self._messages[key, self._position] = array.tobytes()
            rows = [self._messages.get((key, other), array.tobytes()) for other in range(self.size)]
            return np.stack([np.frombuffer(row, array.dtype) for row in rows])

        return tf.ensure_shape(
            tf.numpy_function(exchange_words, [words], words.dtype), [self.size, *words.shape]
        )

    def all_reduce(self, vector):
        return tf.reduce_sum(self.all_gather(vector), 0)


def create_replica_call(sharded, group, position, inputs):
    """Returns a function that runs one replica on its shards of `inputs`, on TensorFlow's own kernels."""
    trace = sharded.emit_replica(Replica(group, position, is_first_local=True))
    block = build_block(trace.graph, inlines_jit_calls=True)
    pairs = zip(inputs, sharded.input_layouts, strict=True)
    shards = [x[layout.get_slice(position)] if isinstance(layout, Sharded) else x for x, layout in pairs]
    function = tf.function(
        lambda *shards: Interpreter().run_block(block, [*shards, *trace.captured_inputs]), autograph=False
    ).get_concrete_function(*shards)

    def run_replica():
        group.call_counts.clear()
        return function(*shards)

    return run_replica


@pytest.fixture(scope="session")
def check_sharding():
    """A function that compares every replica's outputs with those of one device, and returns the plan."""

    def compare_replicas(function, *inputs, replica_count=3):
        inputs = list(map(tf.constant, inputs))
        trace = tf.function(lambda *xs: function(*xs), autograph=False).get_concrete_function(*inputs)
        sharded = ShardedTrace(trace, replica_count, use_xla=True, variables=[])
        messages = {}
        calls = [
            create_replica_call(sharded, SimulatedGroup(replica_count, position, messages), position, inputs)
            for position in range(replica_count)
        ]
        previous_messages = None
        while messages != previous_messages:
            previous_messages = dict(messages)
            results = [call() for call in calls]
        expected_outputs = tf.nest.flatten(trace(*inputs))
        for outputs in results:
            for actual, expected in zip(outputs, expected_outputs, strict=True):
                assert actual.dtype == expected.dtype
                actual, expected = (np.asarray(tensor, np.float64) for tensor in (actual, expected))
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
        return sharded

    return compare_replicas
