"""The result of `profile_step`, and its text form."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple


class ScopeTime(NamedTuple):
    """The seconds that the ops of one layer, or of another name scope, take in one step."""

    forward: float
    backward: float

    @property
    def total(self) -> float:
        """The sum of both."""
        return self.forward + self.backward


@dataclasses.dataclass(frozen=True, repr=False)
class StepProfile:
    """What `profile_step` measured. Printing it shows everything but `hlo`.

    Attributes:
        step_seconds: The wall time of one step, with the profiler off.
        regions: The number of TensorFlow ops in each compiled region of the step.
        native_kernels: By the name of each native op that XLA calls, the number of its calls in the graph.
        fallback_ops: As `Loop.fallback_ops`. A native op that runs as one appears as "PyFuncStateless".
        jit_reason: As `Loop.jit_reason`.
        fired_rules: By the name of each rewrite rule that fired, the number of ops that it rewrote.
        exchange_count: Under a distribution strategy, the number of times that the replicas communicate in a
            step. An exchange in a loop or branch counts once.
        gathering_ops: By op type, the number of ops that run on all-gathered inputs instead of on a shard.
        layer_times: By layer path, such as "model/encoder", the `forward`, `backward` and `total` seconds of
            the layer's own ops, without its sublayers'. The slowest layer is first.
        other_times: The same for the ops outside every layer, by their outermost name scope, such as the
            optimizer's. "(no name scope)" has the rest, such as a loss, gathering the batch, and copies.
    """

    step_seconds: float
    regions: list[int]
    native_kernels: dict[str, int]
    fallback_ops: list[str]
    jit_reason: str
    fired_rules: dict[str, int]
    exchange_count: int
    gathering_ops: dict[str, int]
    layer_times: dict[str, ScopeTime]
    other_times: dict[str, ScopeTime]
    _compile_hlo: Callable[[], str]

    @functools.cached_property
    def hlo(self) -> str:
        """The optimized HLO, with one module for each XLA call. The first access compiles them again."""
        return self._compile_hlo()

    def __repr__(self) -> str:
        if self.regions:
            regions = f"{len(self.regions)} ({', '.join(map(str, self.regions))} ops)"
        else:
            regions = f"none. {self.jit_reason}"
        lines = [
            f"Step time: {self.step_seconds * 1e6:,.1f} µs",
            f"Compiled regions: {regions}",
            f"Native kernels: {_format_counts(self.native_kernels)}",
            f"Fallback ops: {', '.join(self.fallback_ops) or 'none'}",
            f"Rules fired: {_format_counts(self.fired_rules)}",
        ]
        if self.exchange_count:
            lines.append(f"Exchanges between replicas: {self.exchange_count}")
            lines.append(f"Ops on all-gathered inputs: {_format_counts(self.gathering_ops)}")
        lines += self._format_times("Layer", self.layer_times)
        lines += self._format_times("Outside layers", self.other_times)
        return "\n".join(lines)

    def _format_times(self, heading: str, times: Mapping[str, ScopeTime]) -> list[str]:
        if not times:
            return []
        all_times = [*self.layer_times.values(), *self.other_times.values()]
        total_seconds = sum(time.total for time in all_times)
        width = max(map(len, ["Outside layers", *self.layer_times, *self.other_times]))
        lines = ["", f"{heading:<{width}}  {'Forward µs':>12}  {'Backward µs':>12}  {'Share':>6}"]
        for name, time in times.items():
            columns = f"{time.forward * 1e6:>12,.1f}  {time.backward * 1e6:>12,.1f}"
            lines.append(f"{name:<{width}}  {columns}  {time.total / total_seconds:>6.1%}")
        return lines


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.items()) or "none"
