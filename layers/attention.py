"""The multi-head Attention layer."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.activations.registry import get_activation
from fusetape.kernels.context import get_context
from fusetape.kernels.ops import attention_positions as alignment
from fusetape.kernels.ops.attention import attention_op
from fusetape.kernels.ops.attention_positions import PositionOffset
from fusetape.kernels.ops.attention_validation import validate_operands
from fusetape.kernels.ops.cached_attention import KeyValueCache, create_empty_cache
from fusetape.kernels.ops.dense import dense_op
from fusetape.kernels.ops.dropout import validate_rate
from fusetape.kernels.ops.rotary import rotary_op, rotate_from_offset
from fusetape.kernels.types import Nest, Shapes, TensorLike, TrainingFlag
from fusetape.kernels.xla.tracing import get_shape_list
from fusetape.layers.attention_cache import AttentionOperands, attend_with_cache
from fusetape.layers.core import keras_objects, masks
from fusetape.layers.core.keras_objects import Identifier
from fusetape.layers.core.layer import Layer
from fusetape.layers.core.randomness import SeedStream, get_call_seed, seed_initializer
from fusetape.layers.dense import validate_positive_integer


class Attention(Layer):
    """Multi-head self-attention or cross-attention, with optional grouped queries and rotary positions.

    `layer(x)` computes self-attention. `layer([x, context])`, or `layer(x, context)`, computes
    cross-attention. Padding positions are never attended to. The weights have the shapes and order of
    Keras's `MultiHeadAttention`, so `set_weights` transfers them.

    Args:
        num_heads: The number of query heads.
        key_dim: The depth of each head. Defaults to the input width divided by `num_heads`.
        num_key_value_heads: The number of key and value heads, which must divide `num_heads`. A smaller
            number selects grouped-query attention. Defaults to `num_heads`.
        dropout: The dropout rate of the attention weights during training.
        is_causal: Whether position i attends only to positions 0 to i.
        rotary: Whether to apply rotary position embeddings to the queries and keys.
        max_wavelength: The maximum wavelength of the rotary position embeddings.
        use_bias: Whether the four projections have biases.
        kernel_initializer: The Keras initializer of the four projection kernels, or its name.
        seed: The seed of the dropout masks.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Raises:
        TypeError: If a head count or `key_dim` is not an integer.
        ValueError: If a head count or `key_dim` is less than 1, `num_key_value_heads` does not divide
            `num_heads`, or `dropout` is outside [0, 1].

    Example:
        >>> layer = Attention(num_heads=2, is_causal=True, rotary=True)
        >>> layer(tf.ones((3, 5, 8))).shape
        TensorShape([3, 5, 8])
    """

    def __init__(
        self,
        num_heads: int,
        key_dim: int | None = None,
        *,
        num_key_value_heads: int | None = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        rotary: bool = False,
        max_wavelength: float = 10_000.0,
        use_bias: bool = True,
        kernel_initializer: Identifier = "glorot_uniform",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = validate_positive_integer(num_heads, "num_heads")
        self.key_dim = None if key_dim is None else validate_positive_integer(key_dim, "key_dim")
        if num_key_value_heads is None:
            num_key_value_heads = num_heads
        self.num_key_value_heads = validate_positive_integer(num_key_value_heads, "num_key_value_heads")
        if num_heads % num_key_value_heads:
            raise ValueError(
                "`num_heads` must be a multiple of `num_key_value_heads`. "
                f"Received: num_heads={num_heads}, num_key_value_heads={num_key_value_heads}."
            )
        self.dropout = validate_rate(dropout)
        self.is_causal = is_causal
        self.use_bias = use_bias
        self.rotary = rotary
        self.max_wavelength = max_wavelength
        self.kernel_initializer = keras_objects.resolve_identifier("initializer", kernel_initializer)
        self.seed = seed
        self._stream = SeedStream(seed)

    def __call__(self, x: Nest, *context: tf.Tensor, **kwargs: Any) -> Any:
        if context:
            x = [x, *context]
        return super().__call__(x, **kwargs)

    def build(self, input_shape: Shapes) -> None:
        """Creates the query, key, value and output projections.

        Args:
            input_shape: The shape `(batch, length, width)` of `x`, or a pair of shapes for `[x, context]`.

        Raises:
            ValueError: If a shape is not of rank 3 with a static width, if `key_dim` is None and
                `num_heads` does not divide the width, or if `rotary` is set and the head depth is odd.
        """
        is_pair = bool(input_shape) and isinstance(input_shape[0], Sequence)
        shapes: Any = input_shape if is_pair else [input_shape, input_shape]
        if [len(shape) for shape in shapes] != [3, 3] or None in (shapes[0][2], shapes[1][2]):
            raise ValueError(
                f"{self.name} takes x or [x, context], each of shape (batch, length, width) with a static "
                f"width. Received: input_shape={input_shape}."
            )
        width = shapes[0][2]
        context_width = shapes[1][2]
        if self.key_dim is None and width % self.num_heads:
            raise ValueError(
                f"The input width {width} is not a multiple of num_heads={self.num_heads}. Pass `key_dim`."
            )
        depth = self.key_dim or width // self.num_heads
        if self.rotary and depth % 2:
            raise ValueError(
                f"`rotary=True` requires an even head depth, not {depth}. Pass an even `key_dim`."
            )
        query_shape = (self.num_heads, depth)
        key_shape = (self.num_key_value_heads, depth)
        self.query_kernel, self.query_bias = self._add_projection("query", (width,), query_shape)
        self.key_kernel, self.key_bias = self._add_projection("key", (context_width,), key_shape)
        self.value_kernel, self.value_bias = self._add_projection("value", (context_width,), key_shape)
        self.output_kernel, self.output_bias = self._add_projection("output", query_shape, (width,))

    def call(
        self,
        x: Nest,
        training: TrainingFlag = False,
        mask: Nest = None,
        *,
        attention_mask: TensorLike | None = None,
        position_offset: PositionOffset | None = None,
        cache: KeyValueCache | None = None,
    ) -> Any:
        """Computes attention.

        Args:
            x: A tensor of shape `(batch, length, width)`, or a pair `[x, context]` of such tensors.
            training: Whether to apply dropout.
            mask: A padding mask of shape `(batch, length)` that is False at padding, or a pair of masks
                for `[x, context]`. A single mask with a pair of inputs applies to the context. Defaults
                to the masks that the inputs carry.
            attention_mask: A boolean tensor that is True where a query may attend to a key. Its shape is
                `(queries, keys)`, `(batch, queries, keys)` or `(batch, heads, queries, keys)`, and any axis
                may have size 1. With a `cache`, `keys` is its `max_length`.
            position_offset: The position of `x[:, 0]`, for `is_causal` and `rotary`. A context starts at
                position 0. It is required for `is_causal` if the context has another length than `x`.
            cache: The earlier positions of a causal layer, from `create_cache` or from the previous call.

        Returns:
            A tensor with the shape and padding mask of `x`. With a `cache`, the pair of that tensor and a
            cache that includes the positions of `x`.

        Raises:
            ValueError: If there are more than two inputs, a mask does not match the shape of its input, or
                `cache` does not match the layer or the other arguments.
            CheckError: If the cache is full, or a required `position_offset` is missing. Under XLA outside
                a `Loop`, the output is NaN instead.
        """
        is_pair = isinstance(x, list | tuple)
        if is_pair:
            if len(x) != 2:
                raise ValueError(f"{self.name} takes x or [x, context]. Received {len(x)} inputs.")
            x, context = x
            query_mask = None
        else:
            context = x
            query_mask = mask
        key_mask = mask
        if isinstance(mask, list | tuple):
            query_mask, key_mask = mask
        query_mask = self._validate_padding_mask(query_mask, x)
        key_mask = self._validate_padding_mask(key_mask, context)
        if position_offset is not None:
            position_offset = alignment.validate_position_offset(position_offset)
        if not is_pair and cache is None:  # an offset of both the queries and the keys changes no score
            position_offset = 0

        operands = AttentionOperands(
            query=_apply_projection(x, self.query_kernel, self.query_bias),
            key=_apply_projection(context, self.key_kernel, self.key_bias),
            value=_apply_projection(context, self.value_kernel, self.value_bias),
            key_mask=key_mask,
            attention_mask=_expand_attention_mask(attention_mask),
            position_offset=position_offset,
            training=training,
        )
        trace_attention = get_context().trace_attention
        if cache is not None:
            y, cache = attend_with_cache(self, operands, cache)
        elif trace_attention is not None:
            y = trace_attention(self, operands)
        else:
            y = self._attend(operands)
        if query_mask is not None:  # a padding position attends to nothing, as in Keras
            y = tf.where(query_mask[..., None, None], y, 0)
        output = masks.attach_mask(_apply_projection(y, self.output_kernel, self.output_bias), query_mask)
        return output if cache is None else (output, cache)

    def create_cache(self, batch_size: int, max_length: int) -> KeyValueCache:
        """Creates an empty cache, for `output, cache = layer(x, cache=cache)`.

        Args:
            batch_size: The number of sequences.
            max_length: The number of positions that the cache can hold.

        Returns:
            A cache of length 0, in the compute dtype.

        Raises:
            ValueError: If the layer is not built, or an argument is less than 1.
        """
        if not self.built:
            raise ValueError(f"{self.name} must be built before `create_cache`. Call it, or `build(shape)`.")
        batch_size = validate_positive_integer(batch_size, "batch_size")
        max_length = validate_positive_integer(max_length, "max_length")
        _, key_heads, depth = self.key_kernel.shape
        return create_empty_cache((batch_size, key_heads, max_length, depth), self.compute_dtype)

    def _attend(self, operands: AttentionOperands) -> Tensor:
        """Returns the output of each head, without a cache."""
        query, key, value, key_mask, mask, offset, training = operands
        if offset is None:
            offset = 0
            if self.is_causal:  # checked at run time, so that loading can build the layer for any lengths
                query = alignment.check_equal_lengths(query, key)
        is_aligned = alignment.is_zero_offset(offset)
        if self.rotary:
            if is_aligned:
                query = rotary_op.inline(query, max_wavelength=self.max_wavelength)
            else:
                query = rotate_from_offset(query, offset, self.max_wavelength)
            key = rotary_op.inline(key, max_wavelength=self.max_wavelength)
        if mask is not None:
            validate_operands(query, key, value, mask)
        if key_mask is not None:
            key_mask = key_mask[:, None, None, :]
            mask = key_mask if mask is None else mask & key_mask
        if self.is_causal and not is_aligned:
            mask = alignment.add_causal_mask(mask, query, key, offset)

        def compute_attention(rate: float) -> Tensor:
            seed = get_call_seed(self._stream, self.seed) if rate else None
            return attention_op.inline(
                query, key, value, mask, seed, is_causal=self.is_causal and is_aligned, scale=None, rate=rate
            )

        if tf.is_tensor(training):
            return tf.where(training, compute_attention(self.dropout), compute_attention(0.0))
        return compute_attention(self.dropout if training else 0.0)

    def _add_activity_penalties(self, outputs: Nest) -> None:
        """Leaves out the cache, which is not an activation."""
        super()._add_activity_penalties(tf.nest.flatten(outputs)[0])

    def _validate_padding_mask(self, mask: Nest, x: Tensor) -> Tensor | None:
        if mask is None:
            return None
        boolean_mask = tf.cast(mask, tf.bool)
        if not boolean_mask.shape.is_compatible_with(x.shape[:2]):
            raise ValueError(
                f"{self.name} takes a padding mask of shape {x.shape[:2]}. "
                f"Received: mask.shape={boolean_mask.shape}."
            )
        return boolean_mask

    def _add_projection(
        self, name: str, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
    ) -> tuple[tf.Variable, tf.Variable | None]:
        """Creates a kernel of shape `input_shape + output_shape`, and a bias if `use_bias` is set."""
        initializer = seed_initializer(self.kernel_initializer)

        def initialize_as_matrix(shape: Sequence[int], dtype: str) -> Tensor:
            # For a shape of rank 3, an initializer would compute the fan-in of a convolution kernel.
            matrix = initializer((math.prod(input_shape), math.prod(output_shape)), dtype=dtype)
            return tf.reshape(matrix, shape)

        kernel = self.add_weight(f"{name}_kernel", (*input_shape, *output_shape), initialize_as_matrix)
        if not self.use_bias:
            return kernel, None
        return kernel, self.add_weight(f"{name}_bias", output_shape, "zeros")


def _expand_attention_mask(mask: TensorLike | None) -> Tensor | None:
    """Gives a mask of shape `(batch, queries, keys)` an axis for the heads, as Keras does."""
    if mask is None:
        return None
    tensor = tf.convert_to_tensor(mask)
    return tensor[:, None] if tensor.shape.rank == 3 else tensor


def _apply_projection(x: Tensor, kernel: tf.Variable, bias: tf.Variable | None) -> Tensor:
    """Contracts the axes of `x` after (batch, length) with the leading axes of `kernel`, and adds `bias`."""
    output_shape = kernel.shape[x.shape.rank - 2 :]
    x_matrix = tf.reshape(x, [-1, math.prod(x.shape[2:])])
    kernel_matrix = tf.reshape(kernel, [-1, math.prod(output_shape)])
    bias_vector = None if bias is None else tf.reshape(bias, [-1])
    y = dense_op.inline(x_matrix, kernel_matrix, bias_vector, activation=get_activation(None))
    return tf.reshape(y, [*get_shape_list(x)[:2], *output_shape])
