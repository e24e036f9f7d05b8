"""A step function for one batch size, either called eagerly or traced and rewritten."""

from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow import Tensor

from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.variables import get_captured_variables, get_state_variables
from fusetape.loops.rewrites.check_registry import CheckRegistry
from fusetape.loops.rewrites.graph_rewriter import Tensors


class EagerStep:
    """Calls a function from a batch's flat tensors to a list of tensors.

    Attributes:
        batch_size: The size of its batch, or None if it accepts any.
        graph: The traced function before it is rewritten, if it is traced.
        captured_variables: The variables that it is known to read or write.
        untracked_handles: The handles of any other resources that it uses.
        is_compiled: Whether it is one XLA region.
        row_slices: On a replica, the rows of the batch that it takes of each array, or None for all.
    """

    def __init__(self, function: Callable[..., Tensors], batch_size: int | None) -> None:
        self._function = function
        self.batch_size = batch_size
        self.graph: tf.Graph | None = None
        self.captured_variables: list[tf.Variable] = []
        self.untracked_handles: list[Tensor] = []
        self.is_compiled = False
        self.row_slices: Sequence[slice | None] = ()

    def __call__(self, batch: Tensors, check_status: Tensor) -> tuple[Tensors, Tensor]:
        """Returns the function's outputs, and the status of the first check that has failed so far."""
        return self._function(*batch), check_status


class TracedStep(EagerStep):
    """Traces the function once for `specs`, and emits its rewritten ops at each call."""

    def __init__(
        self,
        function: Callable[..., Tensors],
        batch_size: int | None,
        specs: Sequence[tf.TensorSpec],
        compiler: Compiler,
        check_registry: CheckRegistry,
    ) -> None:
        super().__init__(function, batch_size)
        trace = compiler.trace_function(function, *specs)
        self.trace = trace
        self.graph = trace.graph
        self.captured_variables = get_captured_variables(trace)
        self.rewritten_step = compiler.rewrite_trace(trace, check_registry)
        self.is_compiled = self.rewritten_step.is_compiled
        # A raw op on a handle, as in an OptimizerV2, does not add its variable to `trace.variables`.
        variables = [*self.captured_variables, *get_state_variables(compiler.tracer.state)]
        tracked_ids = {id(variable.handle) for variable in variables}
        handles = [tensor for tensor in trace.captured_inputs if tensor.dtype == tf.resource]
        self.untracked_handles = [handle for handle in handles if id(handle) not in tracked_ids]

    def __call__(self, batch: Tensors, check_status: Tensor) -> tuple[Tensors, Tensor]:
        return self.rewritten_step(batch, check_status)
