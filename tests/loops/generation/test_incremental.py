"""Tests which user-defined models are cached, and that all of them give the results of full recomputation."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers
from fusetape.layers.keras import ModuleLayer
from fusetape.loops import generate_tokens
from fusetape.loops.engine.tracer import Tracer
from fusetape.loops.generation.incremental import IncrementalModel
from fusetape.loops.generation.tracing import trace_model

WIDTH = 8
PROMPT = np.array([[3, 1, 4], [1, 5, 9]], np.int32)


class Model(tf.Module):
    """Applies `function(model, x)` to the embeddings `x`. It may use any of the other attributes."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.embedding = layers.Embedding(11, WIDTH)
        self.positions = layers.Embedding(20, WIDTH)
        self.table = tf.Variable(tf.zeros((20, WIDTH)))
        self.attention = layers.Attention(2, num_key_value_heads=1, is_causal=True, rotary=True)
        self.full_attention = layers.Attention(2, rotary=True)
        self.switch = layers.Switch([layers.Dense(WIDTH), tf.tanh])
        self.output_layer = layers.Dense(11)

    def __call__(self, tokens):
        return self.output_layer(self.function(self, self.embedding(tokens)))


def get_length(x):
    return tf.shape(x)[1]


def add_sinusoids(model, x):
    angles = tf.range(get_length(x), dtype=tf.float32)[:, None] / 3.0 ** tf.range(WIDTH / 2)
    return x + tf.concat([tf.sin(angles), tf.cos(angles)], -1)[tf.newaxis]


