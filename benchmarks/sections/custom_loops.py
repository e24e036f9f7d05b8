"""Training loops other than epochs over a fixed dataset."""

from harness import Benchmark, Implementation
from jobs import custom_loops
from tables import print_header, print_row


def benchmark_custom_loops() -> None:
    """Custom training loops. End-to-end jobs run in new processes, so that they share no compilation."""
    print_header("Job", "fusetape, s", "Speedup")
    with Benchmark(round_count=11) as benchmark:
        result, baseline = benchmark.measure(
            Implementation(custom_loops.create_q_network_job, use_fusetape=True),
            Implementation(custom_loops.create_q_network_job, use_fusetape=False),
        )
    print_row("Q-network steps", result.median_seconds, result.compute_speedup(baseline))

    end_to_end_factories = {
        "growing dataset": custom_loops.create_growing_dataset_job,
        "cartpole": custom_loops.create_cartpole_job,
    }
    for name, create_job in end_to_end_factories.items():
        with Benchmark(round_count=0) as benchmark:
            result, baseline = benchmark.measure(
                Implementation(create_job, use_fusetape=True), Implementation(create_job, use_fusetape=False)
            )
        print_row(name, result.warmup_seconds, baseline.warmup_seconds / result.warmup_seconds)


def benchmark_examples() -> None:
    """The solution quality of the physics and reinforcement learning examples."""
    with Benchmark(round_count=0) as benchmark:
        [burgers] = benchmark.measure(Implementation(custom_loops.create_burgers_job))
        [cartpole] = benchmark.measure(Implementation(custom_loops.create_cartpole_evaluation_job))
    print(
        f"\nBurgers reaches a relative error of {burgers.return_value:.1e} in {burgers.warmup_seconds:.0f} s."
    )
    print(f"{cartpole.return_value:.0f} of 5 agents reach a mean return of 475.")
