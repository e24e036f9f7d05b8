"""A causal transformer in each framework."""

import itertools

from harness import Benchmark, Implementation
from jobs import language_models
from tables import print_header, print_row


def benchmark_language_models() -> None:
    """The speedup of a causal transformer built from fusetape layers over the same model in each baseline."""
    print_header("Length", "Batch size", "Dropout", "ms per step", "Keras on JAX", "JAX scan", "PyTorch")
    with Benchmark() as benchmark:
        for (length, batch_size), dropout in itertools.product([(64, 32), (512, 8)], [0.1, 0.0]):
            config = language_models.TransformerConfig(
                length, batch_size, dropout, step_count=640 // length + 2
            )
            result, *baselines = benchmark.measure(
                Implementation(language_models.create_fusetape_job, config),
                Implementation(language_models.create_keras_job, config).set_backend("jax"),
                Implementation(language_models.create_jax_job, config).set_backend("jax"),
                Implementation(language_models.create_pytorch_job, config).set_backend("torch"),
            )
            step_milliseconds = result.median_seconds / config.step_count * 1e3
            print_row(length, batch_size, dropout, step_milliseconds, *map(result.compute_speedup, baselines))
