"""Text generation with a key-value cache, against recomputation and against PyTorch."""

import numpy as np
from harness import Benchmark, Implementation
from jobs import generation
from settings import SEED
from tables import print_header, print_row

# Recomputation costs the same for each token, so it is timed on this many, and scaled to all.
_RECOMPUTED_TOKEN_COUNT = 4


def sample_configs(seed: int) -> list[generation.DecoderConfig]:
    """Returns a small, a medium and a large decoder, each with one sequence and with a batch."""
    rng = np.random.default_rng(seed)
    configs = []
    for widths, block_counts, vocabulary_sizes, batch_sizes in [
        ((64, 128), (2, 3), (100, 500), (8, 32)),
        ((192, 256), (3, 4), (1000, 4000), (4, 12)),
        ((384, 448, 512), (4, 5), (4000, 10_000), (2, 6)),
    ]:
        width = int(rng.choice(widths))
        block_count = int(rng.choice(block_counts))
        vocabulary_size = int(rng.integers(*vocabulary_sizes))
        for batch_size in (1, int(rng.integers(*batch_sizes, endpoint=True))):
            configs.append(generation.DecoderConfig(width, block_count, vocabulary_size, batch_size))
    return configs


def benchmark_generation() -> None:
    """The speedup of `generate_tokens`, in greedy generation from 16 tokens to a length of 512."""
    print_header("Width", "Blocks", "Vocabulary", "Batch size", "ms per token", "Recomputation", "PyTorch")
    with Benchmark(round_count=3) as benchmark:
        for config in sample_configs(SEED):
            result, recomputation, pytorch = benchmark.measure(
                Implementation(generation.create_fusetape_job, config),
                Implementation(generation.create_recomputation_job, config, _RECOMPUTED_TOKEN_COUNT),
                Implementation(generation.create_pytorch_job, config).set_backend("torch"),
            )
            print_row(
                config.width,
                config.block_count,
                config.vocabulary_size,
                config.batch_size,
                result.median_seconds / config.token_count * 1e3,
                result.compute_speedup(recomputation) * config.token_count / _RECOMPUTED_TOKEN_COUNT,
                result.compute_speedup(pytorch),
            )
