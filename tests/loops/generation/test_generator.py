"""Tests `generate_tokens` on models of built-in layers."""

import gc
import re
import weakref

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

from fusetape import layers, loops
from fusetape.loops import generate_tokens
from fusetape.loops.generation import generator

VOCABULARY_SIZE = 23


def build_decoder(key_heads=2, depth=6, mask_zero=False, has_experts=False, block_count=2, dtype=None):
    embedding = layers.Embedding(VOCABULARY_SIZE, 12, mask_zero=mask_zero, dtype=dtype)
    model = layers.Sequential([embedding])
    for _ in range(block_count):
        attention = layers.Attention(
            4, depth, num_key_value_heads=key_heads, is_causal=True, rotary=True, dropout=0.5, dtype=dtype
        )
        feed_forward = layers.GatedDense(12, dtype=dtype)
        if has_experts:
            feed_forward = layers.MixtureOfExperts([layers.Dense(12, "gelu") for _ in range(3)])
        model.add(layers.Residual([layers.RMSNorm(dtype=dtype), attention]))
        model.add(layers.Residual([layers.LayerNorm(dtype=dtype), feed_forward, layers.Dropout(0.5)]))
    model.add(layers.Dense(VOCABULARY_SIZE, dtype=dtype))
    return model


def assert_is_greedy(model, prompt, tokens):
    """One call suffices for a causal model: by induction, each token is that of full recomputation."""
    logits = model(np.hstack([prompt, tokens[:, :-1]]))
    np.testing.assert_array_equal(tokens, np.argmax(logits, -1)[:, prompt.shape[1] - 1 :])


@pytest.fixture
def _forbid_recomputation(monkeypatch):
    monkeypatch.delattr(generator._Generator, "_recompute_token")


