"""ModuleLayer, Switch and MixtureOfExperts for both Keras 3 and tf-keras, as mixins."""

import json
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from fusetape.kernels import context
from fusetape.kernels.ops.attention_positions import allow_unequal_lengths
from fusetape.kernels.ops.switch import flatten_leading_axes
from fusetape.kernels.types import Json, Nest, Shapes, TrainingFlag
from fusetape.kernels.xla.tracing import disable_autograph
from fusetape.layers import mixture_of_experts as mixture
from fusetape.layers.bindings.mixin import Mixin
from fusetape.layers.bindings.shared_weight_check import WeightOwnership, get_weight_ownerships
from fusetape.layers.bindings.variables import wrap_as_keras_variable
from fusetape.layers.core import calling, inputs, masks
from fusetape.layers.core.layer import Layer, collect_penalties
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import is_keras_layer
from fusetape.layers.introspection.tracking import Module
from fusetape.layers.saving import model_keys as keys
from fusetape.layers.saving import models
from fusetape.layers.sequential import Sequential
from fusetape.layers.switch import Branch, call_switch, validate_branches


@disable_autograph
class _Container(Mixin):
    """Builds its sublayers by calling them on zeros, for which it records the dtypes of its inputs."""

    _input_dtypes = ""  # separated by spaces

    def __call__(self, x: Nest, *args: Any, **kwargs: Any) -> Any:
        if not self.built:
            self._input_dtypes = " ".join(map(_get_dtype_name, tf.nest.flatten(x)))
        return super().__call__(x, *args, **kwargs)

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> None:
        """Computes no mask, since the sublayers have already attached theirs to the outputs.

        Args:
            inputs: Unused.
            mask: Unused.
        """

    def get_config(self) -> dict[str, Any]:
        return dict(super().get_config()) | {keys.KERAS_INPUT_DTYPES: self._input_dtypes}

    @classmethod
    def _create_from_config(cls, first_argument: object, config: dict[str, Any]) -> Any:
        input_dtypes = config.pop(keys.KERAS_INPUT_DTYPES)
        layer = cls(first_argument, **config)
        layer._input_dtypes = input_dtypes
        return layer

    def _create_zero_inputs(self, input_shape: Shapes) -> Any:
        """Returns zeros of the recorded dtypes, with size 1 for each unknown dimension."""
        specs = inputs.map_shapes(lambda shape: tf.TensorSpec([size or 1 for size in shape]), input_shape)
        flat_specs = tf.nest.flatten(specs)
        dtype_names = self._input_dtypes.split() or [keys.KERAS_ANY_FLOAT_DTYPE] * len(flat_specs)
        zeros = []
        for spec, dtype_name in zip(flat_specs, dtype_names, strict=True):
            dtype = self.compute_dtype if dtype_name == keys.KERAS_ANY_FLOAT_DTYPE else dtype_name
            zeros.append(tf.zeros(spec.shape, dtype))
        return tf.nest.pack_sequence_as(specs, zeros)


