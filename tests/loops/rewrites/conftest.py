from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from fusetape.kernels.xla.tracing import iter_node_defs
from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.options import EngineOptions
from fusetape.loops.engine.trace_cache import TraceCache
from fusetape.loops.engine.tracer import Tracer
from fusetape.loops.rewrites.check_registry import CheckRegistry, create_ok_status


class RewrittenFunction:
    """A function after the rewrite pipeline, compiled with XLA."""

    def __init__(self, function, *inputs, seed=0, fallback_ops=()):
        compiler = Compiler(Tracer((), seed), TraceCache({}), EngineOptions(jit_compile=True))
        self.check_registry = CheckRegistry()
        self.function = function
        self.inputs = [tf.convert_to_tensor(x) for x in inputs]
        rewritten = compiler.rewrite_trace(
            compiler.trace_function(lambda *xs: function(*xs), *self.inputs), self.check_registry
        )
        assert rewritten.fallback_ops == list(fallback_ops)
        self.compiled = tf.function(
            lambda *xs: rewritten(xs, create_ok_status()), jit_compile=rewritten.is_compiled, autograph=False
        )

    def __call__(self, *inputs):
        """Returns the flat outputs, and the message of the first failed check or None."""
        tensors = [tf.convert_to_tensor(x) for x in inputs] or self.inputs
        outputs, check_status = self.compiled(*tensors)
        return [y.numpy() for y in outputs], self.check_registry.describe_status(check_status.numpy())

    @property
    def op_types(self):
        """The op types in the rewritten graph."""
        graph = self.compiled.get_concrete_function(*self.inputs).graph
        counts = Counter(node.op for node in iter_node_defs(graph))
        return set(counts - Counter(XlaOptimizationBarrier=1))  # `create_ok_status` adds one barrier

    def get_optimized_hlo(self):
        return self.compiled.experimental_get_compiler_ir(*self.inputs)("optimized_hlo")

    def assert_matches_eager(self, atol=1e-4):
        """Asserts that no check fails and that the outputs match eager execution, and returns `self`."""
        outputs, failure = self()
        assert failure is None
        expected_outputs = tf.nest.flatten(self.function(*self.inputs))
        for actual, expected in zip(outputs, expected_outputs, strict=True):
            np.testing.assert_allclose(actual, expected, atol=atol, rtol=1e-4, strict=True)
        return self


@pytest.fixture(scope="session")
def rewrite_function():
    """The `RewrittenFunction` class."""
    return RewrittenFunction


@pytest.fixture(scope="session")
def with_gradients():
    """A decorator that makes a function also return the gradients of sum(sin(output)) for its inputs."""

    def add_gradients(function):
        def compute_with_gradients(*inputs):
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                y = function(*inputs)
                loss = tf.reduce_sum(tf.sin(y))
            return y, *map(tf.convert_to_tensor, tape.gradient(loss, inputs))

        return compute_with_gradients

    return add_gradients


@pytest.fixture(scope="session")
def normal():
    """A function that returns a float32 array of normal samples, seeded by its shape."""

    def sample_normal(*shape):
        return np.random.default_rng(shape).normal(size=shape).astype("float32") / 2

    return sample_normal
