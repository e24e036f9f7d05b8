"""Many models trained together in a `Population`."""

import dataclasses
import statistics

from harness import Benchmark, Implementation
from jobs import baselines, interfaces, populations
from jobs.workloads import WORKLOADS, sample_workload
from tables import print_header, print_row

_MEMBER_COUNT = 16


def benchmark_populations() -> None:
    """Sixteen members with different seeds and learning rates, against a vmapped JAX scan."""
    workloads = [WORKLOADS["digits"], WORKLOADS["tabular"]]
    workloads += [sample_workload(seed, max_width=96, max_batch_size=256) for seed in range(3000, 3006)]
    print_header("Model", "µs per member step", "Speedup over JAX", "Speedup over sequential Trainers")
    speedups = []
    with Benchmark(round_count=3) as benchmark:
        for workload in workloads:
            workload = dataclasses.replace(
                workload, steps_per_epoch=min(500, workload.steps_per_epoch), epochs=2
            )
            population, jax_scan, single_trainer = benchmark.measure(
                Implementation(populations.create_population_job, workload, _MEMBER_COUNT),
                Implementation(baselines.create_jax_job, workload, _MEMBER_COUNT).set_backend("jax"),
                Implementation(interfaces.create_trainer_job, workload),
            )
            speedups.append(population.compute_speedup(jax_scan))
            print_row(
                workload,
                population.median_seconds / workload.step_count / _MEMBER_COUNT * 1e6,
                speedups[-1],
                _MEMBER_COUNT * population.compute_speedup(single_trainer),
            )
    print_row("Geometric mean", "", statistics.geometric_mean(speedups), "")


def benchmark_sweep() -> None:
    """32 members on the bundled digits, from model creation to the end of training."""
    implementations = {
        "as a Population": Implementation(populations.create_sweep_job, use_population=True),
        "sequential": Implementation(populations.create_sweep_job, use_population=False),
    }
    print_header("Training", "Seconds", "Best accuracy")
    with Benchmark(round_count=0) as benchmark:
        for name, result in benchmark.measure_by_name(implementations).items():
            print_row(name, result.warmup_seconds, f"{result.return_value:.3f}")