def mix_features(model, x):
    batch_size, length, width = x.shape
    heads = tf.transpose(tf.reshape(x, (batch_size, length, 2, -1)), [0, 2, 1, 3])
    rows = tf.nn.softmax(tf.reshape(heads, [batch_size * 2 * length, width // 2]))
    heads = tf.reshape(tf.cumsum(rows, 1), [batch_size, 2, length, width // 2])
    first, second = tf.unstack(heads, axis=1)
    y = tf.concat([first[..., ::-1], tf.einsum("...i,ij->...j", second, model.table[:4, :4])], 2)
    return tf.tensordot(y, model.table[:WIDTH], 1) + tf.ones(x.shape[:-1] + (1,))  # noqa: RUF005


def branch_on_length(model, x):
    if x.shape[1] == 5:
        return -x
    return x


def apply_in_loop(model, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, x + model.attention(x)), (0, x))[1]


def attend_to_window(model, x):
    distances = tf.range(get_length(x))[:, None] - tf.range(get_length(x))
    return model.attention(x, attention_mask=distances < 2)


CACHEABLE = {
    "embedded range": lambda model, x: x + model.positions(tf.range(get_length(x))),
    "range of static shape": lambda model, x: x + tf.gather(model.table, tf.range(2, x.shape[1] + 2)),
    "table": lambda model, x: model.attention(x + model.table[: x.shape[1]]),
    "shifted table": lambda model, x: x + model.table[None, 3 : 3 + x.get_shape().as_list()[-2], :],
    "slice": lambda model, x: x + tf.slice(model.table, [1, 0], [get_length(x), -1]),
    "broadcast": lambda model, x: x * tf.broadcast_to(model.table[: get_length(x)], tf.shape(x)),
    "sinusoids": add_sinusoids,
    "reshapes": mix_features,
    "layer applied twice": lambda model, x: model.attention(x + model.attention(x)),
    "tf.function": tf.function(lambda model, x: x + model.attention(x), jit_compile=True),
    "fixed context": lambda model, x: model.full_attention(x, tf.tile(model.table[None], [2, 1, 1])),
    "causal cross-attention": lambda model, x: model.attention(x, tf.square(x)),
    "switch": lambda model, x: model.switch([x, x[:, :, 0] > 0]),
}
# Each with a pattern for the cause in the warning.
UNCACHEABLE = {
    "cumsum": (lambda model, x: tf.cumsum(x, 1), "Cumsum op .* combine"),
    "mean": (lambda model, x: x - tf.reduce_mean(x, 1, keepdims=True), "Mean op"),
    "flat mean": (lambda model, x: x - tf.reduce_mean(tf.reshape(x, [-1, WIDTH]), 0), "Mean op"),
    "convolution": (
        lambda model, x: tf.nn.conv1d(x, tf.stack([model.table[:8]] * 3), 1, "SAME"),
        "Conv2D op",
    ),
    "shift": (lambda model, x: tf.pad(x, [[0, 0], [1, 0], [0, 0]])[:, :-1], "Pad op"),
    "reversal": (lambda model, x: x + x[:, ::-1], "StridedSlice op"),
    "first position": (lambda model, x: x + x[:, :1], "StridedSlice op"),
    "cropped context": (lambda model, x: model.attention(x[:, -3:]), "StridedSlice op"),
    "scrambling reshape": (
        lambda model, x: tf.transpose(tf.reshape(x, [2, WIDTH, -1]), [0, 2, 1]),
        "Reshape op",
    ),
    "interleaving reshape": (
        lambda model, x: x + tf.reshape(tf.transpose(x, [1, 0, 2]), tf.shape(x)),
        "Reshape op",
    ),
    "scores": (lambda model, x: tf.matmul(x, x, transpose_b=True) @ x, "BatchMatMulV2 op"),
    "non-causal": (lambda model, x: model.full_attention(x), "Attention layer .* is_causal=False"),
    "attention mask": (attend_to_window, "attention_mask"),
    "attention in a loop": (apply_in_loop, "inside control flow"),
    "divided by length": (lambda model, x: x / tf.cast(get_length(x), x.dtype), "RealDiv op .* length"),
    "end of table": (lambda model, x: x + model.table[-get_length(x) :], "StridedSlice op .* length"),
    "reversed range": (lambda model, x: x + model.positions(tf.range(x.shape[1])[::-1]), "StridedSlice op"),
    "mean of table": (lambda model, x: x + tf.reduce_sum(model.table[: x.shape[1]], 0), "Sum op"),
    "branch on length": (tf.function(branch_on_length), "Equal op .* length"),
    "NumPy range": (lambda model, x: x + model.positions(np.arange(x.shape[1])), "cannot be traced"),
    "mixing branch": (
        lambda model, x: layers.Switch([lambda rows: tf.cumsum(rows), tf.tanh])([x, x[..., 0] > 0]),
        "cannot be traced|Cumsum op",
    ),
}


def compute_logits_incrementally(model, tokens, chunk_lengths):
    """Runs the graph that the compiled loop contains, without the cost of compiling it."""
    trace = trace_model(Tracer([model], 0), model, tf.TensorSpec([len(tokens), None], tf.int32))

    @tf.function(autograph=False)
    def run_chunks():
        incremental_model = IncrementalModel(trace, tokens.shape[1])
        caches = []
        outputs = []
        start = 0
        for length in chunk_lengths:
            chunk = tf.constant(tokens[:, start : start + length])
            logits, caches = incremental_model.run_positions(chunk, tf.constant(start), caches)
            outputs.append(logits)
            start += length
        return tf.concat(outputs, 1)

    return run_chunks()


@pytest.mark.fast_cases("table")
@pytest.mark.parametrize("name", CACHEABLE)
def test_chunks_give_the_logits_of_the_whole_sequence(name, randomize_weights, rng):
    model = randomize_weights(Model(CACHEABLE[name]))
    tokens = rng.integers(11, size=(2, 7), dtype=np.int32)
    actual = compute_logits_incrementally(model, tokens, [4, 1, 2])
    np.testing.assert_allclose(actual, model(tf.constant(tokens)), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["embedded range", "table", "layer applied twice", "fixed context"])
def test_cacheable_model_gives_the_tokens_of_recomputation(name, randomize_weights, recompute_tokens, caplog):
    model = randomize_weights(Model(CACHEABLE[name]))
    np.testing.assert_array_equal(generate_tokens(model, PROMPT, 12), recompute_tokens(model, PROMPT, 12))
    assert not caplog.records


@pytest.mark.fast_cases("mean of table")
@pytest.mark.parametrize("name", UNCACHEABLE)
def test_other_model_is_recomputed_with_a_warning(name, randomize_weights, recompute_tokens, caplog):
    function, cause = UNCACHEABLE[name]
    model = randomize_weights(Model(function))
    np.testing.assert_array_equal(generate_tokens(model, PROMPT, 4), recompute_tokens(model, PROMPT, 4))
    generate_tokens(model, PROMPT, 1)
    (record,) = (record for record in caplog.records if record.name.startswith("fusetape"))
    assert re.search(cause, record.getMessage())


@pytest.mark.slow
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_keras_model_gives_the_tokens_of_recomputation(
    is_recurrent, randomize_weights, recompute_tokens, caplog
):
    hidden_layer = (
        keras.layers.GRU(WIDTH, return_sequences=True) if is_recurrent else keras.layers.Dense(WIDTH)
    )
    model = keras.Sequential(
        [
            keras.layers.Embedding(11, WIDTH, mask_zero=not is_recurrent),
            ModuleLayer(layers.Residual(layers.Attention(2, is_causal=True))),
            keras.layers.LayerNormalization(),
            hidden_layer,
            keras.layers.Dense(11),
        ]
    )
    randomize_weights(model)
    np.testing.assert_array_equal(generate_tokens(model, PROMPT, 5), recompute_tokens(model, PROMPT, 5))
    assert ("whole sequence" in caplog.text) == is_recurrent


@pytest.mark.slow
def test_decorated_module_is_cached_and_keeps_its_own_traces(recompute_tokens, caplog):
    class DecoratedModel(Model):
        @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)])
        def __call__(self, tokens):
            return Model.__call__(self, tokens)

    model = DecoratedModel(CACHEABLE["layer applied twice"])
    Model.__call__(model, tf.constant(PROMPT))
    tokens = generate_tokens(model, PROMPT, 6)
    np.testing.assert_array_equal(tokens, recompute_tokens(model, PROMPT, 6))
    assert "whole sequence" not in caplog.text


def test_tracing_restores_tensorflow():
    def get_methods():
        return tf.Tensor.shape, tf.Tensor.get_shape, type(tf.function(abs)).__call__

    methods = get_methods()
    with pytest.raises(ZeroDivisionError):
        trace_model(Tracer([], 0), lambda tokens: 1 // 0, tf.TensorSpec([1, None], tf.int32))
    assert get_methods() == methods
