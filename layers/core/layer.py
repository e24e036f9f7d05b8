"""The base class of all layers, including user-defined ones."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import keras
import tensorflow as tf

from fusetape.kernels import context, logits
from fusetape.kernels.types import Nest, Shapes, TrainingFlag
from fusetape.kernels.xla.tracing import convert_with_autograph, disable_autograph, is_reachable
from fusetape.layers.core import inputs, keras_state, masks
from fusetape.layers.core.call_arguments import get_context_arguments
from fusetape.layers.core.keras_objects import Identifier, resolve_identifier
from fusetape.layers.core.randomness import seed_initializer
from fusetape.layers.core.summary import format_summary
from fusetape.layers.core.training_flag import call_with_training_flag
from fusetape.layers.core.weight_container import WeightContainer
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import is_keras_layer, is_tf_keras_tensor
from fusetape.layers.introspection.tracking import Module

# Model files store this instead of the module of a built-in layer, so that the class can move.
BUILT_IN_MODULE_KEY = "fusetape"


@dataclasses.dataclass
class Record:
    """A layer's bookkeeping, in an object that tf.Module does not track. Pickles store these names."""

    args: tuple[Any, ...]  # of the constructor call
    kwargs: dict[str, Any]
    input_spec: Any = None
    output_shape: Any = None  # None until the first call
    regularized: list[tuple[tf.Variable, Callable[..., Any]]] = dataclasses.field(default_factory=list)
    penalties: list[tf.Tensor] = dataclasses.field(default_factory=list)  # from `add_loss`
    # The ids of the modules to which the last assignment of `trainable` was applied.
    reached: set[int] = dataclasses.field(default_factory=set)
    # The context's penalty list, which identifies the forward pass that `penalties` belongs to.
    last_pass: list[tf.Tensor] | None = None


