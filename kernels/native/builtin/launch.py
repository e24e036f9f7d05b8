"""Emits a built-in kernel as an XLA custom call, whose tasks run on XLA's thread pool."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from fusetape.kernels.native import calling_convention, custom_call, ffi
from fusetape.kernels.native.definition import KernelDefinition, bind_static_arguments, create_signature
from fusetape.kernels.native.host_threads import get_thread_count
from fusetape.kernels.xla import hardware

# Reading or writing an element takes about as long as this much arithmetic.
FLOPS_PER_ELEMENT = 16
VECTOR_LENGTH = 16  # the floats in a vector of `vector_code.py`, which is one cache line
# Below this work, handing a task to another core costs more than it saves.
_MIN_TASK_FLOPS = 2**19
# Several tasks for each thread even out threads that start late.
_TASKS_PER_THREAD = 4


def is_available() -> bool:
    """Returns whether built-in kernels can run in the programs that are created now."""
    if hardware.uses_gpu() or not ffi.is_available():
        return False
    import numba

    return not numba.config.DISABLE_JIT


def choose_task_count(flop_count: float) -> int:
    """Returns the number of tasks for this much work. It depends on the machine, so no result may."""
    thread_count = get_thread_count()
    task_count = min(int(flop_count // _MIN_TASK_FLOPS), _TASKS_PER_THREAD * thread_count)
    if thread_count == 1 or task_count < 2:
        return 1
    return task_count - task_count % min(thread_count, task_count)


def split_range(size: int, part_count: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Returns (start, stop) of at most `part_count` nonempty parts. Each starts at a `multiple`."""
    unit_count = -(-size // multiple)
    bounds = [min(size, index * unit_count // part_count * multiple) for index in range(part_count + 1)]
    return [(start, stop) for start, stop in itertools.pairwise(bounds) if start < stop]


def emit_kernel(
    function: Callable[..., None],
    tasks: np.ndarray,
    inputs: Sequence[tf.Tensor],
    output_specs: Sequence[tf.TensorSpec],
    is_shapeless: bool = False,
    aliased_inputs: Sequence[int] = (),
    **static: object,
) -> list[tf.Tensor]:
    """Returns the outputs of a kernel, inside an XLA region. They have no gradient.

    Args:
        function: `function(task, *inputs, *outputs, **static)`, for Numba. It receives whole arrays, runs
            without bounds checks, and must write every element of the outputs, which are uninitialized.
        tasks: An integer matrix. `function` runs once for each row, in any order and on any thread.
        inputs: Tensors with static shapes.
        output_specs: Static shapes and dtypes.
        is_shapeless: Whether `function` uses only the addresses of the arrays. It is then compiled once for
            all ranks. A reshape would do that too, but XLA fuses it into the producer, which becomes slow.
        aliased_inputs: For the first outputs, the index of the input whose buffer each one reuses. XLA
            copies an input that is still needed.
        **static: Constants that are compiled into the kernel.
    """
    from fusetape.kernels.native.builtin import contraction_kernel  # these two import Numba
    from fusetape.kernels.native.kernel import get_kernel

    contraction_kernel.link_library()
    definition = KernelDefinition(
        name=function.__name__,
        forward=function,
        output_specs=lambda: output_specs,
        parallel=False,
        shared_inputs=(),
        bounds_check=False,
        debug=False,
        has_task_table=True,
    )
    operands = [tf.convert_to_tensor(tasks, tf.int64), *inputs]
    task_spec, *array_specs = map(tf.TensorSpec.from_tensor, operands)
    array_specs += output_specs
    if is_shapeless:
        array_specs = [tf.TensorSpec([], spec.dtype) for spec in array_specs]
    signature = create_signature(
        definition, [task_spec, *array_specs[: len(inputs)]], array_specs[len(inputs) :]
    )
    kernel = get_kernel(definition, signature, bind_static_arguments(definition, signature, static))
    kernel.register_with_xla()
    mode = tf.constant(calling_convention.RAISE_MODE, tf.int64)
    specs = [*output_specs, tf.TensorSpec([], tf.int64)]
    dimensions = [spec.shape.as_list() for spec in specs]
    aliases = [index + 1 for index in aliased_inputs]  # after the tasks
    *outputs, _ = custom_call.emit_custom_call(kernel.target, [*operands, mode], specs, dimensions, aliases)
    return outputs
