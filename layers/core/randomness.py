"""Generates the seeds of layers: for their initial weights, and for each call."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from fusetape.kernels import context
from fusetape.kernels.xla import private
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import is_keras_builtin, is_keras_layer

# Generated seeds are positive and below this limit, so that they fit in an int32.
_SEED_LIMIT = 2**31 - 1


class SeedStream(tf.__internal__.tracking.AutoTrackable):
    """A stateful generator of seeds that works in any graph. Its owner tracks it, but not as a weight."""

    def __init__(self, seed: int | None = None) -> None:
        with tf.init_scope():
            key = generate_seed() if seed is None else seed
            self.state = tf.Variable([key, 0], dtype=tf.int64, trainable=False, name="seed_stream")

    def next(self) -> tf.Tensor:
        """Increments the counter and returns `[key, counter]`, like Keras's `SeedGenerator.next`."""
        return tf.convert_to_tensor(self.state.assign_add([0, 1]))


def get_call_seed(layer_stream: SeedStream, seed: int | None) -> tf.Tensor:
    """Returns the seed for one call of a layer.

    Args:
        layer_stream: The layer's stream, which is used unless a Loop is running.
        seed: The layer's `seed` argument, which is appended unless it is None.
    """
    stream = context.get_context().step_seeds or layer_stream
    call_seed = stream.next()
    if seed is None:
        return call_seed
    return tf.concat([call_seed, tf.convert_to_tensor(seed, tf.int64)[None]], 0)


def generate_seed() -> int:
    """Returns a seed from the running Loop, or else from `tf.random.set_seed`, or else from `random`."""
    weight_seeds = context.get_context().weight_seeds
    if weight_seeds is not None:
        return weight_seeds.randrange(1, _SEED_LIMIT)
    with tf.init_scope():
        if private.global_seed() is None:
            return random.randrange(1, _SEED_LIMIT)
        _, op_seed = tf.compat.v1.random.get_seed(None)
    return int(op_seed) % (_SEED_LIMIT - 1) + 1


@contextlib.contextmanager
def seed_weight_initializers(model: object, seeds: random.Random | None) -> Iterator[None]:
    """Seeds from `seeds` the weights that `model` builds inside the context, including Keras layers'."""
    with context.override_context(weight_seeds=seeds), contextlib.ExitStack() as patches:
        if seeds is not None:
            for module in tracking.iter_modules(model):
                if is_keras_layer(module) and not module.built:
                    initializers = _create_seeded_initializers(module)
                    patches.enter_context(tracking.patch_attributes(module, **initializers))
        yield


def seed_keras_layers(model: object, seed: int) -> None:
    """Reseeds from `seed` each unused seed generator of a Keras 3 layer that has no `seed` argument."""
    seeds = random.Random(seed)
    for module, generator in _iter_seed_generators(model):
        if getattr(module, "seed", None) is None:
            key = seeds.randrange(1, _SEED_LIMIT)
            _, counter = generator.state.numpy()
            if counter == 0:
                generator.state.assign([key, 0])


def get_generator_states(model: object) -> list[tf.Variable]:
    """Returns the state variable of each Keras 3 seed generator in `model`."""
    return [tracking.get_tf_variable(generator.state) for _, generator in _iter_seed_generators(model)]


def seed_initializer(initializer: keras.Initializer) -> Any:
    """Returns a seeded copy of a built-in random initializer without a seed, or else `initializer`."""
    if hasattr(initializer, "seed") and is_keras_builtin(type(initializer)):
        config = initializer.get_config()
        if config.get("seed") is None:
            return type(initializer).from_config(config | {"seed": generate_seed()})
    return initializer


def _create_seeded_initializers(layer: tracking.Module) -> dict[str, Any]:
    """Returns the result of `seed_initializer` for each initializer of a Keras layer, by attribute name."""
    attributes = vars(layer).items()
    return {name: seed_initializer(value) for name, value in attributes if name.endswith("_initializer")}


def _iter_seed_generators(model: object) -> Iterator[tuple[tracking.Module, keras.random.SeedGenerator]]:
    for module in tracking.iter_modules(model):
        for value in tracking.iter_attribute_values(module):
            if isinstance(value, keras.random.SeedGenerator):
                yield module, value
