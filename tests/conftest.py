import fnmatch
import gc
import importlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # xdist runs one worker per core
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # so that the eager reference is the same on every CPU
# Most tests spend their time in LLVM, on programs that then run for a moment. `make test-slow` runs the
# examples and the conformance test with XLA's default flags.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
)

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape.kernels.activations import registry
from fusetape.kernels.native.builtin import launch

INTEGRATION_DIRECTORY = Path(__file__).parent / "integration"

# Tracing allocates millions of objects. At the default threshold, collection takes 20% of the time.
gc.freeze()
gc.set_threshold(100_000)

# A shell starts a background job with SIGINT ignored, and some tests interrupt a run.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests of the slow tier, which plain `pytest` deselects."""
    for item in items:
        if _is_slow(item):
            item.add_marker(pytest.mark.slow)


def _is_slow(item):
    marker = item.get_closest_marker("fast_cases")
    if marker is not None:
        return not any(fnmatch.fnmatchcase(item.callspec.id, pattern) for pattern in marker.args)
    return item.path.is_relative_to(INTEGRATION_DIRECTORY) and not item.get_closest_marker("fast")


@pytest.fixture(autouse=True)
def _reset_global_state():
    keras.utils.set_random_seed(0)
    yield
    registry.registered_activations.clear()


@pytest.fixture(autouse=True, scope="session")
def _isolate_kernel_cache(tmp_path_factory):
    os.environ["FUSETAPE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def _split_kernels_into_tasks():
    """With the one intra-op thread of a test process, every built-in kernel would have a single task."""
    with mock.patch.object(launch, "get_thread_count", return_value=2):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["eager", "graph", "xla"])
def execution_mode(request):
    """A decorator that runs a function eagerly, as a graph, or under XLA."""
    if request.param == "eager":
        return lambda function: function
    return lambda function: tf.function(function, jit_compile=request.param == "xla", autograph=False)


@pytest.fixture(params=["keras", "tf_keras"])
def keras_variant(request):
    """Each Keras package as `.keras`, with fusetape's layers for it as `.fusetape_layers`."""
    module_name = request.param
    if os.environ.get("TF_USE_LEGACY_KERAS") == "1":
        if request.param == "keras":
            pytest.skip("layers.keras is bound to tf-keras")
        module_name = "keras"
    return SimpleNamespace(
        name=request.param,
        keras=importlib.import_module(request.param),
        fusetape_layers=importlib.import_module(f"fusetape.layers.{module_name}"),
    )


@pytest.fixture
def classification_data(rng):
    """100 examples with 6 features, and labels in 3 classes that a small model can learn."""
    x = rng.normal(size=(100, 6)).astype("float32")
    return x, x[:, :3].argmax(1)


@pytest.fixture
def run_python(tmp_path):
    """A function that runs source code in a subprocess in `tmp_path`, and returns the completed process."""

    def run_program(code, **environment):
        (tmp_path / "program.py").write_text(textwrap.dedent(code))
        process = subprocess.run(
            [sys.executable, "program.py"],
            capture_output=True,
            cwd=tmp_path,
            env=os.environ | environment,
            text=True,
            timeout=300,
        )
        assert process.returncode == 0, process.stderr[-3000:]
        return process

    return run_program


@pytest.fixture(scope="session")
def mnist_path():
    path = os.environ.get("FUSETAPE_MNIST")
    if path:
        return path
    reason = "FUSETAPE_MNIST is not set to the path of MNIST's .npz file"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
