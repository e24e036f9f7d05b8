"""Runs a model's forward pass on any number of examples, with a bounded number of compiles."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape.kernels.runtime_checks import CheckError
from fusetape.kernels.types import Nest
from fusetape.kernels.xla.matmul_layouts import get_accumulation_dtype
from fusetape.layers.core import calling
from fusetape.layers.introspection.batch_independence import is_batch_independent
from fusetape.layers.introspection.tracking import LayerLike, is_module
from fusetape.loops.data import array_buffers, checks
from fusetape.loops.data.array_buffers import ArrayBundle, FlatArray
from fusetape.loops.data.feeds import Data
from fusetape.loops.data.stream_feed import is_infinite, is_stream
from fusetape.loops.engine.checked_call import CheckedCall, create_checked_call
from fusetape.loops.engine.compile_budget import CompileBudget
from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.failures import StepFailedError

_MAX_BATCH_SIZE = 1024
_MAX_BATCH_BYTES = 2**22
# Up to this batch size, padding costs almost nothing, so buckets are powers of four.
_MAX_COARSE_BUCKET_SIZE = 64

Layouts = tuple[tuple[int, tuple[int, ...]], ...]  # the offset and the shape of each flat array


def choose_batch_size(bundle: ArrayBundle) -> int:
    """Returns a power of two that amortizes the cost of a call, and keeps a batch in the CPU cache."""
    example_bytes = sum(array[:1].nbytes for array in bundle.arrays)
    fitting_count = max(1, _MAX_BATCH_BYTES // max(1, example_bytes))
    return min(_MAX_BATCH_SIZE, 1 << (fitting_count.bit_length() - 1))


class InferenceRunner:
    """The implementation of `Predictor` and `Trainer.predict`.

    Args:
        model: The model to call with `training=False`.
        compiler: Traces and caches the forward pass.
        build_model: Builds the model, from example inputs and a batch size.
    """

    def __init__(
        self, model: LayerLike, compiler: Compiler, build_model: Callable[[Nest, int], object]
    ) -> None:
        self._model = model
        self._compiler = compiler
        self._build_model = build_model
        self._budget = CompileBudget()  # for batches that cannot be padded

    def predict(self, x: Data, batch_size: int | None, check_finite: bool) -> Nest:
        """Returns the outputs for arrays or a stream of batches, as described in `Predictor.__call__`."""
        if not is_stream(x):
            return self._predict_arrays(checks.to_arrays(x), batch_size, check_finite)
        if is_infinite(x):
            raise ValueError("`x` is an infinite dataset, so it cannot be predicted. Pass `x.take(count)`.")
        batches: Any = x.as_numpy_iterator() if isinstance(x, tf.data.Dataset) else x
        outputs = []
        for batch in batches:
            inputs = checks.to_arrays(batch[0] if isinstance(batch, tuple) else batch)
            outputs.append(self._predict_arrays(inputs, None, check_finite, is_one_batch=True))
        if not outputs:
            raise ValueError("The Dataset has no batches.")
        return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *outputs)

    def _predict_arrays(
        self, x: Nest, batch_size: int | None, check_finite: bool, is_one_batch: bool = False
    ) -> Nest:
        bundle = ArrayBundle(x)
        example_count = checks.count_rows(x, "x")
        if batch_size is None:
            batch_size = choose_batch_size(bundle)
        else:
            batch_size = checks.validate_integer("batch_size", batch_size, 1)
        trace_cache = self._compiler.trace_cache
        trace_cache.invalidate_if_mutated()
        build_size = example_count if is_one_batch else min(example_count, batch_size)
        trace_cache.get_or_create("built", lambda: self._build_model(x, build_size))
        # Padding bounds the number of compiles, but would change batch statistics and recurrent states.
        can_pad = trace_cache.get_or_create(
            "is batch-independent", lambda: is_module(self._model) and is_batch_independent(self._model)
        )
        if is_one_batch and not can_pad:
            batch_size = example_count
        if check_finite:
            checks.check_all_finite(x, "x")

        has_several_batches = example_count > batch_size
        results: list[np.ndarray] = []
        for start in range(0, example_count, batch_size):
            size = min(batch_size, example_count - start)
            if not can_pad:
                padded_size = size
            elif has_several_batches:
                padded_size = batch_size
            else:
                padded_size = min(batch_size, _get_bucket_size(size))
            is_recurring_size = can_pad or (has_several_batches and size == batch_size)
            batch = [array[start : start + size] for array in bundle.arrays]
            structure, outputs = self._predict_batch(bundle, batch, padded_size, is_recurring_size)
            if not results:
                results = [np.empty((example_count, *output.shape[1:]), output.dtype) for output in outputs]
            for result, output in zip(results, outputs, strict=True):
                if output.shape[1:] != result.shape[1:]:
                    raise ValueError(
                        f"predict needs outputs of one shape, but a row has {result.shape[1:]} in the first "
                        f"batch, and {output.shape[1:]} in the batch from row {start}."
                    )
                result[start : start + size] = output[:size]
        if tf.nest.is_nested(structure):
            return tf.nest.pack_sequence_as(structure, results)
        return results[0]

    def _predict_batch(
        self, bundle: ArrayBundle, batch: list[np.ndarray], batch_size: int, is_recurring_size: bool
    ) -> tuple[Nest, list[np.ndarray]]:
        """Returns the structure of the outputs and their arrays, for `batch` padded to `batch_size`."""
        compiler = self._compiler
        if not (
            is_recurring_size or compiler.options.must_compile or self._budget.should_compile(batch_size)
        ):
            compiler = compiler.without_xla
        flat_arrays = [_create_flat_array(array, batch_size, compiler.uses_xla) for array in batch]
        tensors = [flat_array.tensor for flat_array in flat_arrays]
        layouts = tuple(flat_array[1:] for flat_array in flat_arrays)
        if compiler.options.run_eagerly:
            with compiler.tracer.enter_step():
                outputs = self._run_forward_pass(bundle, layouts, *tensors)
            return outputs, [np.asarray(output) for output in tf.nest.flatten(outputs)]

        def run_batch() -> tuple[Nest, list[np.ndarray]]:
            call, trace, check_registry = self._get_call(compiler, bundle, tensors, layouts)
            *arrays, check_status = map(_convert_to_numpy, call(*tensors))
            if check_status[0]:
                raise StepFailedError(check_registry.describe_status(check_status.tolist()))
            if any(array.shape[:1] != (batch_size,) for array in arrays):
                shapes = [array.shape for array in arrays]
                raise ValueError(f"predict needs an output for each of {batch_size} rows, but got {shapes}.")
            return trace.structured_outputs, arrays

        try:
            return compiler.xla_status.retry_without_xla(run_batch)
        except StepFailedError as error:
            raise CheckError(f"A check failed in predict: {error}.") from None

    def _get_call(
        self, compiler: Compiler, bundle: ArrayBundle, tensors: list[tf.Tensor], layouts: Layouts
    ) -> CheckedCall:
        """Returns the traced forward pass. Batch sizes outside the compile budget share one if they can."""

        def create_call(specs: Sequence[tf.TensorSpec], layouts: Layouts) -> CheckedCall:
            run_forward_pass = functools.partial(self._run_forward_pass, bundle, layouts)
            return create_checked_call(compiler, run_forward_pass, specs)

        def create_dynamic_call() -> CheckedCall:
            specs = [tf.TensorSpec([None], tensor.dtype) for tensor in tensors]
            return create_call(specs, tuple((0, (-1, *shape[1:])) for _, shape in layouts))

        def create_static_call() -> CheckedCall:
            return create_call([tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors], layouts)

        signature = bundle.row_signature, bundle.keeps_dtype
        if compiler is not self._compiler:
            checked_call = compiler.get_dynamic_shape_program(signature, create_dynamic_call)
            if checked_call is not None:
                return checked_call
        return compiler.get_program((signature, layouts), create_static_call)

    def _run_forward_pass(self, bundle: ArrayBundle, layouts: Layouts, *flat_tensors: tf.Tensor) -> Nest:
        tensors = [
            array_buffers.reshape_flat_array(tensor, *layout)
            for tensor, layout in zip(flat_tensors, layouts, strict=True)
        ]
        cast_inputs = self._compiler.create_input_cast(bundle.keeps_dtype)
        inputs = array_buffers.pack_structure(bundle.structure, cast_inputs(tensors))
        outputs = calling.call_layer(self._model, inputs, False)
        batch_shape = tensors[0].shape[:1]
        for output in tf.nest.flatten(outputs):
            if isinstance(output, tf.RaggedTensor | tf.SparseTensor):
                raise TypeError(
                    f"predict needs dense outputs, but the model returned a {type(output).__name__}."
                )
            if not output.shape[:1].is_compatible_with(batch_shape):
                raise ValueError(
                    f"predict needs an output for each of {batch_shape[0]} rows, but got {output.shape}."
                )
        return tf.nest.map_structure(lambda y: tf.cast(y, get_accumulation_dtype(y.dtype)), outputs)


def _create_flat_array(array: np.ndarray, batch_size: int, allow_offset: bool) -> FlatArray:
    """Shares the memory of a large full batch, and copies any other into an aligned, padded buffer."""
    if len(array) != batch_size or array.nbytes < _MAX_BATCH_BYTES // 2:
        array = array_buffers.pad_rows(array, batch_size)
    return array_buffers.to_tensor_zero_copy(array, allow_offset)


def _convert_to_numpy(tensor: tf.Tensor) -> np.ndarray:
    if tensor.dtype == tf.string:
        return tensor.numpy()
    return np.asarray(memoryview(tensor))  # `numpy()` would copy


def _get_bucket_size(batch_size: int) -> int:
    """Rounds `batch_size` up to a power of two, or of four if it is small."""
    exponent = (batch_size - 1).bit_length()
    if batch_size <= _MAX_COARSE_BUCKET_SIZE:
        exponent += exponent % 2
    return 1 << exponent
