"""Runs a step's Python code, eagerly or into a graph, with the loop's seeds and patches in effect."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from fusetape.kernels import context
from fusetape.kernels.graph.subgraphs import CALL_OPS, get_subgraphs
from fusetape.kernels.native.builtin import dispatch
from fusetape.kernels.types import ConcreteFunction, Nest
from fusetape.kernels.xla import private
from fusetape.layers.bindings.binding import use_drop_in_layers
from fusetape.layers.bindings.native_layers import patch_keras_layers
from fusetape.layers.core import randomness
from fusetape.layers.introspection import tracking
from fusetape.loops.data.checks import validate_integer
from fusetape.loops.engine.cluster import Cluster
from fusetape.loops.engine.deduplication import patch_sparse_updates
from fusetape.loops.engine.distribution import disable_distribution
from fusetape.loops.engine.gradient_patches import patch_gradients
from fusetape.loops.engine.module_locks import lock_modules
from fusetape.loops.engine.summary_settings import SummarySettings
from fusetape.loops.engine.variables import get_local_variables
from fusetape.loops.rewrites.random.op_seeds import AUTOMATIC_SEED_PATCH


class Tracer:
    """Traces steps over one set of objects.

    Args:
        state: The models, optimizers and variables that the steps use.
        seed: Seeds the steps' random ops. If it is None, one is generated.
        seed_layers: Whether a `seed` that is not None also seeds unbuilt weights and Keras's generators.
        cluster: Under a distribution strategy, holds the workers that must agree on the seed.

    Attributes:
        seed: The seed that was passed or generated.
        seed_stream: The source of each step's seeds.
        summary_settings: Tracks the default summary writer and step, which traces capture.
    """

    def __init__(
        self, state: Nest, seed: int | None, seed_layers: bool = True, cluster: Cluster | None = None
    ) -> None:
        self.state = state
        self.seed = randomness.generate_seed() if seed is None else validate_integer("seed", seed, 0)
        if cluster is not None:
            self.seed = cluster.workers.agree_on_seed(self.seed, is_generated=seed is None)
        self._seeds_layers = seed_layers and seed is not None
        self._weight_seeds = random.Random(self.seed) if self._seeds_layers else None
        self.summary_settings = SummarySettings()
        with disable_distribution():
            self.seed_stream = randomness.SeedStream(self.seed)

    def trace_function(
        self, function: Callable[..., Nest], specs: Sequence[tf.TensorSpec], use_xla: bool
    ) -> ConcreteFunction:
        """Returns the concrete function of a step. Tracing creates its variables, and runs no update."""

        def run_step(*arguments: tf.Tensor) -> Nest:
            with dispatch.enable_kernels():
                result = function(*arguments)
            _unregister_custom_gradients(tf.compat.v1.get_default_graph())
            return result

        with self.enter_step(), patch_gradients(), patch_keras_layers(self.state), AUTOMATIC_SEED_PATCH:
            tf_function = tf.function(run_step, jit_compile=use_xla or None, autograph=False)
            trace = tf_function.get_concrete_function(*specs)
        self.seed_keras_layers()
        self.summary_settings.record_trace(trace)
        return trace

    @contextlib.contextmanager
    def enter_step(self) -> Iterator[None]:
        """Sets up the seeds and patches under which a step's Python code runs."""
        with (
            private.use_primary_copies(),
            lock_modules(self.state),
            randomness.seed_weight_initializers(self.state, self._weight_seeds),
            use_drop_in_layers(self.state),
            patch_sparse_updates(self.state),
            tracking.build_in_init_scope(self.state),
            context.override_context(step_seeds=self.seed_stream),
        ):
            yield

    def seed_keras_layers(self) -> None:
        """Seeds the generators of the Keras 3 layers that are built so far, if a seed was passed."""
        if self._seeds_layers:
            randomness.seed_keras_layers(self.state, self.seed)

    def get_random_state(self) -> list[tf.Variable]:
        """Returns the variables of the seed stream and of the layers' seed generators."""
        return get_local_variables([self.seed_stream.state, *randomness.get_generator_states(self.state)])


def _unregister_custom_gradients(graph: tf.Graph) -> None:
    """Removes the global registry's entries for `graph`, which would keep it alive forever."""
    for op in graph.get_operations():
        private.unregister_custom_gradient(op)
        if op.type not in CALL_OPS:  # a called function may also serve other steps
            for subgraph in get_subgraphs(op):
                _unregister_custom_gradients(subgraph)
