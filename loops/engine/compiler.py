"""Turns a step into a cached, callable program: traces it, rewrites it and registers it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import tensorflow as tf

from fusetape.kernels.types import ConcreteFunction, Nest
from fusetape.kernels.xla import hardware
from fusetape.layers.core.randomness import get_generator_states
from fusetape.layers.introspection.object_graph import may_read_shapes
from fusetape.loops.engine import casting, compile_cache
from fusetape.loops.engine.cluster import Cluster
from fusetape.loops.engine.distribution import check_no_distributed_update
from fusetape.loops.engine.options import EngineOptions
from fusetape.loops.engine.trace_cache import TraceCache
from fusetape.loops.engine.tracer import Tracer
from fusetape.loops.engine.variables import get_local_variables
from fusetape.loops.engine.xla_status import XlaStatus
from fusetape.loops.rewrites.check_registry import CheckRegistry
from fusetape.loops.rewrites.pipeline import RewrittenStep

T = TypeVar("T")
FlatCall = Callable[..., Sequence[tf.Tensor]]


class Compiler:
    """Builds the programs of one loop.

    Args:
        tracer: Runs the steps' Python code.
        trace_cache: Holds the programs. Several compilers over one model share it.
        options: How to compile.
        cluster: The replicas over which a multi-step program shards its batches, if any.

    Attributes:
        xla_status: Whether XLA is on, and why.
    """

    def __init__(
        self, tracer: Tracer, trace_cache: TraceCache, options: EngineOptions, cluster: Cluster | None = None
    ) -> None:
        self.tracer = tracer
        self.trace_cache = trace_cache
        self.options = options
        self.cluster = cluster
        self.xla_status = XlaStatus(options, trace_cache)

    @property
    def uses_xla(self) -> bool:
        """Whether the next program is compiled with XLA."""
        return self.xla_status.is_enabled

    @functools.cached_property
    def without_xla(self) -> "Compiler":
        """The compiler for shapes outside the compile budget. It generates the same random numbers."""
        options = dataclasses.replace(self.options, jit_compile=False, match_xla_random=self.uses_xla)
        return Compiler(self.tracer, self.trace_cache, options, self.cluster)

    def get_program(self, key: Hashable, create_program: Callable[[], T]) -> T:
        """Returns the program for `key`, the current device and this thread's summary settings."""
        summary_key = self.tracer.summary_settings.get_key()
        cache_key = id(self), self.uses_xla, hardware.get_device(), summary_key, key
        return self.trace_cache.get_or_create(cache_key, create_program)

    def compile_program(self, key: Hashable, create_program: Callable[[], T]) -> T:
        """As `get_program`, for a `create_program` that also compiles, and may so turn XLA off."""
        return self.xla_status.retry_without_xla(lambda: self.get_program(key, create_program))

    def get_dynamic_shape_program(self, key: Hashable, create_program: Callable[[], T]) -> T | None:
        """As `get_program`, for a trace with unknown dimensions. Returns None if the step needs static ones.

        Python reads an unknown dimension as None, and `table[:None]` is no error. So user code that may read
        a static shape is never traced this way.
        """
        trace_cache = self.trace_cache
        if trace_cache.get_or_create("may read shapes", lambda: may_read_shapes(trace_cache.roots)):
            return None

        def try_create_program() -> T | None:
            try:
                return create_program()
            except Exception:  # any error but a missing dimension recurs with static shapes
                return None

        return self.get_program(key, try_create_program)

    def trace_function(self, function: Callable[..., Nest], *specs: tf.TensorSpec) -> ConcreteFunction:
        """Returns `function` traced for `specs`, in an XLA context if XLA is on."""
        trace = self.tracer.trace_function(function, specs, self.uses_xla)
        if self.cluster is None:
            check_no_distributed_update(trace)
        return trace

    def rewrite_trace(
        self,
        trace: ConcreteFunction,
        check_registry: CheckRegistry,
        optimize_matmuls: bool = True,
    ) -> RewrittenStep:
        """Applies the rewrite pipeline to `trace`. The arguments are as for `RewrittenStep`."""
        rewritten_step = RewrittenStep(
            trace,
            use_xla=self.uses_xla,
            compile_slow_ops=self.options.jit_compile != "auto",
            match_xla_random=self.options.match_xla_random,
            get_next_seed=self._get_next_seed,
            generator_states=get_local_variables(get_generator_states(self.tracer.state)),
            check_registry=check_registry,
            optimize_matmuls=optimize_matmuls,
        )
        self.xla_status.record_fallback_ops(rewritten_step.fallback_ops)
        return rewritten_step

    def create_flat_call(self, trace: ConcreteFunction, is_compiled: bool) -> FlatCall:
        """Returns `trace` as a call from flat tensors to flat tensors.

        Args:
            trace: A whole program.
            is_compiled: Whether nearly all of it is one XLA call.
        """
        return compile_cache.create_cached_call(trace, self.uses_xla, is_compiled)

    def create_input_cast(self, keeps_dtype: Sequence[bool] = ()) -> casting.InputCast:
        """Returns the cast of a batch's flat tensors. `keeps_dtype` marks those that are never cast."""
        if not self.options.cast_float64 or casting.uses_float64(self.tracer.state):
            return list
        return functools.partial(casting.cast_float64_inputs, keeps_dtype=keeps_dtype)

    def _get_next_seed(self) -> tf.Tensor:
        # The random numbers of stored runs depend on the final 0.
        return tf.concat([self.tracer.seed_stream.next(), [0]], 0)