class ModuleLayer(_Container):
    """Wraps a `layers.Layer` or any tf.Module as a Keras layer, so that Keras trains and saves its weights.

    Args:
        module: A callable tf.Module. No other ModuleLayer in the same model may share one of its weights.
        **kwargs: The arguments of Keras's Layer.

    Raises:
        TypeError: `module` is not a callable tf.Module.
    """

    _weight_ownerships: Sequence[WeightOwnership] = ()

    def __init__(self, module: tf.Module, **kwargs: Any) -> None:
        if not (isinstance(module, tf.Module) and callable(module)):
            raise TypeError(f"`module` must be a callable tf.Module. Received: {module!r}.")
        if isinstance(module, Layer):  # which casts its own inputs
            kwargs = {"dtype": module.dtype_policy, "autocast": False} | kwargs
        super().__init__(**kwargs)
        object.__setattr__(self, "module", module)  # hidden from Keras, which would track only part of it

    def build(self, input_shape: Shapes) -> None:
        """Builds the module by calling it on zeros, and registers its weights with Keras.

        Args:
            input_shape: The input's shape, or a structure of shapes.
        """
        with tf.init_scope(), allow_unequal_lengths():
            calling.call_layer(self.module, self._create_zero_inputs(input_shape), False)
            self.module_weights = self._convert_module_weights()
        object.__setattr__(self, "_weight_ownerships", get_weight_ownerships(self.module))

    @disable_autograph
    def call(self, inputs: Nest, training: TrainingFlag = None, mask: Nest = None, **kwargs: Any) -> Any:
        """Calls the module, and adds its penalties to `losses`.

        Args:
            inputs: A tensor, or a structure of tensors.
            training: The training flag to pass to the module.
            mask: The padding masks of `inputs`.
            **kwargs: Further arguments of a `layers.Layer`, such as the `attention_mask` of an `Attention`.

        Returns:
            The module's output.

        Raises:
            TypeError: There are `kwargs`, but the module is not a `layers.Layer`.
            ValueError: Another ModuleLayer in the same graph shares one of the module's weights.
        """
        for ownership in self._weight_ownerships:
            ownership.record_call(self)
        inputs = masks.attach_masks(inputs, mask)
        if isinstance(self.module, Layer):
            output = self.module(inputs, training=training or False, **kwargs)
        elif kwargs:
            raise TypeError(
                f"{self.name} passes keyword arguments only to a layers.Layer. Received: {[*kwargs]}."
            )
        else:
            output = calling.call_layer(self.module, inputs, training or False)
        if context.get_context().row_penalties is None:  # a Switch collects the penalties of its branches
            for penalty in collect_penalties(self.module):
                self.add_loss(penalty)
        return output

    @property
    def trainable_weights(self) -> list[Any]:
        """The weights that are frozen neither in Keras nor inside the module."""
        weights: list[Any] = super().trainable_weights
        if self.keras_module is keras:
            return weights
        # tf-keras reads the variable's own flag, which freezing a layer inside the module does not clear.
        module_weights = tracking.get_trainable_weights(self.module)
        trainable_ids = {id(tracking.get_tf_variable(weight)) for weight in module_weights}
        return [weight for weight in weights if id(weight) in trainable_ids]

    @property
    def non_trainable_weights(self) -> list[Any]:
        """The weights of the module that are not in `trainable_weights`."""
        trainable_ids = {id(tracking.get_tf_variable(weight)) for weight in self.trainable_weights}
        weights = getattr(self, "module_weights", ())  # which `build` creates
        return [weight for weight in weights if id(tracking.get_tf_variable(weight)) not in trainable_ids]

    def get_config(self) -> dict[str, Any]:
        """Serializes the layer.

        Returns:
            The Keras config, with the description of a `layers.Layer` or the class name of another module.

        Raises:
            ValueError: Another ModuleLayer in the model being saved shares one of the module's weights.
        """
        for ownership in self._weight_ownerships:
            ownership.record_save(self)
        description: object = type(self.module).__name__
        if isinstance(self.module, Layer):
            description = models.serialize_model(self.module)
        # A string, so that Keras does not deserialize the description's dicts as its own objects.
        return super().get_config() | {keys.KERAS_MODULE: json.dumps(description)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """Recreates a layer from its config.

        Args:
            config: The result of `get_config`.

        Returns:
            A ModuleLayer around a new module.

        Raises:
            ValueError: The module was a tf.Module other than a `layers.Layer`.
        """
        config = dict(config)
        description = json.loads(config.pop(keys.KERAS_MODULE))
        if isinstance(description, str):
            raise ValueError(
                f"{description} is a plain tf.Module, which does not record its arguments. Build the model "
                "in code and call load_weights on this file, or make it a subclass of layers.Layer."
            )
        return cls._create_from_config(models.deserialize_model(description), config)

    def _convert_module_weights(self) -> list[Any]:
        """Returns the module's weights as this Keras package's variable type, sharing their storage."""
        weights = tracking.get_weights(self.module)
        if self.keras_module is not keras:
            return [tracking.get_tf_variable(weight) for weight in weights]
        owners = tracking.get_weight_owners(self.module)
        return [
            wrap_as_keras_variable(weight, index, owners.get(id(weight)))
            for index, weight in enumerate(weights)
        ]


class _Router(_Container):
    """Routes examples through a list of branches."""

    # The name of that list as a constructor argument, an attribute and a config key.
    _BRANCHES_NAME: str

    def __init__(self, branches: Sequence[Any], **kwargs: Any) -> None:
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        branches = validate_branches(branches, self._BRANCHES_NAME)
        setattr(self, self._BRANCHES_NAME, [self._convert_to_keras_layer(branch) for branch in branches])

    def get_config(self) -> dict[str, Any]:
        """Serializes the layer.

        Returns:
            The Keras config, which includes the config of each branch.
        """
        config = super().get_config()
        branches = getattr(self, self._BRANCHES_NAME)
        config[self._BRANCHES_NAME] = list(map(self.keras_module.saving.serialize_keras_object, branches))
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """Recreates a layer from its config.

        Args:
            config: The result of `get_config`.

        Returns:
            An unbuilt layer with new branches.
        """
        config = dict(config)
        branch_configs = map(_use_registered_class_names, config.pop(cls._BRANCHES_NAME))
        branches = list(map(cls.keras_module.layers.deserialize, branch_configs))
        return cls._create_from_config(branches, config)

    def _build_branches(self, examples: Nest) -> None:
        with context.override_context(row_penalties=[]), allow_unequal_lengths():
            for layer in getattr(self, self._BRANCHES_NAME):
                Branch(layer, training=False)((examples, {}))

    def _convert_to_keras_layer(self, branch: Module) -> Any:
        if isinstance(branch, self.keras_module.layers.Layer):
            return branch
        if not isinstance(branch, tf.Module):
            if is_keras_layer(branch):
                raise TypeError(
                    f"The branch {branch.name} is a Keras 3 layer, but this {type(self).__name__} is a "
                    "tf-keras layer. Use one Keras package for both."
                )
            # A Lambda layer would not do: Keras would save its code, and then reject it on loading.
            branch = Sequential([branch])
        module_layer_class = self.keras_module.saving.get_registered_object(
            f"{keys.KERAS_PACKAGE}>ModuleLayer"
        )
        return module_layer_class(branch)


class Switch(_Router):
    """Called on `[x, index]`, routes example i of x through `branches[index[i]]`. See `kernels.switch`.

    Args:
        branches: Keras layers, fusetape layers, modules or functions, whose outputs have one shape.
        **kwargs: The arguments of Keras's Layer.

    Raises:
        TypeError: A branch is not callable, or is a Keras 3 layer in a tf-keras Switch.
    """

    _BRANCHES_NAME = keys.KERAS_BRANCHES

    def __init__(self, branches: Sequence[Any], **kwargs: Any) -> None:
        super().__init__(branches, **kwargs)

    def build(self, input_shape: Shapes) -> None:
        """Builds every branch by calling it on zeros.

        Args:
            input_shape: The shapes of `x` and of `index`.
        """
        x, index = self._create_zero_inputs(input_shape)
        # The declared shape distinguishes a last dimension of 1 from an unknown one, and the zeros do not.
        index_shape: Any = input_shape[1]
        routed_rank = index.shape.rank
        if len(index_shape) > 1 and index_shape[-1] == 1:
            routed_rank -= 1
        self._build_branches(flatten_leading_axes(x, routed_rank))

    @disable_autograph
    def call(self, inputs: Nest, training: TrainingFlag = None, mask: Nest = None) -> Any:
        """Routes each example through its branch.

        Args:
            inputs: The pair `[x, index]`.
            training: The training flag to pass to the branches.
            mask: The padding masks of `inputs`.

        Returns:
            The outputs of the branches, in the order of the examples.
        """
        return call_switch(self, masks.attach_masks(inputs, mask), training or False)


class MixtureOfExperts(_Router):
    """Routes each token through the experts that a learned router selects. See `layers.MixtureOfExperts`.

    Args:
        experts: Keras layers, fusetape layers, modules or functions, whose outputs have one shape.
        top_k: The number of experts for each token.
        balance: The weight of the load-balancing penalty in `losses`.
        **kwargs: The arguments of Keras's Layer.

    Raises:
        TypeError: An expert is not callable, or is a Keras 3 layer in a tf-keras mixture.
        ValueError: `top_k` is not between 1 and the number of experts, or `balance` is negative.
    """

    _BRANCHES_NAME = keys.KERAS_EXPERTS

    def __init__(
        self, experts: Sequence[Any], top_k: int = 2, balance: float = mixture.DEFAULT_BALANCE, **kwargs: Any
    ) -> None:
        super().__init__(experts, **kwargs)
        self.top_k, self.balance = mixture.validate_mixture_options(len(experts), top_k, balance)

    def build(self, input_shape: Shapes) -> None:
        """Creates the router's weights, and builds every expert by calling it on zeros.

        Args:
            input_shape: The input's shape, whose last dimension must be known.
        """
        if self.keras_module is keras:
            mixture.add_router_weights(self, input_shape, autocast=False)
        else:
            mixture.add_router_weights(self, input_shape, experimental_autocast=False)
        tokens = flatten_leading_axes(self._create_zero_inputs(input_shape), len(input_shape) - 1)
        self._build_branches(tokens)

    @disable_autograph
    def call(self, inputs: tf.Tensor, training: TrainingFlag = None, mask: Nest = None) -> Any:
        """Routes each token through its experts, and adds the load-balancing penalty to `losses`.

        Args:
            inputs: A tensor with the features of each token along its last axis.
            training: The training flag to pass to the experts.
            mask: The padding mask of `inputs`.

        Returns:
            For each token, the sum of its experts' outputs weighted by their gates.
        """
        return mixture.call_mixture(self, masks.attach_masks(inputs, mask), training or False)

    def get_config(self) -> dict[str, Any]:
        """Serializes the layer.

        Returns:
            The Keras config, which includes the config of each expert.
        """
        return super().get_config() | {"top_k": self.top_k, "balance": self.balance}


def _get_dtype_name(x: object) -> str:
    dtype = tf.as_dtype(getattr(x, "dtype", "float32"))
    return keys.KERAS_ANY_FLOAT_DTYPE if dtype.is_floating else dtype.name


def _use_registered_class_names(config: Json) -> Any:
    """Returns a Keras config with each `class_name` of a custom class replaced by its registered name.

    tf-keras reads an .h5 file by class names alone, and would load a drop-in Dense as the built-in one.
    """
    if isinstance(config, list):
        return [_use_registered_class_names(item) for item in config]
    if not isinstance(config, dict):
        return config
    config = {key: _use_registered_class_names(value) for key, value in config.items()}
    registered_name = config.get("registered_name") or ""
    if ">" in registered_name:
        config["class_name"] = registered_name
    return config