@pytest.mark.slow
@pytest.mark.usefixtures("_forbid_recomputation")
@hypothesis.settings(
    max_examples=3, phases=["explicit", "generate"], suppress_health_check=["function_scoped_fixture"]
)
@hypothesis.given(
    key_heads=st.sampled_from([1, 2, 4]),
    depth=st.sampled_from([2, 16, 22, 48]),
    mask_zero=st.booleans(),
    has_experts=st.booleans(),
    prompt_shape=st.tuples(st.integers(1, 4), st.integers(1, 70)),
    token_count=st.integers(1, 12),
    seed=st.integers(0, 2**16),
)
@hypothesis.example(
    key_heads=2, depth=22, mask_zero=True, has_experts=True, prompt_shape=(3, 49), token_count=12, seed=0
)
def test_greedy_generation_equals_full_recomputation(
    randomize_weights,
    recompute_tokens,
    key_heads,
    depth,
    mask_zero,
    has_experts,
    prompt_shape,
    token_count,
    seed,
):
    model = randomize_weights(build_decoder(key_heads, depth, mask_zero, has_experts), seed)
    prompt = np.random.default_rng(seed).integers(VOCABULARY_SIZE, size=prompt_shape)
    prompt[0, : prompt_shape[1] // 2] = 0
    expected = recompute_tokens(model, prompt, token_count)
    np.testing.assert_array_equal(generate_tokens(model, prompt, token_count), expected)


@pytest.mark.usefixtures("_forbid_recomputation")
def test_later_calls_reuse_the_program_and_see_new_weights(randomize_weights, monkeypatch, rng):
    model = randomize_weights(build_decoder(block_count=1))
    prompt = rng.integers(VOCABULARY_SIZE, size=(2, 5), dtype=np.int32)
    first = generate_tokens(model, prompt, 123)
    assert first.shape == (2, 123)
    assert first.dtype == np.int32
    assert_is_greedy(model, prompt, first)

    monkeypatch.delattr(generator, "create_checked_call")
    randomize_weights(model, seed=1)
    second = generate_tokens(model, prompt, 20)
    assert_is_greedy(model, prompt, second)
    assert not np.array_equal(second, first[:, :20])
    assert_is_greedy(model, prompt[:, :1], generate_tokens(model, prompt[:, :1], 7))


@pytest.mark.slow
def test_later_calls_do_not_compile_and_the_cache_is_updated_in_place(run_python, tmp_path):
    code = """
        import sys
        from fusetape import layers
        from fusetape.loops import generate_tokens
        model = layers.Sequential([layers.Embedding(9, 8), layers.Attention(2, is_causal=True, rotary=True)])
        generate_tokens(model, [[1, 2]], 5, temperature=1.0)
        print("LATER CALLS", file=sys.stderr, flush=True)
        generate_tokens(model, [[1, 2, 3]], 9, temperature=0.5, seed=4)
        """
    log = run_python(
        code,
        TF_CPP_MIN_LOG_LEVEL="0",
        TF_CPP_VMODULE="device_compilation_profiler=1",
        XLA_FLAGS="--xla_dump_to=dump --xla_dump_hlo_as_text",
    ).stderr
    first_log, later_log = log.split("LATER CALLS")
    assert "device_compilation_profiler" in first_log
    assert "device_compilation_profiler" not in later_log

    (path,) = tmp_path.glob("dump/*after_optimizations.txt")
    (loop_body,) = (text for text in path.read_text().split("\n\n") if "custom-call(" in text)
    producers = re.findall(r"%(\S+) = f32\[1,2,128,4\]\S* (?!get-tuple-element)", loop_body)
    assert len(producers) == 2, producers  # the keys and the values
    assert all("dynamic-update-slice" in name for name in producers), producers


@pytest.mark.slow
@pytest.mark.usefixtures("_forbid_recomputation")
def test_mutated_model_is_traced_again(randomize_weights):
    model = randomize_weights(build_decoder(block_count=1))
    prompt = np.array([[1, 2, 3]])
    first = generate_tokens(model, prompt, 20)
    model.layers[1].layers[1].rotary = False
    second = generate_tokens(model, prompt, 20)
    assert_is_greedy(model, prompt, second)
    assert not np.array_equal(first, second)


@pytest.mark.slow
@pytest.mark.usefixtures("_forbid_recomputation")
def test_bound_method_is_traced_again_after_a_mutation(randomize_weights):
    model = randomize_weights(build_decoder(block_count=1))
    method = model.call
    prompt = np.array([[1, 2, 3]])
    generate_tokens(method, prompt, 20)
    model.layers[1].layers[1].rotary = False
    assert_is_greedy(model, prompt, generate_tokens(method, prompt, 20))


@pytest.mark.slow
@pytest.mark.usefixtures("_forbid_recomputation")
def test_bound_method_reuses_its_program(randomize_weights, monkeypatch):
    """Each attribute access creates another method object."""
    model = randomize_weights(layers.Embedding(5, 5))
    expected = generate_tokens(model.call, [[1]], 3)
    monkeypatch.delattr(generator, "create_checked_call")
    np.testing.assert_array_equal(generate_tokens(model.call, [[1]], 3), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("_forbid_recomputation")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 0.0), ("mixed_bfloat16", 0.3)])
def test_other_dtypes_are_cached(randomize_weights, dtype, tolerance):
    model = randomize_weights(build_decoder(block_count=1, dtype=dtype))
    tokens = generate_tokens(model, [[4], [9]], 15)
    logits = tf.cast(model(np.hstack([[[4], [9]], tokens[:, :-1]])), tf.float64).numpy()
    assert np.all(np.take_along_axis(logits, tokens[..., None], -1)[..., 0] >= logits.max(-1) - tolerance)


@pytest.mark.slow
@pytest.mark.usefixtures("_forbid_recomputation")
@pytest.mark.parametrize("top_k", [None, 3, 100])
def test_samples_follow_the_softmax_of_the_top_logits(top_k):
    logits = np.array([1.0, -0.5, 0.3, 2.0, -np.inf, 0.0])
    model = layers.Embedding(6, 6)
    model.build((None, None))
    model.set_weights([np.tile(logits, (6, 1))])
    prompt = np.zeros((200, 1), np.int32)
    tokens = generate_tokens(model, prompt, 100, temperature=1.5, top_k=top_k, seed=0)
    expected = np.exp(logits / 1.5)
    expected[np.argsort(-logits)[top_k or 6 :]] = 0
    expected /= expected.sum()
    # The frequencies of pairs also show that positions and sequences are independent.
    for pairs in (tokens[:, 1:] * 6 + tokens[:, :-1], tokens[1:] * 6 + tokens[:-1]):
        frequencies = np.bincount(pairs.ravel(), minlength=36) / pairs.size
        np.testing.assert_allclose(frequencies, np.outer(expected, expected).ravel(), atol=0.012)
    assert np.all(expected[tokens] > 0)
    np.testing.assert_array_equal(generate_tokens(model, prompt, 100, 1.5, top_k, seed=0), tokens)
    unseeded = [generate_tokens(model, prompt, 100, 1.5, top_k) for _ in range(2)]
    assert not np.array_equal(*unseeded)


