"""`Loop`, `loops.keras.fit`, the drop-in layers and inference, against built-in Keras."""

import dataclasses

from harness import Benchmark, Implementation
from jobs import baselines, interfaces
from jobs.workloads import WORKLOADS, Workload
from tables import print_comparisons, print_header, print_row

_KERAS_PACKAGES = ("keras", "tf_keras")


def benchmark_interfaces() -> None:
    """The other training APIs, against Trainer and against Model.fit."""
    print_header(
        "Workload",
        "API",
        "µs per step",
        "Time relative to Trainer",
        "Speedup over default fit",
        "Speedup over tuned fit",
    )
    with Benchmark(round_count=11) as benchmark:  # fusetape's jobs last only about 0.1 s
        for name in ("digits", "mish", "tabular"):
            workload = dataclasses.replace(WORKLOADS[name], epochs=1)
            for package in _KERAS_PACKAGES:
                apis = _create_api_implementations(workload, package)
                trainer, default_fit, tuned_fit, *results = benchmark.measure(
                    Implementation(interfaces.create_trainer_job, workload),
                    Implementation(baselines.create_model_fit_job, workload, package),
                    Implementation(baselines.create_model_fit_job, workload, package, tuned=True),
                    *apis.values(),
                )
                for api_name, result in zip(apis, results, strict=True):
                    print_row(
                        name,
                        api_name,
                        workload.format_step_microseconds(result.median_seconds),
                        trainer.compute_speedup(result),
                        result.compute_speedup(default_fit),
                        result.compute_speedup(tuned_fit),
                    )


def benchmark_drop_ins() -> None:
    """The drop-in layers against the built-in ones, under Keras's training loops."""
    workload = dataclasses.replace(WORKLOADS["tabular"], steps_per_epoch=200, epochs=1)
    create_fit_job = baselines.create_model_fit_job
    with Benchmark(round_count=21) as benchmark:  # enough to resolve a difference of 5%
        for package in _KERAS_PACKAGES:
            cases = {
                f"{package}: eager calls": (
                    Implementation(interfaces.create_eager_call_job, workload, package, use_drop_ins=True),
                    Implementation(interfaces.create_eager_call_job, workload, package, use_drop_ins=False),
                ),
                f"{package}: default fit": (
                    Implementation(create_fit_job, workload, package, use_drop_ins=True),
                    Implementation(create_fit_job, workload, package),
                ),
                f"{package}: compiled fit": (
                    Implementation(create_fit_job, workload, package, use_drop_ins=True, tuned=True),
                    Implementation(create_fit_job, workload, package, tuned=True),
                ),
                f"{package}: loops.keras.fit on a small CNN": (
                    Implementation(interfaces.create_cnn_job, package, use_fusetape=True),
                    Implementation(interfaces.create_cnn_job, package, use_fusetape=False),
                ),
            }
            print_comparisons(benchmark, "Against built-in Keras", cases)


def benchmark_inference() -> None:
    """predict and evaluate on mish, against Keras at its fastest batch size."""
    workload = WORKLOADS["mish"]
    create_job = interfaces.create_inference_job
    cases = {}
    for method_name, example_count, call_count, keras_batch_size in [
        ("predict", 1, 20, 32),
        ("predict", 10_000, 5, 2048),
        ("evaluate", 10_000, 5, 2048),
    ]:
        cases[f"{method_name}, {example_count:,} examples, {call_count} calls"] = (
            Implementation(create_job, workload, method_name, example_count, call_count),
            Implementation(create_job, workload, method_name, example_count, call_count, keras_batch_size),
        )
    with Benchmark() as benchmark:
        print_comparisons(benchmark, "Against Keras", cases)


def _create_api_implementations(workload: Workload, package: str) -> dict[str, Implementation]:
    create_job = interfaces.create_keras_fit_job
    implementations = {
        f"loops.keras.fit, built-in {package} layers": Implementation(create_job, workload, package),
        f"loops.keras.fit, drop-in {package} layers": Implementation(
            create_job, workload, package, use_drop_ins=True
        ),
    }
    if package == "keras":
        implementations["Loop, custom step"] = Implementation(interfaces.create_custom_step_job, workload)
    return implementations
