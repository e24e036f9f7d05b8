"""`Trainer.fit` against every baseline, on multilayer perceptrons."""

from pathlib import Path

from chart import plot_relative_times
from harness import Benchmark, Implementation, Result
from jobs import baselines, interfaces, ops
from jobs.workloads import TINY_WORKLOAD, WORKLOADS, Workload, sample_workload
from settings import SEED, remove_skipped
from tables import print_header, print_row, print_speedup_summary


def benchmark_training() -> None:
    """Trainer.fit against every baseline, on the named workloads."""
    print_header(
        "Workload",
        "Implementation",
        "µs per step",
        "Trainer's speedup",
        "Compilation, s",
        "Peak memory, MB",
        "Final loss",
    )
    speedups: dict[str, dict[str, float]] = {}
    with Benchmark(round_count=3) as benchmark:
        for workload_name, workload in WORKLOADS.items():
            if workload.use_bfloat16 and "bf16" not in Path("/proc/cpuinfo").read_text():
                continue  # emulated bfloat16 is slower than float32
            results = _measure_all_implementations(benchmark, workload)
            speedups[workload_name] = {}
            for name, result in results.items():
                speedup = results["Trainer"].compute_speedup(result)
                speedups[workload_name][name] = speedup
                compile_seconds = max(0, result.warmup_seconds - result.median_seconds)
                print_row(
                    workload_name,
                    name,
                    workload.format_step_microseconds(result.median_seconds),
                    speedup,
                    f"{compile_seconds:.1f}",
                    f"{result.peak_memory_mb:,.0f}",
                    result.return_value,
                )
        plot_relative_times(speedups, Path("build/speed.png"))
        for workload_name in ("large", "large-bf16"):
            if workload_name in speedups:
                _print_matmul_utilization(benchmark, workload_name)


def benchmark_random_models() -> None:
    """Trainer.fit against the fastest baseline, on models sampled from FUSETAPE_SEED."""
    offset = 10 * SEED
    tiny_workloads = [TINY_WORKLOAD]
    tiny_workloads += [sample_workload(seed + offset, 32, max_batch_size=32) for seed in range(3000, 3002)]
    workloads_by_width = {
        512: tiny_workloads + [sample_workload(seed + offset, 512) for seed in range(1000, 1010)],
        2048: [sample_workload(seed + offset, 2048) for seed in range(2000, 2003)],
    }
    with Benchmark(round_count=3) as benchmark:
        for max_width, workloads in workloads_by_width.items():
            print_header(f"Model, widths up to {max_width}", "µs per step", "Speedup", "Fastest baseline")
            speedups = []
            for workload in workloads:
                results = _measure_all_implementations(benchmark, workload)
                trainer = results.pop("Trainer")
                speedup, baseline_name = min(
                    (trainer.compute_speedup(result), name) for name, result in results.items()
                )
                speedups.append(speedup)
                print_row(
                    workload,
                    workload.format_step_microseconds(trainer.median_seconds),
                    speedup,
                    baseline_name,
                )
            print_speedup_summary(speedups)


def benchmark_thread_count() -> None:
    """Trainer.fit on small models, with all threads against one thread."""
    workloads = [TINY_WORKLOAD]
    workloads += [sample_workload(seed + 10 * SEED, 64, max_batch_size=128) for seed in range(4000, 4005)]
    print_header("Model", "µs per step", "Speedup over one thread")
    with Benchmark(round_count=9) as benchmark:
        for workload in workloads:
            result, baseline = benchmark.measure(
                Implementation(interfaces.create_trainer_job, workload),
                Implementation(interfaces.create_single_thread_job, workload),
            )
            microseconds = workload.format_step_microseconds(result.median_seconds)
            print_row(workload, microseconds, result.compute_speedup(baseline))


def _measure_all_implementations(benchmark: Benchmark, workload: Workload) -> dict[str, Result]:
    create_keras_job = baselines.create_model_fit_job
    baseline_implementations = {
        "Keras": Implementation(create_keras_job, workload, "keras"),
        "Keras tuned": Implementation(create_keras_job, workload, "keras", tuned=True),
        "tf-keras tuned": Implementation(create_keras_job, workload, "tf_keras", tuned=True),
        "Keras on JAX": Implementation(create_keras_job, workload, "keras", tuned=True).set_backend("jax"),
        "JAX scan": Implementation(baselines.create_jax_job, workload).set_backend("jax"),
        "PyTorch": Implementation(baselines.create_pytorch_job, workload).set_backend("torch"),
    }
    trainer = Implementation(interfaces.create_trainer_job, workload)
    return benchmark.measure_by_name({"Trainer": trainer, **remove_skipped(baseline_implementations)})


def _print_matmul_utilization(benchmark: Benchmark, workload_name: str) -> None:
    """Prints the workload's FLOP/s as a fraction of that of a large square matmul."""
    workload = WORKLOADS[workload_name]
    trainer, matmul = benchmark.measure(
        Implementation(interfaces.create_trainer_job, workload),
        Implementation(ops.create_square_matmul_job, workload.use_bfloat16),
    )
    trainer_flops = workload.flops_per_step * workload.steps_per_epoch
    utilization = trainer.compute_speedup(matmul) * trainer_flops / ops.SQUARE_MATMUL_JOB_FLOPS
    gigaflops_per_second = ops.SQUARE_MATMUL_JOB_FLOPS / matmul.median_seconds / 1e9
    print(
        f"\n{workload_name} runs at {utilization:.0%} of a 2048³ matmul's {gigaflops_per_second:.0f} GFLOP/s."
    )
