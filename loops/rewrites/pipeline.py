"""Lists the rewrite rules in order of precedence, and applies them to a traced step."""

from collections.abc import Callable, Collection

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph import placement
from fusetape.kernels.graph.blocks import Node, Value, build_block
from fusetape.kernels.types import ConcreteFunction
from fusetape.kernels.xla import hardware
from fusetape.loops.rewrites.check_registry import CheckRegistry
from fusetape.loops.rewrites.checks import arguments, assertions, indices, native_calls
from fusetape.loops.rewrites.deferral import Deferral, find_deferral
from fusetape.loops.rewrites.eager_parity import (
    casts,
    constant_operands,
    edge_gradients,
    file_reads,
    in_top_k,
    nan_handling,
    xla_only_ops,
)
from fusetape.loops.rewrites.graph_rewriter import GraphRewriter, Rule, Tensors
from fusetape.loops.rewrites.optimizations import (
    convolutions,
    dynamic_slices,
    inner_loops,
    matmul,
    pooling,
    reductions,
    sliced_pooling,
    slow_ops,
    sparse_division,
    sparse_rows,
    variable_updates,
    zero_gradients,
)
from fusetape.loops.rewrites.random import hashed_random, philox, seeded_random


def create_correctness_rules(
    generator_states: Collection[tf.Variable], always_hash_random: bool, on_gpu: bool
) -> list[Rule]:
    """Returns the rules that give a step the values and errors of eager execution."""
    return [
        # Outside XLA, TensorFlow's CPU kernels raise these errors themselves. Its GPU kernels do not.
        indices.RULE._replace(xla_only=not on_gpu),
        arguments.RULE._replace(xla_only=not on_gpu),
        *assertions.RULES,
        native_calls.RULE,
        dynamic_slices.RULE,
        casts.RULE,
        *nan_handling.RULES,
        in_top_k.RULE,
        hashed_random.create_rule(generator_states, always_hash_random),
        philox.RULE,
        pooling.RULE,
        sliced_pooling.RULE,
        *xla_only_ops.RULES,
        zero_gradients.RULE,  # before edge_gradients: a gradient that is known to be zero needs no correction
        *edge_gradients.RULES,
        file_reads.RULE,
        *constant_operands.RULES,
    ]


def create_optimization_rules(optimize_matmuls: bool, on_gpu: bool) -> list[Rule]:
    """Returns the rules that only make a step faster. They come after the correctness rules."""
    rules = []
    if optimize_matmuls and not on_gpu:
        rules += variable_updates.create_rules()  # first, since it must see every assignment
    rules += sparse_rows.RULES
    if optimize_matmuls:
        rules += inner_loops.RULES
    if optimize_matmuls and not on_gpu:  # these layouts suit a CPU's vector registers and caches
        rules += [*matmul.RULES, *reductions.RULES]
    if not on_gpu:
        rules.append(convolutions.RULE)
    return rules


