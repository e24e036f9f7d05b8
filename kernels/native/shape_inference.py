"""Derives a native op's output shapes from its `output_specs` function, even for unknown input dimensions."""

import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple

import tensorflow as tf

from fusetape.kernels.native.definition import KernelDefinition
from fusetape.kernels.types import Nest

# An unknown dimension is replaced by sizes that start at each of these: small and large, even and odd.
_PROBE_SIZES = (1, 2, 257, 1_000_003, 1_000_000)


class InputDimension(NamedTuple):
    """The size of an axis of a flat input, which is known only at run time."""

    input_index: int
    axis: int


# None stands for a dimension that is neither constant nor equal to one of an input.
Dimension = int | InputDimension | None


def compute_output_specs(
    definition: KernelDefinition, input_specs: list[Nest], static: Mapping[str, object]
) -> Nest:
    """Calls `output_specs`, with those of the static arguments that it accepts, and validates its result."""
    parameters = inspect.signature(definition.output_specs).parameters
    static = {**(definition.forward.__kwdefaults__ or {}), **static}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        static = {name: value for name, value in static.items() if name in parameters}
    output_specs = definition.output_specs(*input_specs, **static)
    # A dict is rejected, since the kernel's parameters would have to follow its sorted keys.
    flat_specs = output_specs if isinstance(output_specs, list | tuple) else [output_specs]
    if not flat_specs or not all(isinstance(spec, tf.TensorSpec) for spec in flat_specs):
        raise TypeError(
            f"`output_specs` of {definition.name} must return a tf.TensorSpec, or a tuple of them. "
            f"Received: {output_specs!r}."
        )
    return output_specs


def infer_output_dimensions(
    compute_specs: Callable[[list[tf.TensorSpec]], Nest], input_specs: list[tf.TensorSpec]
) -> tuple[Nest, list[list[Dimension]]]:
    """Returns the output specs for flat `input_specs`, and the dimensions of each flat output.

    Python cannot compute with an unknown dimension, so `compute_specs` is called with several sizes in its
    place. An output dimension is resolved if it is constant, or equal to the same input dimension, in all.
    """
    unknown_dimensions = [
        InputDimension(index, axis)
        for index, spec in enumerate(input_specs)
        for axis, size in enumerate(spec.shape)
        if size is None
    ]
    # `compute_specs` may reject unequal batch sizes, so the second attempt has one size for each axis.
    distinct_offsets = {dimension: index for index, dimension in enumerate(unknown_dimensions)}
    offsets_by_axis = {dimension: dimension.axis for dimension in unknown_dimensions}
    for offsets in (distinct_offsets, offsets_by_axis) if unknown_dimensions else ():
        try:
            return _probe_sizes(compute_specs, input_specs, offsets)
        except Exception:  # any error that does not depend on the sizes is raised again below
            continue
    output_specs = compute_specs(input_specs)
    return output_specs, [spec.shape.as_list() for spec in tf.nest.flatten(output_specs)]


def _probe_sizes(
    compute_specs: Callable[[list[tf.TensorSpec]], Nest],
    input_specs: list[tf.TensorSpec],
    offsets: Mapping[InputDimension, int],
) -> tuple[Nest, list[list[Dimension]]]:
    probes = []
    probed_sizes: dict[InputDimension, list[int]] = {dimension: [] for dimension in offsets}
    for probe_index, probe_size in enumerate(_PROBE_SIZES):
        shapes = [spec.shape.as_list() for spec in input_specs]
        for dimension, offset in offsets.items():
            if probe_index % 2:  # the opposite order, so that a maximum of two dimensions equals neither
                offset = max(offsets.values()) - offset
            shapes[dimension.input_index][dimension.axis] = probe_size + offset
            probed_sizes[dimension].append(probe_size + offset)
        dtypes = [spec.dtype for spec in input_specs]
        probes.append(compute_specs(list(map(tf.TensorSpec, shapes, dtypes))))

    def resolve_dimension(sizes: tuple[int, ...]) -> Dimension:
        if len(set(sizes)) == 1:
            return sizes[0]
        for dimension, input_sizes in probed_sizes.items():
            if list(sizes) == input_sizes:
                return dimension
        return None

    flat_specs = []
    output_dimensions = []
    for specs in zip(*map(tf.nest.flatten, probes), strict=True):
        dimensions = list(map(resolve_dimension, zip(*(spec.shape for spec in specs), strict=True)))
        static_shape = [size if isinstance(size, int) else None for size in dimensions]
        flat_specs.append(tf.TensorSpec(static_shape, specs[0].dtype))
        output_dimensions.append(dimensions)
    return tf.nest.pack_sequence_as(probes[0], flat_specs), output_dimensions
