"""Training on two workers, against one and against `strategy.run`."""

from harness import Benchmark, Implementation
from jobs.distributed import create_cluster_job
from tables import print_header, print_row

_BATCH_SIZES = (64, 512)


def benchmark_distributed() -> None:
    """A custom step on two workers with one core each, on one machine. The batch size is the global one."""
    print_header(
        "Program", "Batch size", "Over one worker", "Over strategy.run", "Over strategy.run with XLA"
    )
    for name in ("resnet", "transformer"):
        for batch_size in _BATCH_SIZES:
            with Benchmark(round_count=3) as benchmark:
                result, *baselines = benchmark.measure(
                    Implementation(create_cluster_job, name, batch_size, "fusetape", 2),
                    Implementation(create_cluster_job, name, batch_size, "fusetape", 1),
                    Implementation(create_cluster_job, name, batch_size, "strategy_run", 2),
                    Implementation(create_cluster_job, name, batch_size, "strategy_run_xla", 2),
                )
            print_row(name, batch_size, *map(result.compute_speedup, baselines))
