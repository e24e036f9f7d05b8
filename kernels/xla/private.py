"""Every use of the private API of TensorFlow, NumPy and SciPy. It is why TensorFlow and SciPy are pinned."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from numpy._core._multiarray_umath import __cpu_features__ as cpu_features
from tensorflow import Tensor
from tensorflow.compiler.tf2xla.python.xla import (
    call_module,
    dynamic_slice,
    dynamic_update_slice,
    optimization_barrier,
)
from tensorflow.compiler.xla.service.hlo_pb2 import HloProto
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.lite.python.convert_phase import ConverterError
from tensorflow.python import pywrap_tfe
from tensorflow.python.distribute import distribute_lib, values_util
from tensorflow.python.eager import backprop, execute, forwardprop, forwardprop_util, record
from tensorflow.python.eager.context import context as eager_context
from tensorflow.python.eager.context import global_seed
from tensorflow.python.eager.execute import quick_execute
from tensorflow.python.eager.polymorphic_function.tracing_compilation import trace_function
from tensorflow.python.framework.ops import _gradient_registry, get_gradient_function
from tensorflow.python.framework.random_seed import _graph_to_seed_dict
from tensorflow.python.framework.smart_cond import smart_constant_value as get_constant_value
from tensorflow.python.ops import stateful_random_ops
from tensorflow.python.ops.resource_variable_ops import default_variable_creator_v2 as create_plain_variable
from tensorflow.python.ops.summary_ops_v2 import _summary_state
from tensorflow.python.saved_model.save_context import in_save_context as is_exporting
from tensorflow.python.saved_model.save_context import save_context
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

from fusetape.kernels.xla.patches import SharedPatch

__all__ = [
    "ConverterError",
    "FunctionDef",
    "HloProto",
    "NodeDef",
    "XSpace",
    "call_module",
    "cpu_features",
    "create_plain_variable",
    "dynamic_slice",
    "dynamic_update_slice",
    "eager_context",
    "get_constant_value",
    "global_seed",
    "is_exporting",
    "optimization_barrier",
    "quick_execute",
]

compute_builtin_jvp = forwardprop._jvp_dispatch


def enter_export() -> contextlib.AbstractContextManager[None]:
    """Returns the context in which `tf.saved_model.save` traces functions. It has traces of its own."""
    return save_context(tf.saved_model.SaveOptions())


def copy_op(op: tf.Operation, inputs: Sequence[Tensor], name: str | None = None) -> list[Tensor]:
    """Emits `op` on `inputs` into the current graph. `tf.function` keeps side effects in program order."""
    # "_class" names other ops of the source graph.
    attributes = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
    dtypes = [y.dtype for y in op.outputs]
    graph = tf.compat.v1.get_default_graph()
    copy = graph._create_op_internal(op.type, list(inputs), dtypes, name=name or op.name, attrs=attributes)
    return list(copy.outputs)


def execute_op(op: tf.Operation, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Runs `op` eagerly on other inputs, and returns its outputs."""
    outputs = quick_execute(op.type, len(op.outputs), inputs, _flatten_attributes(op), eager_context())
    return list(outputs or ())


def read_variables(variables: Sequence[tf.Variable]) -> list[Tensor]:
    """Reads variables of one device in a single eager op, which is much faster than one op for each."""
    handles = [variable.handle for variable in variables]
    attributes = "N", len(handles), "dtypes", [variable.dtype.as_datatype_enum for variable in variables]
    return list(quick_execute("_ReadVariablesOp", len(handles), handles, attributes, eager_context()))


