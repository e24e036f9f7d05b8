"""Jobs for the examples' native ops, and for the fastest formulation of each in three frameworks."""

import functools
import importlib
import time
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from harness import Job, read_resident_memory_mb
from settings import add_examples_to_path

from jobs import recurrences
from jobs.recurrences import Arrays, Formulation, Framework

CALL_COUNT = 20
OVERHEAD_STEP_COUNT = 200_000
_FORMULATIONS = {
    "selective_scan": recurrences.list_scan_formulations,
    "soft_dtw": recurrences.list_soft_dtw_formulations,
}


def create_native_job(example_name: str, shape: tuple[int, ...], parallel: bool = False) -> Job:
    """Runs the example's op forward and backward under XLA. Only the scan can be `parallel`."""
    op = _load_op(example_name, parallel)
    return _create_tensorflow_job([_differentiate_tensorflow(op)], example_name, shape)


def create_tensorflow_job(example_name: str, shape: tuple[int, ...]) -> Job:
    import tensorflow as tf

    def scan_slices(step: Any, carry: Arrays, inputs: Arrays, reverse: bool) -> Arrays:
        length = inputs[0].shape[0]
        _, examples = step(carry, tuple(x[0] for x in inputs))

        def run_iteration(count: tf.Tensor, carry: Arrays, outputs: Arrays) -> Arrays:
            index = length - 1 - count if reverse else count
            carry, values = step(carry, tuple(tf.gather(x, index) for x in inputs))
            return count + 1, carry, [array.write(index, y) for array, y in zip(outputs, values, strict=True)]

        arrays = [tf.TensorArray(y.dtype, length, element_shape=y.shape) for y in examples]
        *_, arrays = tf.while_loop(
            lambda count, *_: count < length, run_iteration, (0, carry, arrays), maximum_iterations=length
        )
        return tuple(array.stack() for array in arrays)

    framework = Framework(tf.experimental.numpy, scan_slices, _differentiate_tensorflow)
    return _create_tensorflow_job(_FORMULATIONS[example_name](framework), example_name, shape)


def create_jax_job(example_name: str, shape: tuple[int, ...]) -> Job:
    import jax

    def differentiate(function: Callable[..., Any]) -> Formulation:
        def run_both_passes(*arguments: Any) -> Arrays:
            output, compute_gradients = jax.vjp(function, *arguments[:-1])
            return output, *compute_gradients(arguments[-1])

        return run_both_passes

    def scan_slices(step: Any, carry: Arrays, inputs: Arrays, reverse: bool) -> Arrays:
        return jax.lax.scan(step, carry, inputs, reverse=reverse)[1]

    framework = Framework(jax.numpy, scan_slices, differentiate, jax.lax.associative_scan)
    arguments = list(map(jax.numpy.asarray, _generate_arguments(example_name, shape)))

    def run_function(function: Formulation) -> Arrays:
        return jax.block_until_ready(function(*arguments))

    formulations = _FORMULATIONS[example_name](framework)
    return _select_fastest([functools.partial(run_function, jax.jit(function)) for function in formulations])


def create_torch_job(example_name: str, shape: tuple[int, ...]) -> Job:
    import torch

    def differentiate(function: Callable[..., Any]) -> Formulation:
        def run_both_passes(*arguments: Any) -> Arrays:
            inputs = [x.detach().requires_grad_() for x in arguments[:-1]]
            output = function(*inputs)
            return output.detach(), *torch.autograd.grad(output, inputs, arguments[-1])

        return run_both_passes

    def scan_slices(step: Any, carry: Arrays, inputs: Arrays, reverse: bool) -> Arrays:
        direction = -1 if reverse else 1
        outputs = []
        for slices in list(zip(*map(torch.unbind, inputs), strict=True))[::direction]:
            carry, values = step(carry, slices)
            outputs.append(values)
        return tuple(map(torch.stack, zip(*outputs[::direction], strict=True)))

    arguments = list(map(torch.from_numpy, _generate_arguments(example_name, shape)))
    formulations = _FORMULATIONS[example_name](Framework(torch, scan_slices, differentiate))
    return _select_fastest([functools.partial(function, *arguments) for function in formulations])


