"""Measures the time of each op with `tf.profiler`, inside XLA programs and outside them."""

import collections
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from fusetape.kernels.graph.subgraphs import CALL_OPS, CASE_OPS, IF_OPS, LOOP_OPS
from fusetape.kernels.xla import private

# Their events span those of the ops inside them.
_ENCLOSING_OPS = frozenset({*CALL_OPS, *CASE_OPS, *IF_OPS, *LOOP_OPS, "XlaLaunch", "_XlaCompile", "_XlaRun"})
_ENCLOSING_OPCODES = frozenset({"call", "conditional", "while"})
# A fusion with one of these spends its time there, whichever instruction is its root.
_DOMINANT_OPCODES = frozenset({"convolution", "dot"})
_TRACE_ALL_OPS = 3  # the `host_tracer_level` that includes TensorFlow's inexpensive kernels
_SECONDS_PER_PICOSECOND = 1e-12


class _Event(NamedTuple):
    """A profiler event, with its times in picoseconds."""

    name: str
    start: int
    duration: int
    stats: dict[str, Any]


def measure_op_times(run: Callable[[], object]) -> dict[str, float]:
    """Calls `run`, and returns the seconds that it spent in each op on the CPU, by the op's full name."""
    options = tf.profiler.experimental.ProfilerOptions(_TRACE_ALL_OPS, 0, device_tracer_level=0)
    with tempfile.TemporaryDirectory() as directory:
        with tf.profiler.experimental.Profile(directory, options):
            run()
        (path,) = Path(directory).rglob("*.xplane.pb")
        space = private.XSpace.FromString(path.read_bytes())
    events = list(_iter_events(space))
    seconds: dict[str, float] = collections.defaultdict(float)
    for op_name, duration in (*_iter_kernel_times(events), *_iter_instruction_times(space, events)):
        seconds[op_name] += duration * _SECONDS_PER_PICOSECOND
    return seconds


def _iter_events(space: Any) -> Iterator[_Event]:
    for plane in space.planes:
        stat_names = {key: metadata.name for key, metadata in plane.stat_metadata.items()}
        for line in plane.lines:
            for event in line.events:
                stats = {stat_names[stat.metadata_id]: _read_stat(stat, stat_names) for stat in event.stats}
                start = line.timestamp_ns * 1000 + event.offset_ps
                yield _Event(plane.event_metadata[event.metadata_id].name, start, event.duration_ps, stats)


def _read_stat(stat: Any, stat_names: Mapping[int, str]) -> Any:
    field = stat.WhichOneof("value")
    if field == "ref_value":
        return stat_names[stat.ref_value]
    return field and getattr(stat, field)


def _iter_kernel_times(events: list[_Event]) -> Iterator[tuple[str, int]]:
    """Yields the name and duration of each run of a TensorFlow kernel, whose event is named "name:type"."""
    for event in events:
        op_name, _, op_type = event.name.partition(":")
        if op_type.isidentifier() and op_type not in _ENCLOSING_OPS:
            yield op_name, event.duration


def _iter_instruction_times(space: Any, events: list[_Event]) -> Iterator[tuple[str, int]]:
    """Yields the op name and duration of each run of an HLO instruction."""
    # An instruction that runs on the thread pool returns at once. A consumer event, "_c", marks its end.
    end_times = {event.stats["_c"]: event.start for event in events if event.name.startswith("end: ")}
    events_by_program = collections.defaultdict(list)
    for event in events:
        if "hlo_op" in event.stats:
            events_by_program[event.stats["program_id"]].append(event)
    for program_id, program_events in events_by_program.items():
        executed_names = {event.stats["hlo_op"] for event in program_events}
        op_names = _get_op_names(_find_module(space, program_id), executed_names)
        for event in program_events:
            if event.stats["hlo_op"] in op_names:
                end = end_times.get(event.stats.get("_p"), event.start)
                yield op_names[event.stats["hlo_op"]], max(event.duration, end - event.start)


def _find_module(space: Any, program_id: int) -> Any:
    """Returns the HLO module that the profiler stored as "name(program_id)"."""
    for plane in space.planes:
        for metadata in plane.event_metadata.values():
            if metadata.name.endswith(f"({program_id})") and metadata.stats:
                return private.HloProto.FromString(metadata.stats[0].bytes_value).hlo_module
    raise RuntimeError(f"tf.profiler recorded no HLO module for the XLA program {program_id}.")


def _get_op_names(module: Any, executed_names: set[str]) -> dict[str, str]:
    """Returns the TensorFlow op behind each instruction, except those whose events span other events."""
    computations = {computation.id: computation for computation in module.computations}
    op_names = {}
    for computation in module.computations:
        consumer_op_names: dict[int, str] = {}
        for instruction in reversed(computation.instructions):  # consumers first
            inner = [x for key in instruction.called_computation_ids for x in computations[key].instructions]
            # XLA compiles a small loop into one kernel, which has no inner events.
            if instruction.opcode in _ENCLOSING_OPCODES and any(x.name in executed_names for x in inner):
                continue
            dominant = [x for x in inner if x.opcode in _DOMINANT_OPCODES]
            candidates = [x.metadata.op_name for x in (*dominant, instruction, *reversed(inner))]
            # An instruction that XLA created, such as a partial reduction, has no metadata.
            op_name = next(filter(None, candidates), consumer_op_names.get(instruction.id, ""))
            op_names[instruction.name] = op_name
            consumer_op_names.update(dict.fromkeys(instruction.operand_ids, op_name))
    return op_names