@pytest.mark.slow
def test_recomputation_samples_the_tokens_of_the_compiled_loop(randomize_weights, caplog):
    model = randomize_weights(build_decoder(block_count=1))
    options = {"temperature": 2.0, "top_k": 8, "seed": 3}
    cached = generate_tokens(model, [[1, 2], [3, 4]], 10, **options)
    assert not caplog.records
    recomputed = generate_tokens(lambda tokens: model(tokens.numpy()), [[1, 2], [3, 4]], 10, **options)
    assert "cannot be traced" in caplog.text
    np.testing.assert_array_equal(recomputed, cached)


@pytest.mark.slow
def test_failed_checks_raise_the_error_of_the_model(caplog):
    embedding = layers.Embedding(5, 5)
    with pytest.raises(loops.CheckError, match="The id 7 is out of range"):
        generate_tokens(embedding, [[7, 1]], 3)
    embedding.set_weights([np.full((5, 5), np.nan)])
    with pytest.raises(loops.CheckError, match="include NaN"):
        generate_tokens(embedding, [[1, 1]], 3)

    positions = layers.Embedding(6, 5)

    def embed_positions(tokens):
        return tf.one_hot(tokens, 5) + positions(tf.range(tf.shape(tokens)[1]))

    assert generate_tokens(embed_positions, [[1, 1]], 5).shape == (1, 5)
    with pytest.raises(loops.CheckError, match="The id 6 is out of range"):
        generate_tokens(embed_positions, [[1, 1]], 6)
    with pytest.raises(loops.CheckError, match="returns probabilities"):
        generate_tokens(layers.Sequential([positions, tf.nn.softmax]), [[1]], 3, temperature=1.0)
    assert not caplog.records


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "gpt"}, TypeError, "`model` must be"),
        ({"model": lambda tokens: tf.cast(tokens, tf.float32)}, ValueError, r"\(batch, length, vocabulary\)"),
        ({"prompt": [1, 2]}, ValueError, r"pass \[prompt\]"),
        ({"prompt": [[]]}, ValueError, "at least one token"),
        ({"prompt": [[1.5]]}, TypeError, "must contain integers"),
        ({"prompt": [[2**32]]}, ValueError, "fit in int32"),
        ({"token_count": -1}, ValueError, "token_count"),
        ({"temperature": -1.0}, ValueError, "temperature"),
        ({"temperature": float("nan")}, ValueError, "temperature"),
        ({"top_k": 0}, ValueError, "top_k"),
        ({"seed": 0.5}, TypeError, "seed"),
    ],
)
def test_invalid_arguments_raise(arguments, error, message):
    defaults = {"model": layers.Embedding(3, 3), "prompt": [[1]], "token_count": 2}
    with pytest.raises(error, match=message):
        generate_tokens(**defaults | arguments)


def test_zero_tokens_give_an_empty_result():
    assert generate_tokens(layers.Embedding(3, 3), [[1], [2]], 0).shape == (2, 0)


@pytest.mark.slow
def test_least_recently_used_model_is_released(monkeypatch):
    monkeypatch.setattr(generator, "_generators", type(generator._generators)())
    monkeypatch.setattr(generator, "_MAX_CACHED_MODELS", 1)
    model = layers.Embedding(3, 3)
    reference = weakref.ref(model)
    generate_tokens(model, [[1]], 2)
    model = layers.Embedding(3, 3)
    generate_tokens(model, [[1]], 2)
    gc.collect()
    assert reference() is None