def create_first_call_job(example_name: str, shape: tuple[int, ...]) -> Job:
    """Returns the seconds of an op's first eager call, which include importing Numba."""
    import tensorflow as tf

    op = _load_op(example_name)
    inputs = list(map(tf.identity, _generate_arguments(example_name, shape)[:-1]))

    def time_first_call() -> float:
        start_time = time.perf_counter()
        op(*inputs)
        return time.perf_counter() - start_time

    return time_first_call


def create_overhead_job(use_native_op: bool) -> Job:
    """Runs a loop whose step only increments a vector."""
    loop = _create_increment_loop(use_native_op, parallel=False)
    return lambda: loop.run(steps=OVERHEAD_STEP_COUNT, report_every=OVERHEAD_STEP_COUNT, verbose=0)


def create_stress_job() -> Job:
    """Returns the growth of resident memory in MB over a million parallel calls from two threads."""
    loops = [_create_increment_loop(use_native_op=True, parallel=True) for _ in range(2)]
    pool = ThreadPoolExecutor(2)

    def run_loops(step_count: int) -> float:
        list(pool.map(lambda loop: loop.run(steps=step_count, report_every=step_count, verbose=0), loops))
        return read_resident_memory_mb()

    initial_memory_mb = run_loops(100_000)
    return lambda: run_loops(500_000) - initial_memory_mb


def _increment(x: np.ndarray, y: np.ndarray) -> None:
    for index in range(len(x)):
        y[index] = x[index] + 1


def _create_increment_loop(use_native_op: bool, parallel: bool) -> Any:
    import tensorflow as tf

    from fusetape import kernels, loops

    counts = tf.Variable(np.zeros(8, "int64"))
    op = kernels.native_op(_increment, lambda x: x, parallel=parallel)

    def run_step() -> None:
        counts.assign(op(counts) if use_native_op else counts + 1)

    return loops.Loop(run_step, [counts])


def _load_op(example_name: str, parallel: bool = False) -> Callable[..., Any]:
    add_examples_to_path()
    example = importlib.import_module(example_name)
    return example.align if example_name == "soft_dtw" else example.create_scan(parallel)


def _generate_arguments(example_name: str, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Returns the inputs, and then the upstream gradient."""
    rng = np.random.default_rng(0)
    shapes = [shape, shape[2:]] if example_name == "soft_dtw" else [shape] * 3
    return [rng.random(array_shape, "float32") for array_shape in shapes]


def _differentiate_tensorflow(function: Callable[..., Any]) -> Formulation:
    import tensorflow as tf

    def run_both_passes(*arguments: tf.Tensor) -> Arrays:
        with tf.GradientTape() as tape:
            tape.watch(arguments[:-1])
            output = function(*arguments[:-1])
        return output, *tape.gradient(output, arguments[:-1], arguments[-1])

    return run_both_passes


def _create_tensorflow_job(
    formulations: Sequence[Formulation], example_name: str, shape: tuple[int, ...]
) -> Job:
    import tensorflow as tf

    from fusetape.loops.engine.compile_cache import create_cached_call

    arguments = list(map(tf.constant, _generate_arguments(example_name, shape)))

    def compile_formulation(formulation: Formulation) -> Job:
        """Calls it as a loop would. A tf.function's Python dispatch would take as long as a small op."""
        compiled = tf.function(lambda *xs: formulation(*xs), jit_compile=True, autograph=False)
        trace = tf.function(lambda *xs: compiled(*xs), autograph=False).get_concrete_function(*arguments)
        return functools.partial(create_cached_call(trace, True, True), *arguments)

    return _select_fastest(list(map(compile_formulation, formulations)))


def _select_fastest(calls: Sequence[Job]) -> Job:
    """Returns a job that repeats the fastest of `calls`, and returns a checksum of its results."""
    fastest_call = min(calls, key=lambda call: min(timeit.repeat(call, number=1, repeat=3)))
    checksum = float(sum(np.abs(np.asarray(result, "float64")).mean() for result in fastest_call()))

    def run_calls() -> float:
        for _ in range(CALL_COUNT):
            fastest_call()
        return checksum

    return run_calls