class RewrittenStep:
    """A traced step, partitioned into stages. Each call emits it into the current graph through the rules.

    Inside a compiled loop the step has a carry, which is passed from one iteration to the next. It is the
    state of the deferred ops (see `deferral.py`).

    Args:
        trace: The step.
        use_xla: Whether to compile the ops on the allowlist.
        compile_slow_ops: Whether to also compile those that XLA runs slowly on CPU.
        match_xla_random: Whether a step without XLA generates the random numbers that it would with XLA.
        get_next_seed: Returns a new seed, for a step that has stateful random ops.
        generator_states: The variables of Keras's seed generators, whose random ops may be hashed.
        check_registry: Receives the step's runtime checks.
        optimize_matmuls: Whether to select matmul layouts now. A caller that changes the shapes afterwards,
            as vectorizing does, passes False and rewrites the result again.

    Attributes:
        block: The step's nodes and stages.
        fired_rules: The name of each rule that has fired so far, with the node that it rewrote.
        is_compiled: Whether the whole step is one region, so that the caller may compile code around it.
        fits_compiled_loop: Whether a compiled loop can run the step, with `run_iteration`.
        fallback_ops: The sorted types of the ops that cause fallback stages.
    """

    def __init__(
        self,
        trace: ConcreteFunction,
        *,
        use_xla: bool,
        compile_slow_ops: bool,
        match_xla_random: bool,
        get_next_seed: Callable[[], Tensor],
        generator_states: Collection[tf.Variable],
        check_registry: CheckRegistry,
        optimize_matmuls: bool = True,
    ) -> None:
        self.trace = trace
        self.fired_rules: set[tuple[str, Node]] = set()
        self._get_next_seed = get_next_seed
        self._check_registry = check_registry
        self._always_hash_random = use_xla or match_xla_random
        on_gpu = hardware.uses_gpu()
        self._correctness_rules = create_correctness_rules(generator_states, self._always_hash_random, on_gpu)
        self._optimization_rules = create_optimization_rules(optimize_matmuls, on_gpu)

        self.block = build_block(trace.graph, use_xla, sparse_division.get_static_predicate)
        self._has_random_ops = any(node.type in seeded_random.OPS for node in self.block.iter_nodes())
        slow_ops.place_block(self.block, use_xla, compile_slow_ops or on_gpu)
        self.is_compiled = use_xla and placement.can_compile_whole(self.block)
        self.fallback_ops: list[str] = []
        self._deferral: Deferral | None = None
        if use_xla:
            self.fallback_ops = placement.get_fallback_ops(self.block)
            self._deferral = find_deferral(self.block)
        self.fits_compiled_loop = self.is_compiled or self._deferral is not None

    def __call__(self, inputs: Tensors, check_status: Tensor) -> tuple[Tensors, Tensor]:
        """Runs the whole step, and returns its flat outputs and the new check status."""
        rewriter = self._create_rewriter(check_status, needs_seed=self._has_random_ops)
        outputs = rewriter.run_stages(self.block.stages, self._bind_inputs(inputs), self._outputs)
        return outputs, rewriter.check_status

    def create_carry(self) -> list[Tensor]:
        """Returns the carry for the first iteration of a compiled loop."""
        return [] if self._deferral is None else self._deferral.create_state()

    def run_iteration(self, inputs: Tensors, check_status: Tensor) -> tuple[Tensors, Tensor, Tensors]:
        """Runs the step's only region, and returns its flat outputs, the check status and the next carry."""
        rewriter = self._create_rewriter(check_status, self._has_random_ops)
        values = self._outputs
        output_count = len(values)
        if self._deferral is not None:
            values += self._deferral.inputs
        results = rewriter.run_stages(self.block.stages[:1], self._bind_inputs(inputs), values)
        carry = [] if self._deferral is None else self._deferral.update_state(results[output_count:])
        return results[:output_count], rewriter.check_status, carry

    def has_pending_effects(self, carry: Tensors) -> Tensor:
        """For a step with deferred ops, returns whether the compiled loop must end for `run_deferred`."""
        return carry[-1]

    def get_deferred_inputs(self, carry: Tensors) -> Tensors:
        """Returns the inputs of `run_deferred`, given the last carry."""
        return carry[:-1]

    def run_deferred(self, inputs: Tensors, check_status: Tensor) -> Tensor:
        """Runs the fallback ops of the compiled loop's last iteration, and returns the new check status."""
        if self._deferral is None:
            return check_status
        environment = self._bind_inputs([])
        environment.update(zip(self._deferral.inputs, inputs, strict=True))
        rewriter = self._create_rewriter(check_status, needs_seed=False)
        rewriter.run_stages(self.block.stages[1:], environment, [])
        return rewriter.check_status

    @property
    def _outputs(self) -> list[Value]:
        """The step's own outputs. Differentiating the trace appends further ones to its graph."""
        flat_outputs = tf.nest.flatten(self.trace.structured_outputs, expand_composites=True)
        return self.block.outputs[: sum(y is not None for y in flat_outputs)]

    def _bind_inputs(self, inputs: Tensors) -> dict[Value, Tensor]:
        """Returns the tensor for each input of the block: first the arguments, and last the captures."""
        environment = dict(zip(self.block.inputs, inputs, strict=False))
        for value, tensor in zip(self.block.inputs[::-1], self.trace.captured_inputs[::-1], strict=False):
            if value.is_constant and value.is_compilable:
                tensor = tf.identity(tensor)  # rules inspect `tensor.op`, which an eager tensor lacks
            environment[value] = tensor
        return environment

    def _create_rewriter(self, check_status: Tensor, needs_seed: bool) -> GraphRewriter:
        rules = [*self._correctness_rules, *self._optimization_rules]
        if needs_seed:
            step_seed = self._get_next_seed()
            rules.append(seeded_random.create_rule(self.block, step_seed, self._always_hash_random))
        return GraphRewriter(rules, self._check_registry, check_status, self.fired_rules)
