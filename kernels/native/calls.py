"""Calls a native kernel on tensors: directly, through XLA's FFI, or as a fallback op."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from fusetape.kernels import context
from fusetape.kernels.native import calling_convention, custom_call, ffi, shape_inference
from fusetape.kernels.native.definition import KernelDefinition, bind_static_arguments, create_signature
from fusetape.kernels.op_arguments import get_leaves
from fusetape.kernels.runtime_checks import CheckError
from fusetape.kernels.types import Nest
from fusetape.kernels.xla import hardware
from fusetape.kernels.xla.matmul_layouts import get_accumulation_dtype
from fusetape.kernels.xla.tracing import is_in_xla


class NativeCall:
    """One call site of a native op. Numba has no half floats, so the kernel gets them as float32.

    Args:
        definition: The op.
        inputs: Its positional arguments, with tensors or None as leaves.
        static: Its keyword arguments.
    """

    def __init__(
        self, definition: KernelDefinition, inputs: Sequence[Nest], static: Mapping[str, object]
    ) -> None:
        from fusetape.kernels.native.kernel import get_kernel  # which imports Numba

        self._name = definition.name
        self._definition = definition
        self._static = static
        self._input_specs = tf.nest.map_structure(self._get_input_spec, list(inputs))
        self._output_specs, self._output_dimensions = shape_inference.infer_output_dimensions(
            self._compute_output_specs, get_leaves(self._input_specs)
        )
        kernel_inputs = tf.nest.map_structure(
            lambda spec: spec and self._get_kernel_spec(spec), self._input_specs
        )
        self._kernel_outputs = list(map(self._get_kernel_spec, tf.nest.flatten(self._output_specs)))
        signature = create_signature(definition, kernel_inputs, self._kernel_outputs)
        self._kernel = get_kernel(definition, signature, bind_static_arguments(definition, signature, static))

    def compute_outputs(self, inputs: Sequence[Nest]) -> Nest:
        """Returns the op's outputs for the `inputs` of the constructor."""
        tensors = [tf.cast(x, get_accumulation_dtype(x.dtype)) for x in get_leaves(inputs)]
        if tf.executing_eagerly():
            input_arrays = list(map(np.asarray, tensors))
            arrays = self._allocate_outputs(input_arrays)
            self._kernel.run_on_arrays(input_arrays, arrays)
            outputs = list(map(tf.convert_to_tensor, arrays))
        elif is_in_xla() and self._should_emit_custom_call(tensors):
            outputs = self._emit_custom_call(tensors)
        else:
            outputs = self._emit_fallback_op(tensors)
        if not tf.executing_eagerly():
            # Vectorizing a graph drops custom gradients, after which a gradient would silently be zero.
            message = (
                f"The native op {self._name} cannot be differentiated after tf.vectorized_map or a Jacobian. "
                "Use tf.map_fn, or pass experimental_use_pfor=False."
            )
            outputs = [
                tf.raw_ops.PreventGradient(input=y, message=message) if y.dtype.is_floating else y
                for y in outputs
            ]
        dtypes = [spec.dtype for spec in tf.nest.flatten(self._output_specs)]
        return tf.nest.pack_sequence_as(self._output_specs, list(map(tf.cast, outputs, dtypes)))

    def _emit_fallback_op(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the flat outputs of an op that calls the kernel from Python, on the CPU."""

        def run_kernel(*inputs: np.ndarray) -> list[np.ndarray | str]:
            outputs = self._allocate_outputs(inputs)
            try:
                self._kernel.run_on_arrays(inputs, outputs)
            except CheckError as error:  # TensorFlow would log it, and bury the message in a traceback
                return [*outputs, error.message]
            return [*outputs, ""]

        dtypes = [*(spec.dtype for spec in self._kernel_outputs), tf.string]
        *outputs, message = tf.numpy_function(run_kernel, tensors, dtypes, stateful=False, name="native_op")
        message.set_shape([])
        with tf.control_dependencies([tf.raw_ops.Assert(condition=message == "", data=[message])]):
            return list(map(tf.ensure_shape, outputs, [spec.shape for spec in self._kernel_outputs]))

    def _should_emit_custom_call(self, tensors: Sequence[tf.Tensor]) -> bool:
        """In a step, returns False to request a fallback op. Any other XLA program cannot have one."""
        is_in_step = context.get_context().is_in_step
        if is_in_step and not _are_static(tensors):
            return False  # the shapes may depend on the data, and each would need a compile
        if self._kernel.is_interpreted:
            reason = "it runs as plain Python. Call tf.config.run_functions_eagerly(True) to debug it"
        elif not ffi.is_available() or hardware.uses_gpu():
            reason = "XLA's FFI is available only on Linux CPUs. Turn jit_compile off, or use loops.Loop"
        elif any(None in dimensions for dimensions in self._output_dimensions):
            reason = "an output dimension is computed from an unknown input dimension. Pass static shapes"
        else:
            return True
        if is_in_step:
            return False
        raise ValueError(f"The native op {self._name} cannot run under jit_compile=True here: {reason}.")

    def _emit_custom_call(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        self._kernel.register_with_xla()
        mode = tf.constant(calling_convention.RAISE_MODE, tf.int64)
        *outputs, _ = custom_call.emit_custom_call(
            self._kernel.target,
            [*tensors, mode],
            [*self._kernel_outputs, tf.TensorSpec([], tf.int64)],
            [*self._output_dimensions, []],
        )
        return outputs

    def _allocate_outputs(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        specs = self._kernel_outputs
        if not _are_static(specs):
            traced_specs = get_leaves(self._input_specs)
            input_specs = [
                tf.TensorSpec(x.shape, spec.dtype) for x, spec in zip(arrays, traced_specs, strict=True)
            ]
            specs = list(map(self._get_kernel_spec, tf.nest.flatten(self._compute_output_specs(input_specs))))
        return [np.zeros(spec.shape.as_list(), spec.dtype.as_numpy_dtype) for spec in specs]

    def _compute_output_specs(self, flat_specs: Sequence[tf.TensorSpec]) -> Nest:
        remaining = iter(flat_specs)
        input_specs = tf.nest.map_structure(lambda spec: spec and next(remaining), self._input_specs)
        output_specs = shape_inference.compute_output_specs(self._definition, input_specs, self._static)
        if _are_static(flat_specs) and not _are_static(tf.nest.flatten(output_specs)):
            raise ValueError(
                f"`output_specs` of {self._name} must return fully defined shapes. Received: {output_specs}."
            )
        return output_specs

    def _get_input_spec(self, tensor: tf.Tensor | None) -> tf.TensorSpec | None:
        if tensor is None:
            return None
        if tensor.shape.rank is None:
            raise ValueError(f"The inputs of {self._name} need a known rank. Set it with tf.ensure_shape.")
        return tf.TensorSpec(tensor.shape, tensor.dtype)

    def _get_kernel_spec(self, spec: tf.TensorSpec) -> tf.TensorSpec:
        dtype = get_accumulation_dtype(spec.dtype)
        if dtype not in custom_call.ELEMENT_TYPES:
            raise TypeError(
                f"The native op {self._name} supports float, integer and boolean tensors. "
                f"Received: dtype={spec.dtype.name}."
            )
        return tf.TensorSpec(spec.shape, dtype)


def _are_static(values: Sequence[tf.Tensor | tf.TensorSpec]) -> bool:
    return all(value.shape.is_fully_defined() for value in values)
