"""Times implementations in alternating rounds, each in a separate process.

A machine's speed drifts, so only ratios of times from the same round are comparable. Requires Linux.

Example:
    with Benchmark(round_count=5) as benchmark:
        fused, baseline = benchmark.measure(
            Implementation(ops.create_dense_job, "gelu", fused=True),
            Implementation(ops.create_dense_job, "gelu", fused=False),
        )
    print(fused.compute_speedup(baseline))
"""

import collections
import contextlib
import dataclasses
import functools
import gc
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple, ParamSpec, Self
from unittest import mock

Job = Callable[[], Any]
Backend = Literal["tensorflow", "jax", "torch"]
_Parameters = ParamSpec("_Parameters")

# Lets the previous implementation's thread pool stop spinning.
_PAUSE_SECONDS = 0.05


class Implementation:
    """A call `factory(*args, **kwargs)` that a worker process makes to create the job to time.

    The call is pickled, so `factory` must be a module-level function. It is not timed.
    """

    def __init__(
        self, factory: Callable[_Parameters, Job], /, *args: _Parameters.args, **kwargs: _Parameters.kwargs
    ) -> None:
        self.create_job: Callable[[], Job] = functools.partial(factory, *args, **kwargs)
        self.backend: Backend = "tensorflow"

    def set_backend(self, backend: Backend) -> Self:
        """Sets the worker's `KERAS_BACKEND`, and returns `self`. Backends never share a worker."""
        self.backend = backend
        return self


@dataclasses.dataclass
class Result:
    """The measurements of one implementation."""

    warmup_seconds: float  # the first call, which includes tracing and compilation
    peak_memory_mb: float  # during the first call, above the resident memory before it
    round_seconds: list[float]
    return_value: float | None  # of the last call, such as a loss; None unless it is a float

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.round_seconds)

    def compute_speedup(self, baseline: "Result") -> float:
        """Returns the median, over rounds, of `baseline`'s time divided by this result's time."""
        pairs = zip(self.round_seconds, baseline.round_seconds, strict=True)
        return statistics.median(baseline_seconds / seconds for seconds, baseline_seconds in pairs)


class _CallResult(NamedTuple):
    seconds: float
    peak_memory_mb: float
    return_value: float | None


class Benchmark(contextlib.ExitStack):
    """A context manager that owns the worker processes, and kills them on exit.

    Successive measurements reuse the workers, to avoid repeating their imports.

    Args:
        round_count: Number of timed calls of each job after its warm-up call.
    """

    def __init__(self, round_count: int = 5) -> None:
        super().__init__()
        self._round_count = round_count
        self._workers: dict[tuple[Backend, int], Connection] = {}

    def measure(self, *implementations: Implementation) -> list[Result]:
        """Calls each job once as a warm-up, then once per round. Returns results in argument order."""
        workers = self._assign_workers(implementations)
        results = []
        for worker, implementation in zip(workers, implementations, strict=True):
            warmup = _call_worker(worker, implementation)
            results.append(Result(warmup.seconds, warmup.peak_memory_mb, [], warmup.return_value))
        for _ in range(self._round_count):
            for worker, result in zip(workers, results, strict=True):
                time.sleep(_PAUSE_SECONDS)
                call = _call_worker(worker)
                result.round_seconds.append(call.seconds)
                result.return_value = call.return_value
        return results

    def measure_by_name(self, implementations: Mapping[str, Implementation]) -> dict[str, Result]:
        """Like `measure`, but returns the results under the keys of `implementations`."""
        results = self.measure(*implementations.values())
        return dict(zip(implementations, results, strict=True))

    def _assign_workers(self, implementations: tuple[Implementation, ...]) -> list[Connection]:
        """Returns a distinct worker for each implementation, and starts those that do not exist yet."""
        assigned_counts: collections.Counter[Backend] = collections.Counter()
        workers = []
        for implementation in implementations:
            backend = implementation.backend
            key = (backend, assigned_counts[backend])
            assigned_counts[backend] += 1
            if key not in self._workers:
                self._workers[key] = self._start_worker(backend)
            workers.append(self._workers[key])
        return workers

    def _start_worker(self, backend: Backend) -> Connection:
        context = multiprocessing.get_context("spawn")
        connection, worker_connection = context.Pipe()
        process = context.Process(target=_run_worker, args=(worker_connection,), daemon=True)
        # The worker imports the main module, and with it possibly Keras, before `_run_worker` starts.
        with mock.patch.dict(os.environ, KERAS_BACKEND=backend, TF_CPP_MIN_LOG_LEVEL="3"):
            process.start()
        worker_connection.close()
        self.callback(connection.close)
        self.callback(process.join)
        self.callback(process.kill)
        return connection


def read_resident_memory_mb() -> float:
    return _read_process_status_mb("VmRSS")


def read_peak_memory_mb() -> float:
    """Returns the peak resident memory since the process started, or since `reset_peak_memory`."""
    return _read_process_status_mb("VmHWM")


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _read_process_status_mb(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    kilobytes = re.findall(rf"{field}:\s+(\d+)", status)[0]
    return int(kilobytes) / 1024


def _call_worker(worker: Connection, implementation: Implementation | None = None) -> _CallResult:
    """Times one call of the worker's job. If `implementation` is passed, its job replaces that job first."""
    worker.send(implementation)
    return worker.recv()


def _run_worker(connection: Connection) -> None:
    while True:
        implementation = connection.recv()
        if implementation is not None:
            job = implementation.create_job()
            gc.collect()
        reset_peak_memory()
        initial_memory_mb = read_resident_memory_mb()
        start_time = time.perf_counter()
        output = job()
        seconds = time.perf_counter() - start_time
        peak_memory_mb = max(0.0, read_peak_memory_mb() - initial_memory_mb)
        return_value = output if isinstance(output, float) else None
        connection.send(_CallResult(seconds, peak_memory_mb, return_value))
