"""Kernels and routing layers, against plain TensorFlow ops under XLA."""

from harness import Benchmark, Implementation
from jobs import ops
from tables import print_comparisons

from fusetape.kernels.activations.formulas import BUILT_IN_FUNCTIONS


def benchmark_kernels() -> None:
    """The dense kernels in isolation, against plain ops under XLA."""
    cases = {
        "gated_dense 2048×128×700": (
            Implementation(ops.create_gated_dense_job, fused=True),
            Implementation(ops.create_gated_dense_job, fused=False),
        )
    }
    for activation in BUILT_IN_FUNCTIONS:
        cases[f"dense 4096×64×1024, {activation}"] = (
            Implementation(ops.create_dense_job, activation, fused=True),
            Implementation(ops.create_dense_job, activation, fused=False),
        )
    with Benchmark() as benchmark:
        print_comparisons(benchmark, "Against plain ops", cases)


def benchmark_large_kernels() -> None:
    """The kernels that save memory, against plain ops under XLA."""
    cases = {
        "dense_cross_entropy 8192×256×50,000": (
            Implementation(ops.create_cross_entropy_job, fused=True),
            Implementation(ops.create_cross_entropy_job, fused=False),
        )
    }
    for label, is_causal in [("attention, length 8192, 4 heads of 64", False), ("the same, causal", True)]:
        cases[label] = (
            Implementation(ops.create_attention_job, is_causal, fused=True),
            Implementation(ops.create_attention_job, is_causal, fused=False),
        )
    with Benchmark(round_count=3) as benchmark:
        print_comparisons(benchmark, "Against plain ops", cases)


def benchmark_routing() -> None:
    """Training eight 256-1024-256 branches at batch size 2048, against running all on every example."""
    cases = {}
    for label, is_skewed in [("Switch, balanced routing", False), ("Switch, skewed routing", True)]:
        cases[label] = (
            Implementation(ops.create_switch_job, is_skewed, use_routing=True),
            Implementation(ops.create_switch_job, is_skewed, use_routing=False),
        )
    for top_k in (1, 2):
        cases[f"MixtureOfExperts, top {top_k}"] = (
            Implementation(ops.create_experts_job, top_k, use_routing=True),
            Implementation(ops.create_experts_job, top_k, use_routing=False),
        )
    with Benchmark(round_count=3) as benchmark:
        print_comparisons(benchmark, "Against plain ops", cases)