@disable_autograph
class Layer(WeightContainer):
    """A tf.Module that builds on its first call. Subclasses define `call`, and `build` if they own weights.

    The constructor's arguments are recorded, so a subclass can be saved and loaded without a `get_config`.

    Args:
        name: A Python identifier.
        dtype: A Keras dtype policy or its name, such as "mixed_bfloat16". Defaults to Keras's global policy.
        trainable: False freezes this layer and its sublayers.
        activity_regularizer: A penalty on the output, which is divided by the batch size.
        input_shape: The shape of one example, which allows reading the weights before the first call.

    Example:
        >>> class Scale(Layer):
        ...     def build(self, input_shape):
        ...         self.factor = self.add_weight("factor", input_shape[-1:], initializer="ones")
        ...
        ...     def call(self, x):
        ...         return x * self.factor
        >>> Scale()([[1.0, 2.0]]).numpy().tolist()
        [[1.0, 2.0]]
    """

    # All subclasses that have been defined, by `class_key`.
    subclasses: ClassVar[dict[str, type["Layer"]]] = {}
    # Whether float inputs are cast to the compute dtype even if the constructor receives no `dtype`.
    autocast: ClassVar[bool] = True
    # Whether outputs with the rank and leading dimensions of the first input get its padding mask.
    passes_mask: ClassVar[bool] = True
    _record: Record

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        Layer.subclasses[cls.class_key()] = cls
        if "build" in vars(cls):
            cls.build = _wrap_build(cls.build)  # type: ignore[assignment, method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer: Self = super().__new__(cls)
        layer._record = Record(args, kwargs)
        return layer

    def __init__(
        self,
        name: str | None = None,
        dtype: str | tf.DType | keras.DTypePolicy | None = None,
        trainable: bool = True,
        activity_regularizer: Identifier = None,
        input_shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__(name=name)
        policy = keras.dtype_policies.get(getattr(dtype, "name", dtype))
        self.dtype_policy = policy.name if self.autocast or dtype is not None else None
        self.compute_dtype = policy.compute_dtype
        self.variable_dtype = policy.variable_dtype
        self.activity_regularizer = resolve_identifier("regularizer", activity_regularizer)
        self.built = False
        self._trainable = trainable
        self._added_weights: list[tf.Variable] = []
        if input_shape is not None:
            self._record.input_spec = tf.TensorSpec([None, *input_shape], self.variable_dtype)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "trainable":  # tf.Module skips assigning the current value, but sublayers may differ
            object.__setattr__(self, name, value)
        else:
            tf.Module.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state for pickle and copy, without the tensors of the last forward pass."""
        state = {name: None if tf.is_symbolic_tensor(value) else value for name, value in vars(self).items()}
        state["_record"] = dataclasses.replace(self._record, penalties=[], last_pass=None, reached=set())
        state["_paths"] = [weight.path for weight in self._added_weights]
        state["_keras_state"] = keras_state.get_layer_states(tracking.get_submodules(self))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        weight_paths = self.__dict__.pop("_paths")
        layer_states = self.__dict__.pop("_keras_state")
        for weight, path in zip(self._added_weights, weight_paths, strict=True):
            weight.path = path
        keras_state.set_layer_states(tracking.get_submodules(self), layer_states)

    @classmethod
    def class_key(cls) -> str:
        """Identifies this class in model files.

        Returns:
            The module and the qualified name, such as "fusetape:Dense" or "my_layers:Scale".
        """
        module = BUILT_IN_MODULE_KEY if cls.__module__.startswith("fusetape.") else cls.__module__
        return f"{module}:{cls.__qualname__}"

    def build(self, input_shape: Shapes) -> None:
        """Creates the weights. The first call runs it. Calling it directly also builds the sublayers.

        Args:
            input_shape: The input's shape as a tuple that includes the batch axis, or a structure of those.
        """
        if not context.get_context().is_in_layer and type(self).build is Layer.build:
            self.build_for(self._create_recorded_input_spec(input_shape))

    def call(self, x: Nest) -> Any:
        """Computes the output. An override may also declare the parameters `training` and `mask`.

        Args:
            x: A tensor, or a structure of tensors. Floats have been cast to the compute dtype.

        Returns:
            A tensor, or a structure of tensors.

        Raises:
            NotImplementedError: The subclass does not override this method.
        """
        raise NotImplementedError(f"{type(self).__name__} must define call(self, x).")

    def __call__(self, x: Nest, *args: Any, training: TrainingFlag = None, **kwargs: Any) -> Any:
        """Builds the layer if necessary, and returns `call(x)`. `training` defaults to the parent layer's."""
        if not hasattr(self, "_added_weights"):
            raise RuntimeError(f"{type(self).__name__}.__init__ must call super().__init__() first.")
        outer_context = context.get_context()
        record = self._record
        if training is None:
            training = outer_context.training
        pass_penalties = outer_context.penalties if outer_context.is_in_layer else []
        if record.last_pass is not pass_penalties:
            record.last_pass = pass_penalties
            record.penalties = []
        x = inputs.map_arrays(self._apply_autocast_policy, inputs.convert_to_tensors(x))
        positional_count = 2 + len(args)  # including `self` and `x`
        kwargs = get_context_arguments(type(self).call, training, x, positional_count) | kwargs

        with context.override_context(training=training, penalties=pass_penalties), tf.name_scope(self.name):
            if not self.built:
                self.build(inputs.get_shapes(x))
                self.built = True
            if type(self).call.__module__.startswith("fusetape."):
                output = self.call(x, *args, **kwargs)
            else:
                with self._cast_weights_to_compute_dtype():
                    user_call = functools.partial(convert_with_autograph(self.call), x, *args, **kwargs)
                    output = call_with_training_flag(self, training, user_call)
            if self.passes_mask:
                masks.propagate_mask(x, output)
            if self.activity_regularizer is not None:
                self._add_activity_penalties(output)
        if any(map(is_tf_keras_tensor, tracking.iter_leaves(output))):
            self._check_no_trainable_weights()
        if record.output_shape is None:
            self._record_first_call(x, output)
        return output

    def build_for(self, input_spec: Nest) -> None:
        """Builds this layer and its sublayers by tracing a call, without executing it.

        Args:
            input_spec: A tf.TensorSpec for the input, or a structure of them.
        """
        with tracking.build_in_init_scope(self):
            tf.function(lambda x: self(x), autograph=False).get_concrete_function(input_spec)

    @disable_autograph
    def add_weight(
        self,
        name: str | None = None,
        shape: Sequence[int] = (),
        initializer: Identifier = None,
        dtype: tf.DType | None = None,
        trainable: bool = True,
        regularizer: Identifier = None,
        constraint: Identifier = None,
    ) -> tf.Variable:
        """Creates a variable that this layer tracks, trains and saves.

        Args:
            name: The last component of the weight's `path`. Defaults to `weight_0`, `weight_1` and so on.
            shape: A fully defined shape.
            initializer: A Keras initializer or its name. Defaults to "glorot_uniform" for a float dtype, and
                to "zeros" otherwise.
            dtype: Defaults to the layer's variable dtype.
            trainable: Whether training updates the weight. Only float weights are trainable.
            regularizer: A Keras regularizer or its name, whose penalty is included in `losses`.
            constraint: A Keras constraint or its name, which the optimizer applies after each update.

        Returns:
            The new tf.Variable.

        Raises:
            TypeError: `name` is not a string.
            ValueError: `shape` has an unknown dimension, or Keras does not know one of the names.
        """
        if not (name is None or isinstance(name, str)):
            raise TypeError(f"`name` must be a string. Received: {name!r}. Write add_weight(shape=...).")
        shape = tuple(tf.TensorShape(shape))
        if None in shape:
            raise ValueError(f"A weight of {self.name} must have a fully defined `shape`. Received: {shape}.")
        dtype = tf.as_dtype(dtype or self.variable_dtype)
        if initializer is None:
            initializer = "glorot_uniform" if dtype.is_floating else "zeros"
        seeded_initializer = seed_initializer(resolve_identifier("initializer", initializer))
        name = name or f"weight_{len(self._added_weights)}"
        path = f"{tf.get_current_name_scope()}/{name}".lstrip("/")
        with tf.init_scope(), tf.name_scope(""):
            weight = tf.Variable(
                lambda: seeded_initializer(shape, dtype=dtype.name),
                trainable=trainable and dtype.is_floating,
                name=path.replace("/", "."),  # Keras 3's Adafactor rejects a slash
                dtype=dtype,
                shape=shape,
                constraint=resolve_identifier("constraint", constraint),
            )
        weight.path = path  # Muon and MultiOptimizer select weights by path
        self._added_weights.append(weight)
        if regularizer is not None:
            self._record.regularized.append((weight, resolve_identifier("regularizer", regularizer)))
        return weight

    @disable_autograph
    def add_loss(self, penalty: tf.Tensor) -> None:
        """Adds a penalty to `losses` until the next forward pass. Call it from `call`.

        Args:
            penalty: A scalar tensor.
        """
        self._record.penalties.append(penalty)
        pass_penalties = context.get_context().penalties
        if pass_penalties is not None:
            pass_penalties.append(penalty)

    @property
    def losses(self) -> list[tf.Tensor]:
        """The regularization penalties of the trainable weights, and those of the latest forward pass."""
        return collect_penalties(self)

    @property
    def trainable(self) -> bool:
        """Whether training updates this layer's weights. Assigning it also sets it on every sublayer."""
        return self._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._set_trainable(value, skipped_ids=set())

    def summary(self, print_fn: Callable[[str], None] = print) -> None:
        """Prints a table of the sublayers with their output shapes and parameter counts.

        Args:
            print_fn: Called once, with the whole text.

        Raises:
            ValueError: The layer is not built, and its input shape is unknown.
        """
        self._build_from_recorded_shape()
        print_fn(format_summary(self))

    def _add_activity_penalties(self, outputs: Nest) -> None:
        for output in tf.nest.flatten(outputs):
            output = tf.cast(output, self.variable_dtype)
            penalty = self.activity_regularizer(output)
            batch_size = tf.maximum(tf.shape(output)[0], 1)
            self.add_loss(penalty / tf.cast(batch_size, output.dtype))

    def _record_first_call(self, x: Nest, output: Nest) -> None:
        """Records the input spec and the output shapes, and freezes the new sublayers of a frozen layer."""
        record = self._record
        record.input_spec = inputs.get_specs(x)
        record.output_shape = [(None, *y.shape[1:]) for y in tf.nest.flatten(output) if tf.is_tensor(y)]
        if not self.trainable:
            self._set_trainable(False, skipped_ids=record.reached)

    def _set_trainable(self, value: bool, skipped_ids: set[int]) -> None:
        modules = list(tracking.iter_modules(self, into_keras=False))
        module_ids = set(map(id, modules))
        for module in modules:
            if id(module) in skipped_ids:
                continue
            if isinstance(module, Layer):
                module._trainable = value
                module._record.reached = module_ids
            elif is_keras_layer(module):
                module.trainable = value

    def _check_no_trainable_weights(self) -> None:
        """Raises if there are any, since a tf-keras functional model would record them as constants."""
        if weights := tracking.get_trainable_weights(self):
            raise ValueError(
                f"{self.name} was called on a Keras Input, so {tracking.get_variable_name(weights[0])} would "
                "stay untrained. Wrap the layer in fusetape.layers.keras.ModuleLayer."
            )

    def _build_from_recorded_shape(self) -> None:
        record = self._record
        if record.output_shape is not None:
            return
        if record.input_spec is not None and not context.get_context().is_in_layer:
            self.build_for(record.input_spec)
        elif not self.built and any(map(_needs_build, tracking.iter_modules(self))):
            raise ValueError(
                f"{self.name} has no weights yet. Call it on a batch first, or "
                "build it with its input's shape, as in model.build((None, 784))."
            )

    def _create_recorded_input_spec(self, input_shape: Shapes) -> Any:
        return inputs.map_shapes(lambda shape: tf.TensorSpec(shape, self.variable_dtype), input_shape)

    def _apply_autocast_policy(self, x: tf.Tensor) -> tf.Tensor:
        """Casts a float input to the compute dtype, if the layer has a dtype policy."""
        if self.dtype_policy and x.dtype.is_floating:
            return logits.cast_output(x, self.compute_dtype)
        return x

    def _cast_weights_to_compute_dtype(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which trainable weight attributes have the compute dtype, as in Keras."""
        if self.compute_dtype == self.variable_dtype:
            return contextlib.nullcontext()
        cast_weights = {}
        for name, value in vars(self).items():
            if isinstance(value, tf.Variable) and value.trainable:
                cast_weights[name] = tf.cast(value, self.compute_dtype)
        return tracking.patch_attributes(self, **cast_weights)


def collect_penalties(model: Module) -> list[tf.Tensor]:
    """Returns the regularization penalties of all fusetape and Keras layers in `model`."""
    penalties = []
    for module in tracking.iter_modules(model, into_keras=False):
        if isinstance(module, Layer):
            penalties.extend(module._record.penalties)
            for weight, regularizer in module._record.regularized:
                if module.trainable and weight.trainable:
                    penalties.append(regularizer(weight))
        elif is_keras_layer(module):
            penalties.extend(module.losses)
    return [penalty for penalty in penalties if is_reachable(penalty)]


def _needs_build(module: Module) -> bool:
    return not getattr(module, "built", True) and type(module).build is not Layer.build


def _wrap_build(build: Callable[[Layer, Any], None]) -> Callable[[Layer, Any], None]:
    """Wraps a subclass's `build`, so that a direct call builds only once and records the input spec.

    Checkpoints store the checksum of a user's method under the name of the closure variable, `build`.
    """

    @functools.wraps(build)
    def wrapper(layer: Layer, input_shape: Shapes) -> None:
        if context.get_context().is_in_layer:
            with tf.init_scope():
                build(layer, input_shape)
            layer.built = True
        elif not layer.built:
            with context.override_context(training=False, penalties=[]), tf.name_scope(layer.name):
                wrapper(layer, input_shape)
            layer._record.input_spec = layer._create_recorded_input_spec(input_shape)

    return wrapper