def record_gradient(op: tf.Operation, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Records a copy of `op`, with these `inputs` and `outputs`, on the active tapes and accumulators."""
    execute.record_gradient(op.type, list(inputs), _flatten_attributes(op), list(outputs))


def _flatten_attributes(op: tf.Operation) -> tuple[object, ...]:
    """Returns the attributes in the OpDef of `op` as alternating names and values."""
    names = [attribute.name for attribute in op.op_def.attr]
    return tuple(item for name in names for item in (name, op.get_attr(name)))


def copy_called_functions(op: tf.Operation) -> None:
    """Lets a copy of `op` call the functions in its attributes."""
    if any(attribute.type in ("func", "list(func)") for attribute in op.op_def.attr):
        for function in op.graph._functions.values():
            tf.compat.v1.get_default_graph()._add_function_recursive(function)


def get_function(op: tf.Operation, name: str) -> Any:
    """Returns the function called `name` in an attribute of `op`, which has a `graph` and a definition."""
    graph = op.graph
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    return graph._get_function(name)


def get_optimized_hlo(function_name: str, device: str, inputs: Sequence[Tensor]) -> str:
    """Compiles a registered function for the eager tensors `inputs`, and returns its HLO text."""
    hlo = eager_context().get_compiler_ir(device, None, function_name, [], list(inputs), "optimized_hlo")
    return str(hlo.decode())


def bypass_function_variable_creator() -> contextlib.AbstractContextManager[None]:
    """Returns a scope that creates ordinary variables, for which a `tf.function` does not trace again."""
    # A higher priority runs first. A tf.function's creator has 50, and a strategy's or a user's has 100.
    graph = tf.compat.v1.get_default_graph()
    return graph._variable_creator_scope(lambda _, **options: create_plain_variable(**options), priority=51)


def has_static_variable_shape(handle: Tensor) -> bool:
    """Returns whether the resource behind `handle` is declared with a fully defined shape."""
    handle_data = getattr(handle, "_handle_data", None)
    if not (handle_data and handle_data.shape_and_type):
        return False
    return tf.TensorShape(handle_data.shape_and_type[0].shape).is_fully_defined()


def get_value_shape(tensor: Tensor) -> object:
    """Returns the shapes of the resource if `tensor` is a handle, and else the shape of `tensor`."""
    handle_data = getattr(tensor, "_handle_data", None)
    if handle_data:
        return [entry.shape for entry in handle_data.shape_and_type]
    return tensor.shape


def get_input_datasets(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Returns the datasets that `dataset` reads from."""
    return list(dataset._inputs())


def unregister_custom_gradient(op: tf.Operation) -> None:
    """Removes any custom gradient of `op` from TensorFlow's registry, which would keep its graph alive."""
    if op.type == "IdentityN":
        _gradient_registry._registry.pop(_get_gradient_name(op), None)


def _tie_gradient_to_graph(op: tf.Operation) -> None:
    """Makes the graph own the custom gradient of `op`, and leaves a weak reference in the registry."""
    name = _get_gradient_name(op)
    entry = _gradient_registry._registry[name]
    op.graph._fusetape_gradients = getattr(op.graph, "_fusetape_gradients", [])
    op.graph._fusetape_gradients.append(entry["type"])
    entry["type"] = weakref.proxy(entry["type"], lambda _: _gradient_registry._registry.pop(name, None))


def _get_gradient_name(op: tf.Operation) -> str:
    return str(op.node_def.attr["_gradient_op_type"].s.decode())


def set_gradient(op_type: str, gradient: Callable[..., Sequence[Tensor | None]] | None) -> None:
    """Registers `gradient` for an op that has none in TensorFlow, or removes it if `gradient` is None."""
    _gradient_registry._registry.pop(op_type, None)
    if gradient is not None:
        _gradient_registry.register(gradient, op_type)


@contextlib.contextmanager
def mark_ops(marker: str) -> Iterator[None]:
    """Sets the boolean attribute `marker` on each op that is traced inside, and later on its gradient ops.

    TensorFlow passes no attribute on to gradient ops, so each op's gradient function is wrapped to enter
    this context again. That does not cover a tape's gradient of a `tf.function` or `tf.custom_gradient` that
    is called inside. `marker` must start with an underscore, like any attribute outside the OpDef.
    """
    graph = tf.compat.v1.get_default_graph()
    first_index = len(graph.get_operations())
    with graph._attr_scope({marker: AttrValue(b=True)}), _create_tape_patch(marker):
        yield
    # `tf.gradients`, which differentiates calls, loops and conditionals, asks the op for its gradient.
    for op in graph.get_operations()[first_index:]:
        with contextlib.suppress(LookupError):
            if gradient_function := get_gradient_function(op):
                op._gradient_function = mark_ops(marker)(gradient_function)


def set_op_attributes(attributes: Mapping[str, int]) -> contextlib.AbstractContextManager[None]:
    """Returns a context that sets bool or int `attributes` on each op that is added to the current graph."""
    values = {
        name: AttrValue(b=x) if isinstance(x, bool) else AttrValue(i=x) for name, x in attributes.items()
    }
    return tf.compat.v1.get_default_graph()._attr_scope(values)


@functools.cache
def _create_tape_patch(marker: str) -> SharedPatch:
    """Returns a patch under which tapes record each marked op with a gradient function that marks its ops."""

    def record_op(op_type: str, inputs: Sequence[Tensor], attributes: Any, outputs: Sequence[Tensor]) -> None:
        backprop.record_gradient(op_type, inputs, attributes, outputs)
        graph = tf.compat.v1.get_default_graph()
        if tf.executing_eagerly() or marker not in graph._attr_scope_map:
            return
        name_scope = graph.get_name_scope()

        @mark_ops(marker)
        def compute_gradients(*upstream: Tensor) -> list[Tensor | None]:
            gradients = backprop._gradient_function(
                op_type, attributes, len(inputs), inputs, outputs, upstream, None, name_scope
            )
            return tf.nest.flatten(gradients)

        # This supersedes the first record on the tapes, and leaves the accumulators' tangents as they are.
        record.record_operation_backprop_only(op_type, outputs, inputs, compute_gradients)

    return SharedPatch(
        apply=lambda: setattr(execute, "record_gradient", record_op),
        revert=lambda: setattr(execute, "record_gradient", backprop.record_gradient),
    )


def count_automatic_seeds(graph: tf.Graph) -> int:
    """Returns the op seed that the next random op of `graph` gets if there is only a global seed."""
    return int(_graph_to_seed_dict.get(graph, 0))


def set_first_automatic_seed(get_first_seed: Callable[[], int] | None) -> None:
    """Makes each graph count its automatic op seeds from `get_first_seed()`, or from 0 if that is None."""
    vars(_graph_to_seed_dict).pop("setdefault", None)
    if get_first_seed is not None:
        setdefault = _graph_to_seed_dict.setdefault
        _graph_to_seed_dict.setdefault = lambda graph, _: setdefault(graph, get_first_seed())


def get_summary_state() -> tuple[object, object, object]:
    """Returns this thread's default summary writer, the condition of `record_if`, and the default step."""
    return _summary_state.writer, _summary_state.is_recording, _summary_state.step


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Like `tf.custom_gradient`, but in a graph forward mode also uses the gradient, not the forward ops."""

    @tf.custom_gradient
    def apply_with_gradient(*inputs: Tensor) -> tuple[Any, Callable[..., Any]]:
        with record.stop_recording():
            outputs, backward = function(*inputs)
        if not tf.executing_eagerly():
            record.record_operation_forwardprop_only(
                "custom",
                tf.nest.flatten(outputs),
                list(inputs),
                lambda *upstream: tf.nest.flatten(backward(*upstream)),
                None,
            )
        return outputs, backward

    @functools.wraps(function)
    def apply_function(*inputs: Tensor) -> Any:
        outputs = apply_with_gradient(*inputs)
        if not tf.executing_eagerly():
            first_output = tf.nest.flatten(outputs, expand_composites=True)[0]
            _tie_gradient_to_graph(first_output.op)
        return outputs

    return apply_function


def _record_with_gradient_scope(
    op_type: str,
    outputs: Any,
    inputs: Any,
    backward_function: Callable[..., Any],
    forward_function: Any = None,
) -> None:
    """Names the ops of `backward_function` after the current scope, as a tape does for a built-in op."""
    scope = f"gradient_tape/{tf.get_current_name_scope()}".rstrip("/")

    def call_backward(*upstream: Tensor) -> Any:
        with tf.name_scope(f"{scope}/"):
            return backward_function(*upstream)

    _record_operation(op_type, outputs, inputs, call_backward, forward_function)


_record_operation = record.record_operation
# Without it, the gradient ops of a `tf.custom_gradient` or a `tf.function` are not named after their layer.
GRADIENT_SCOPE_PATCH = SharedPatch(
    apply=lambda: setattr(record, "record_operation", _record_with_gradient_scope),
    revert=lambda: setattr(record, "record_operation", _record_operation),
)


def has_tangents(tensors: Sequence[Tensor]) -> bool:
    """Returns whether an active `ForwardAccumulator` has a tangent for any of `tensors`."""
    return bool(forwardprop_util.pack_tangents(list(tensors)).tangents)


def set_jvp_function(compute_jvp: Callable[..., Sequence[Tensor | None]]) -> None:
    """Makes every `ForwardAccumulator` call `compute_jvp`, with the arguments of `compute_builtin_jvp`."""
    pywrap_tfe.TFE_Py_RegisterJVPFunction(compute_jvp)


def trace_builtin_jvp(*arguments: object) -> tf.types.experimental.ConcreteFunction:
    """Returns the function that `compute_builtin_jvp` would call for `arguments`."""
    return trace_function(arguments, tracing_options=forwardprop._jvp_exact_config)


def may_be_differentiated(tensors: Sequence[Tensor]) -> bool:
    """Returns whether a tape watches any of `tensors`, or may watch the loop or branch that they are in."""
    is_in_control_flow = tf.compat.v1.get_default_graph().is_control_flow_graph
    return bool(is_in_control_flow or record.should_record_backprop(list(tensors)))


def is_creating_custom_gradient() -> bool:
    """Returns whether the IdentityN op that is being created carries a `tf.custom_gradient`."""
    return "IdentityN" in tf.compat.v1.get_default_graph()._gradient_override_map


def run_lbfgs_iteration(*arguments: object) -> None:
    """Advances SciPy's L-BFGS-B. Unlike `minimize`, it keeps all of its state in the caller's arrays."""
    from scipy.optimize._lbfgsb import setulb  # here, because it is slow to import

    setulb(*arguments)


@contextlib.contextmanager
def leave_strategy_scope() -> Iterator[None]:
    """Runs the enclosed code as if no distribution strategy's scope had been entered."""
    if not tf.distribute.has_strategy():
        yield
        return
    graph = tf.compat.v1.get_default_graph()
    modes = graph._distribution_strategy_stack
    creators = graph._variable_creator_stack
    graph._distribution_strategy_stack = []
    graph._variable_creator_stack = [x for x in creators if x[1].__module__ != distribute_lib.__name__]
    try:
        yield
    finally:
        graph._distribution_strategy_stack = modes
        graph._variable_creator_stack = creators


_uses_primary_copies = contextvars.ContextVar("uses_primary_copies", default=False)
_is_saving_non_distributed = values_util.is_saving_non_distributed
_get_replica_id = stateful_random_ops.get_replica_id


@contextlib.contextmanager
def use_primary_copies() -> Iterator[None]:
    """Makes this thread see one device: each distributed variable acts as its first copy, as in an export,
    and each strategy, such as the one that an optimizer keeps, acts as the default one."""
    with leave_strategy_scope(), _PRIMARY_COPIES_PATCH:
        token = _uses_primary_copies.set(True)
        try:
            yield
        finally:
            _uses_primary_copies.reset(token)


def _patch_strategies() -> None:
    def get_extended(strategy: tf.distribute.Strategy) -> object:
        source = distribute_lib._get_default_strategy() if _uses_primary_copies.get() else strategy
        return vars(source)["_extended"]

    def set_extended(strategy: tf.distribute.Strategy, extended: object) -> None:
        vars(strategy)["_extended"] = extended

    distribute_lib._get_default_strategy()  # which is created at its first use
    distribute_lib.StrategyBase._extended = property(get_extended, set_extended)
    values_util.is_saving_non_distributed = lambda: _uses_primary_copies.get() or _is_saving_non_distributed()
    # A `tf.random.Generator` from a strategy's scope hashes any replica id into its key, even 0.
    stateful_random_ops.get_replica_id = lambda: None if _uses_primary_copies.get() else _get_replica_id()


def _restore_strategies() -> None:
    del distribute_lib.StrategyBase._extended
    values_util.is_saving_non_distributed = _is_saving_non_distributed
    stateful_random_ops.get_replica_id = _get_replica_id


_PRIMARY_COPIES_PATCH = SharedPatch(_patch_strategies, _restore_strategies)


def get_variable_copies(variable: tf.Variable) -> Sequence[tf.Variable]:
    """Returns the local copies of the distributed variable that `variable` is one of, or else only itself."""
    return getattr(_get_container(variable), "values", [variable])


def is_summed_on_read(variable: tf.Variable) -> bool:
    """Returns whether `variable` is a copy of a distributed variable whose value is the sum of its copies."""
    container = _get_container(variable)
    is_synchronized = (
        container is not None and container.synchronization == tf.VariableSynchronization.ON_READ
    )
    return bool(is_synchronized and container.aggregation == tf.VariableAggregation.SUM)


def _get_container(variable: tf.Variable) -> Any:
    reference = getattr(variable.handle, "_distributed_container", None)
    return reference and reference()


def abort_collective_ops(message: str) -> None:
    """Makes every running and future collective op of this process raise `AbortedError`."""
    eager_context().abort_collective_ops(tf.errors.ABORTED, message)
