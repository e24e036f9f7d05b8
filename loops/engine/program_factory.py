"""Returns the program for a chunk of data, from the trace cache if possible."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from fusetape.layers.introspection.keras_versions import Metric
from fusetape.loops.data.chunks import Chunk
from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.multi_step import BatchStep, MultiStepProgram
from fusetape.loops.engine.program import Program
from fusetape.loops.engine.sharded_program import ShardedProgram


class ProgramFactory:
    """Creates the multi-step programs of one step function.

    A chunk with `skip_xla` gets a program whose dimensions are unknown wherever they have varied so far.

    Args:
        compiler: Traces and caches the programs.
        step: Maps one batch to named scalars.
        metrics: Reset at the start of each epoch, and read after each call.
    """

    def __init__(self, compiler: Compiler, step: BatchStep, metrics: Sequence[Metric] = ()) -> None:
        self._compiler = compiler
        self._step = step
        self._metrics = metrics
        self._first_shapes: dict[str, list[tuple[int, ...]]] = {}  # by the signature without dimensions

    def copy_with_compiler(self, compiler: Compiler) -> "ProgramFactory":
        """Returns a factory for the same step and metrics, whose programs `compiler` builds."""
        return ProgramFactory(compiler, self._step, self._metrics)

    def __call__(self, chunk: Chunk) -> Program:
        bundle = chunk.bundle
        batch_size = chunk.row_indices.shape[1]
        shapes = [(batch_size, *array.shape[1:]) for array in bundle.arrays]
        signature = bundle.rank_signature
        first_shapes = self._first_shapes.setdefault(signature, shapes)

        compiler = self._compiler.without_xla if chunk.skip_xla else self._compiler
        is_sharded = compiler.cluster is not None and compiler.cluster.replica_count > 1
        program_class = ShardedProgram if is_sharded else MultiStepProgram
        create_program: Callable[..., Program] = functools.partial(
            program_class, compiler, self._step, self._metrics, chunk
        )
        if not chunk.skip_xla:
            layouts = [flat_array[1:] for flat_array in bundle.get_flat_arrays(compiler.uses_xla)]
            key = signature, *shapes, batch_size, chunk.compiled_tail_size, chunk.sample_specs, *layouts
            return compiler.compile_program(key, create_program)

        relaxed_shapes = chunk.varying_shapes or list(map(_relax_shape, shapes, first_shapes))
        program = compiler.get_dynamic_shape_program(
            (signature, repr(relaxed_shapes)), lambda: create_program(relaxed_shapes)
        )
        if program is not None:
            return program
        static_shapes = list(map(tf.TensorShape, shapes))
        return compiler.get_program((signature, *shapes), lambda: create_program(static_shapes))


def _relax_shape(shape: tuple[int, ...], first_shape: tuple[int, ...]) -> tf.TensorShape:
    """Returns `shape` with the batch size unknown, and any dimension that differs from `first_shape`."""
    return tf.TensorShape([None, *shape[1:]]).most_specific_compatible_shape(first_shape)
