"""Native ops against array programs, and their fixed costs."""

import math

from harness import Benchmark, Implementation
from jobs import native_ops
from tables import print_header, print_row

_SHAPES = {
    "selective_scan": [(32, 128, 64), (8, 1024, 128), (4, 4096, 16)],  # batch, time, channels
    "soft_dtw": [(32, 32, 64), (100, 100, 32), (256, 256, 16)],  # rows, columns, batch
}


def benchmark_native_ops() -> None:
    """Forward and backward passes of the examples' native ops, and speedups over each framework's fastest."""
    print_header("Op", "Shape", "Parallel", "ms", "TensorFlow XLA", "JAX", "PyTorch")
    with Benchmark(round_count=7) as benchmark:
        for name, shapes in _SHAPES.items():
            for shape in shapes:
                _compare_op(benchmark, name, shape)


def _compare_op(benchmark: Benchmark, name: str, shape: tuple[int, ...]) -> None:
    parallel_values = [False, True] if name == "selective_scan" else [False]
    measurements = benchmark.measure(
        *(Implementation(native_ops.create_native_job, name, shape, value) for value in parallel_values),
        Implementation(native_ops.create_tensorflow_job, name, shape),
        Implementation(native_ops.create_jax_job, name, shape).set_backend("jax"),
        Implementation(native_ops.create_torch_job, name, shape).set_backend("torch"),
    )
    checksums = [measurement.return_value or 0 for measurement in measurements]
    if not math.isclose(min(checksums), max(checksums), rel_tol=1e-4):
        raise ValueError(f"The checksums of {name} differ: {checksums}.")
    baselines = measurements[len(parallel_values) :]
    for parallel, result in zip(parallel_values, measurements, strict=False):
        milliseconds = 1e3 * result.median_seconds / native_ops.CALL_COUNT
        print_row(name, str(shape), str(parallel), milliseconds, *map(result.compute_speedup, baselines))


def benchmark_native_call() -> None:
    """The cost of one native call, of an op's first call with a warm cache, and of a million calls."""
    with Benchmark() as benchmark:
        native, plain = benchmark.measure(
            Implementation(native_ops.create_overhead_job, use_native_op=True),
            Implementation(native_ops.create_overhead_job, use_native_op=False),
        )
    microseconds = 1e6 * (native.median_seconds - plain.median_seconds) / native_ops.OVERHEAD_STEP_COUNT
    print(f"\nA native call adds {microseconds:.2f} µs to a step of a compiled loop.")

    for name, (shape, *_) in _SHAPES.items():
        for _ in range(2):  # the first process fills the cache
            with Benchmark(round_count=0) as benchmark:
                [result] = benchmark.measure(Implementation(native_ops.create_first_call_job, name, shape))
        print(f"With a warm cache, the first call of {name} takes {result.return_value:.2f} s.")

    with Benchmark(round_count=0) as benchmark:
        [result] = benchmark.measure(Implementation(native_ops.create_stress_job))
    print(
        f"A million parallel calls take {result.warmup_seconds:.1f} s and add {result.return_value:.1f} MB."
    )
