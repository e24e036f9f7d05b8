"""Emits an XLA custom call to an FFI handler, as an `XlaCallModule` op with StableHLO text.

`xla.custom_call_v2` cannot do this, because it is fixed to the untyped API that preceded the FFI.
"""

import re
from collections.abc import Sequence

import tensorflow as tf

from fusetape.kernels.native.shape_inference import Dimension, InputDimension
from fusetape.kernels.xla import private

OP_TYPE = "XlaCallModule"
ELEMENT_TYPES = {
    tf.bool: "i1",
    tf.int8: "i8",
    tf.int16: "i16",
    tf.int32: "i32",
    tf.int64: "i64",
    tf.uint8: "ui8",
    tf.uint16: "ui16",
    tf.uint32: "ui32",
    tf.uint64: "ui64",
    tf.float32: "f32",
    tf.float64: "f64",
}
_CALL_MODULE_VERSION = 9
_MODULE = """module @{target} attributes {{jax.uses_shape_polymorphism = {is_polymorphic}}} {{
  func.func public @main({parameters}) -> ({result_types}) {{
    {shape_statements}
    %y:{result_count} = stablehlo.custom_call @{target}({operands}) {{
      api_version = 4 : i32, backend_config = {{}}, {shape_attribute}
      output_operand_aliases = [{aliases}],
      operand_layouts = [{operand_layouts}], result_layouts = [{result_layouts}]
    }} : ({operand_types}) -> ({result_types})
    return {results} : {result_types}
  }}
}}"""
_ALIAS = (
    "#stablehlo.output_operand_alias<output_tuple_indices = [{}], operand_index = {}, "
    "operand_tuple_indices = []>"
)


def emit_custom_call(
    target: str,
    inputs: Sequence[tf.Tensor],
    output_specs: Sequence[tf.TensorSpec],
    output_dimensions: Sequence[Sequence[Dimension]],
    aliased_inputs: Sequence[int] = (),
) -> list[tf.Tensor]:
    """Returns the results of the handler `target`.

    `output_dimensions` must not contain None. The first outputs share the buffers of `aliased_inputs`.
    """
    operands = {f"%x{index}": tf.TensorSpec(x.shape, x.dtype) for index, x in enumerate(inputs)}
    parameters = ", ".join(f"{name}: {_format_type(spec)}" for name, spec in operands.items())
    is_polymorphic = not all(x.shape.is_fully_defined() for x in inputs)
    shape_statements: list[str] = []
    shape_attribute = ""
    if is_polymorphic:  # XLA folds the extra operands into static shapes, and then removes them
        for index, dimensions in enumerate(output_dimensions):
            shape_statements += _format_shape(f"%shape{index}", dimensions, inputs)
            operands[f"%shape{index}"] = tf.TensorSpec([len(dimensions)], tf.int32)
        indices = list(range(len(inputs), len(operands)))
        shape_attribute = f"indices_of_shape_operands = dense<{indices}> : tensor<{len(indices)}xi64>,"
    module = _MODULE.format(
        target=target,
        is_polymorphic=str(is_polymorphic).lower(),
        parameters=parameters,
        shape_statements="\n    ".join(shape_statements),
        shape_attribute=shape_attribute,
        aliases=", ".join(_ALIAS.format(*pair) for pair in enumerate(aliased_inputs)),
        operands=", ".join(operands),
        operand_types=", ".join(map(_format_type, operands.values())),
        operand_layouts=", ".join(map(_format_layout, operands.values())),
        result_count=len(output_specs),
        results=", ".join(f"%y#{index}" for index in range(len(output_specs))),
        result_types=", ".join(map(_format_type, output_specs)),
        result_layouts=", ".join(map(_format_layout, output_specs)),
    )
    return private.call_module(
        list(inputs),
        version=_CALL_MODULE_VERSION,
        module=module,
        platforms=["CPU"],
        Tout=[spec.dtype for spec in output_specs],
        Sout=[spec.shape for spec in output_specs],
    )


def get_target(op: tf.Operation) -> str | None:
    """Returns the handler's name if `emit_custom_call` created `op`."""
    if op.type != OP_TYPE:
        return None
    match = re.match(rb"module @(fusetape_\w+) ", op.get_attr("module"))
    return match[1].decode() if match else None


def _format_type(spec: tf.TensorSpec) -> str:
    sizes = ["?" if size is None else str(size) for size in spec.shape]
    return f"tensor<{'x'.join([*sizes, ELEMENT_TYPES[spec.dtype]])}>"


def _format_layout(spec: tf.TensorSpec) -> str:
    """Returns the row-major layout, which lists the axes from minor to major."""
    axes = list(reversed(range(spec.shape.rank)))
    return f"dense<{axes or ''}> : tensor<{len(axes)}xindex>"


def _format_shape(name: str, dimensions: Sequence[Dimension], inputs: Sequence[tf.Tensor]) -> list[str]:
    """Returns the statements that define `name` as the vector of `dimensions`."""
    if not dimensions:
        return [f"{name} = stablehlo.constant dense<> : tensor<0xi32>"]
    statements = []
    for axis, dimension in enumerate(dimensions):
        if isinstance(dimension, InputDimension):
            input_type = _format_type(inputs[dimension.input_index])
            value = (
                f"get_dimension_size %x{dimension.input_index}, dim = {dimension.axis} : ({input_type}) ->"
            )
        else:
            value = f"constant dense<{dimension}> :"
        statements.append(f"{name}_size{axis} = stablehlo.{value} tensor<i32>")
        statements.append(
            f"{name}_{axis} = stablehlo.reshape {name}_size{axis} : (tensor<i32>) -> tensor<1xi32>"
        )
    parts = ", ".join(f"{name}_{axis}" for axis in range(len(dimensions)))
    part_types = ", ".join(["tensor<1xi32>"] * len(dimensions))
    result_type = f"tensor<{len(dimensions)}xi32>"
    return [*statements, f"{name} = stablehlo.concatenate {parts}, dim = 0 : ({part_types}) -> {result_type}"]
