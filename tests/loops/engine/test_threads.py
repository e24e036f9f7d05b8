"""Traces that overlap in time."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from fusetape import layers, loops
from fusetape.loops.engine.module_locks import lock_modules


def compute_gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


def test_a_trace_keeps_its_gradients_when_another_threads_trace_ends():
    first_has_started = threading.Event()
    second_has_started = threading.Event()

    def compute_high_derivative(x):
        function = lambda x: tf.concat([x, x * x], 0) ** 3  # noqa: E731
        for _ in range(3):
            function = lambda x, inner=function: compute_gradient(inner, x) ** 2  # noqa: E731
        return function(x)

    def wait_for_second(x):
        first_has_started.set()
        second_has_started.wait()
        return x

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(loops.Loop(wait_for_second).run_step, 1.0)
        first_has_started.wait()

        def differentiate_after_first(x):
            second_has_started.set()
            first.result()
            return compute_high_derivative(x)

        x = tf.constant([0.3, -0.2])
        actual = loops.Loop(differentiate_after_first).run_step(x)
    np.testing.assert_allclose(actual, compute_high_derivative(x), rtol=1e-4)


def test_a_second_thread_waits_for_a_module_but_not_for_another():
    shared = layers.Dense(1)
    order = []

    def append_when_locked(module, name):
        with lock_modules(layers.Sequential([module])):
            order.append(name)

    with ThreadPoolExecutor(2) as pool, lock_modules(shared), lock_modules(shared):
        pool.submit(append_when_locked, shared, "shared")
        pool.submit(append_when_locked, layers.Dense(1), "other").result()
        order.append("owner")
    assert order == ["other", "owner", "shared"]
