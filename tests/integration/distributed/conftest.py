"""The files named `*_cases.py` need a process of their own, which `test_strategies.py` starts.

With TF_CONFIG that process is a worker. Without it, it has three logical CPUs.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from fusetape.layers.introspection import tracking
from fusetape.loops.sharding.sharded_trace import ShardedTrace

IS_CASE_PROCESS = "FUSETAPE_TEST_STRATEGY" in os.environ
STRATEGIES = {}

if IS_CASE_PROCESS:
    if "TF_CONFIG" in os.environ:
        STRATEGIES["workers"] = tf.distribute.MultiWorkerMirroredStrategy()
    else:
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
        STRATEGIES["two"] = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        STRATEGIES["three"] = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"])

    @pytest.fixture(autouse=True, scope="session")
    def _isolate_kernel_cache():
        """Keeps the cache of the parent process, so that each native kernel is compiled once."""


@pytest.fixture
def strategies():
    return list(STRATEGIES.values())


@pytest.fixture
def strategy(strategies):
    """The workers, or three local replicas."""
    return strategies[-1]


@pytest.fixture
def worker_index():
    return json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {}).get("index", 0)


@pytest.fixture
def assert_same_weights():
    """A function that compares every local copy of a model's weights with those of a reference."""

    def compare_weights(model, reference, atol=1e-5):
        for weight, expected in zip(
            tracking.get_weights(model), tracking.get_weights(reference), strict=True
        ):
            variable = tracking.get_tf_variable(weight)
            for copy in getattr(variable, "values", [variable]):
                np.testing.assert_allclose(
                    copy.numpy(), expected.numpy(), rtol=0, atol=atol, err_msg=copy.name
                )

    return compare_weights


@pytest.fixture
def get_sharded_trace(monkeypatch):
    """A function that returns the plan of the step that was last emitted for a replica."""
    traces = []
    emit_replica = ShardedTrace.emit_replica
    monkeypatch.setattr(
        ShardedTrace, "emit_replica", lambda *args: traces.append(args[0]) or emit_replica(*args)
    )
    return lambda: traces[-1]


@pytest.fixture
def shared_directory(request, tmp_path):
    """A directory that all workers of a test see."""
    return Path(os.environ.get("FUSETAPE_TEST_SHARED_DIRECTORY", tmp_path)) / request.node.name
