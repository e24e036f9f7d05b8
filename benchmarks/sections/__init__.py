"""The benchmark sections. Each is a function that prints a table, under its docstring as the heading."""

from collections.abc import Callable

from sections import (
    classifiers,
    convolutions,
    custom_loops,
    distributed,
    generation,
    interfaces,
    language_models,
    native_ops,
    ops,
    overhead,
    populations,
    programs,
    startup,
)

SECTIONS: dict[str, Callable[[], None]] = {
    "training": classifiers.benchmark_training,
    "compile_time": startup.benchmark_compile_time,
    "many_lengths": startup.benchmark_many_lengths,
    "dataset": overhead.benchmark_dataset,
    "random_models": classifiers.benchmark_random_models,
    "thread_count": classifiers.benchmark_thread_count,
    "real_programs": programs.benchmark_real_programs,
    "convolutions": convolutions.benchmark_convolutions,
    "language_models": language_models.benchmark_language_models,
    "generation": generation.benchmark_generation,
    "distributed": distributed.benchmark_distributed,
    "populations": populations.benchmark_populations,
    "sweep": populations.benchmark_sweep,
    "checks": overhead.benchmark_checks,
    "fallback_ops": overhead.benchmark_fallback_ops,
    "built_in_layers": programs.benchmark_built_in_layers,
    "custom_loops": custom_loops.benchmark_custom_loops,
    "examples": custom_loops.benchmark_examples,
    "interfaces": interfaces.benchmark_interfaces,
    "drop_ins": interfaces.benchmark_drop_ins,
    "inference": interfaces.benchmark_inference,
    "kernels": ops.benchmark_kernels,
    "large_kernels": ops.benchmark_large_kernels,
    "native_ops": native_ops.benchmark_native_ops,
    "native_call": native_ops.benchmark_native_call,
    "routing": ops.benchmark_routing,
    "features": overhead.benchmark_features,
}
