"""The native attention kernel, as a step emits it for `kernels.attention` and for `MultiHeadAttention`."""

import functools

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

from fusetape import kernels, loops
from fusetape.kernels.native.builtin import launch
from fusetape.layers.bindings import native_layers

pytestmark = pytest.mark.skipif(not launch.is_available(), reason="built-in kernels cannot run")


def assert_runs_natively(rewritten):
    assert "run_attention" in rewritten.get_optimized_hlo()
    assert not {"Exp", "Softmax"} & rewritten.op_types


def create_operands(normal, query_length, key_length, key_heads=2, batch_size=2):
    query = 4 * normal(batch_size, query_length, 4, 9)
    return query, normal(batch_size, key_length, key_heads, 9), normal(batch_size, key_length, key_heads, 5)


def create_mask(*shape):
    return np.random.default_rng(shape).random(shape) > 0.4


@pytest.mark.slow
@hypothesis.settings(max_examples=8)
@hypothesis.given(
    lengths=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    key_heads=st.sampled_from([1, 2, 4]),
    is_causal=st.booleans(),
    dropout=st.sampled_from([0.0, 0.3, 1.0]),
    mask_axis_bits=st.integers(0, 20),
)
@hypothesis.example(lengths=(67, 131), key_heads=2, is_causal=True, dropout=0.3, mask_axis_bits=15)
@hypothesis.example(lengths=(131, 67), key_heads=4, is_causal=True, dropout=0.0, mask_axis_bits=16)
@hypothesis.example(lengths=(531, 300), key_heads=1, is_causal=False, dropout=0.3, mask_axis_bits=9)
def test_kernel_matches_tensorflow_ops(
    rewrite_function, with_gradients, normal, lengths, key_heads, is_causal, dropout, mask_axis_bits
):
    # Bit i gives axis i of the mask its full size instead of 1. From 16 on, there is no mask.
    mask = None
    if mask_axis_bits < 16:
        sizes = enumerate((2, 4, *lengths))
        mask = create_mask(*(size if mask_axis_bits >> axis & 1 else 1 for axis, size in sizes))
    attend = functools.partial(
        kernels.attention, mask=mask, is_causal=is_causal, dropout=dropout, seed=3, position_offset=0
    )
    rewritten = rewrite_function(with_gradients(attend), *create_operands(normal, *lengths, key_heads))
    assert_runs_natively(rewritten.assert_matches_eager())


@pytest.mark.fast_cases("2")
@pytest.mark.parametrize("operand_index", range(3))
def test_nan_at_a_padding_position_propagates_as_in_tensorflow(rewrite_function, normal, operand_index):
    operands = create_operands(normal, 11, 11)
    operands[operand_index][0, 9, 1, 2] = np.nan
    attend = functools.partial(kernels.attention, mask=np.arange(11) < 7)
    assert_runs_natively(rewrite_function(attend, *operands).assert_matches_eager())


@pytest.mark.slow
def test_results_do_not_depend_on_the_task_count(rewrite_function, with_gradients, normal, monkeypatch):
    attend = with_gradients(
        functools.partial(kernels.attention, is_causal=True, dropout=0.2, seed=0, position_offset=0)
    )
    results = []
    for task_count in 1, 3:
        monkeypatch.setattr(launch, "choose_task_count", lambda _, count=task_count: count)
        outputs, _ = rewrite_function(attend, *create_operands(normal, 520, 70))()
        results.append(outputs)
    np.testing.assert_equal(*results)


@pytest.mark.slow
def test_second_derivatives_match_eager(rewrite_function, with_gradients, normal):
    attend = functools.partial(kernels.attention, mask=create_mask(7, 5), dropout=0.3, seed=1)
    function = with_gradients(lambda *operands: with_gradients(attend)(*operands)[2])
    rewritten = rewrite_function(function, *create_operands(normal, 7, 5))
    assert "XlaCallModule" in rewritten.assert_matches_eager().op_types


@pytest.mark.slow
def test_kernel_runs_in_a_loop_and_a_branch(rewrite_function, with_gradients, normal):
    def attend_repeatedly(query, key, value):
        def run_iteration(index, x):
            attend = functools.partial(kernels.attention, x, key, key, key[:, None, None, :, 0, 0] > 0)
            return index + 1, tf.cond(index > 0, attend, lambda: attend(dropout=0.5, seed=index))

        _, result = tf.while_loop(lambda index, _: index < 2, run_iteration, (0, query), maximum_iterations=2)
        return result * tf.reduce_mean(value)

    rewritten = rewrite_function(with_gradients(attend_repeatedly), *create_operands(normal, 7, 5))
    assert "run_attention" in rewritten.assert_matches_eager().get_optimized_hlo()


def run_keras_step(layer, function, inputs):
    """Returns the results of `function` in the first step of a seeded loop, and whether the kernel ran."""
    initial_values = [variable.numpy() for variable in layer.variables]
    results = [tf.Variable(tf.zeros_like(y)) for y in function(*map(tf.constant, inputs))]
    for variable, initial_value in zip(layer.variables, initial_values, strict=True):
        variable.assign(initial_value)
    op_types = set()

    def run_step(*batch):
        for variable, y in zip(results, function(*batch), strict=True):
            variable.assign(y)
        op_types.update(op.type for op in tf.compat.v1.get_default_graph().get_operations())
        return {}

    loop = loops.Loop(run_step, [layer, results], seed=0, jit_compile=True)
    loop.run(tuple(inputs), batch_size=len(inputs[0]), shuffle=False, verbose=0)
    for variable, initial_value in zip(layer.variables, initial_values, strict=True):
        variable.assign(initial_value)
    return [variable.numpy() for variable in results], "XlaCallModule" in op_types


def assert_patch_changes_no_result(layer, function, inputs):
    actual, has_kernel = run_keras_step(layer, function, inputs)
    assert has_kernel
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native_layers, "_LAYER_PATCHES", [])
        expected, has_kernel = run_keras_step(layer, function, inputs)
    assert not has_kernel
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=2e-5, rtol=1e-4, equal_nan=False)


def create_keras_layer(keras_module, inputs, **options):
    layer = keras_module.layers.MultiHeadAttention(3, 9, value_dim=5, **options)
    layer(*inputs)
    rng = np.random.default_rng(0)
    layer.set_weights([rng.normal(0, 0.4, weight.shape) for weight in layer.get_weights()])
    return layer


def create_padding_mask(query_length, key_length):
    """The last keys are padding, and so is one query, whose keys are therefore all masked."""
    mask = create_mask(2, query_length, key_length)
    mask[:, :, -4:] = False
    mask[0, 2] = False
    return tf.constant(mask)


@pytest.mark.slow
@pytest.mark.parametrize("masking", ["causal", "both"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_keras_layer_keeps_its_outputs_gradients_and_dropout_masks(
    keras_variant, with_gradients, normal, dropout, masking
):
    inputs = [normal(2, 67, 6), normal(2, 71, 7)]
    layer = create_keras_layer(keras_variant.keras, inputs, dropout=dropout)
    mask = create_padding_mask(67, 71) if masking == "both" else None
    attend = functools.partial(layer, attention_mask=mask, use_causal_mask=True, training=True)
    assert_patch_changes_no_result(layer, with_gradients(attend), inputs)


@pytest.mark.slow
def test_trainer_matches_a_population_with_several_dropout_rates(keras_variant, normal, monkeypatch):
    def create_trainer(dropout):
        keras_variant.keras.utils.set_random_seed(0)
        inputs = keras_variant.keras.Input((7, 6))
        layer = keras_variant.keras.layers.MultiHeadAttention(2, 5, dropout=dropout)
        model = keras_variant.keras.Model(inputs, layer(inputs, inputs))
        return loops.Trainer(model, "mse", keras_variant.keras.optimizers.SGD(0.1), seed=0)

    kernel_names = []
    emit_kernel = launch.emit_kernel

    def record_kernel(function, *args, **kwargs):
        kernel_names.append(function.__name__)
        return emit_kernel(function, *args, **kwargs)

    monkeypatch.setattr(launch, "emit_kernel", record_kernel)
    x = 2 * normal(12, 7, 6)
    members = [create_trainer(0.2), create_trainer(0.5)]
    loops.Population(members).fit(x, x, batch_size=4, shuffle=False, verbose=0)
    assert "run_attention" not in kernel_names
    trainer = create_trainer(0.5)
    trainer.fit(x, x, batch_size=4, shuffle=False, verbose=0)
    assert "run_attention" in kernel_names
    for actual, expected in zip(trainer.model.get_weights(), members[1].model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
def test_tf_keras_robust_masking_in_inference(with_gradients, normal):
    import tf_keras

    inputs = [normal(2, 7, 6), normal(2, 9, 7)]
    layer = create_keras_layer(tf_keras, inputs, dropout=0.5, softmax_robust_masking=True)
    attend = functools.partial(layer, attention_mask=create_padding_mask(7, 9), training=False)
    assert_patch_changes_no_result(layer, with_gradients(attend), inputs)


@pytest.mark.slow
def test_keras_layer_keeps_its_second_derivatives(keras_variant, with_gradients, normal):
    inputs = [normal(2, 7, 6), normal(2, 9, 7)]
    layer = create_keras_layer(keras_variant.keras, inputs, dropout=0.3)
    attend = functools.partial(layer, attention_mask=create_padding_mask(7, 9), training=True)
    function = with_gradients(lambda *operands: with_gradients(attend)(*operands)[2])
    assert_patch_changes_no_result(layer, function, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["scores", "two_axes", "subclass", "float64"])
def test_other_keras_options_keep_tensorflow_ops(keras_variant, normal, case):
    class UniformAttention(keras_variant.keras.layers.MultiHeadAttention):
        def _masked_softmax(self, scores, mask=None):
            return super()._masked_softmax(0 * scores, mask)

    layer_class = UniformAttention if case == "subclass" else keras_variant.keras.layers.MultiHeadAttention
    layer = layer_class(2, 3, dtype="float64" if case == "float64" else "float32")
    x = normal(2, 3, 4, 5) if case == "two_axes" else normal(2, 3, 5)
    layer(x, x)

    def attend(x):
        return tf.nest.flatten(layer(x, x, return_attention_scores=case == "scores"))

    _, has_kernel = run_keras_step(layer, attend, [x])
    assert not has_kernel


@pytest.mark.slow
@pytest.mark.parametrize("case", ["float_scale", "tensor_scale", "softmax_call"])
def test_modified_keras_layer_matches_eager(normal, case):
    inputs = [normal(2, 7, 6), normal(2, 9, 7)]
    layer = create_keras_layer(keras, inputs, dropout=0.5)
    if case == "softmax_call":
        layer._softmax.call = lambda scores, mask=None: tf.sigmoid(scores)
    else:
        layer._inverse_sqrt_key_dim = 1.0 if case == "float_scale" else tf.constant(1.0)
    (output,), has_kernel = run_keras_step(layer, lambda *operands: [layer(*operands)], inputs)
    np.testing.assert_allclose(output, layer(*inputs), atol=2e-5, rtol=1e-4)
    assert has_kernel == (case == "float_scale")


@pytest.mark.slow
def test_direct_call_of_keras_core_accepts_keywords_and_rejects_unequal_depths(normal):
    layer = create_keras_layer(keras, [normal(2, 7, 6)] * 2)
    query = normal(2, 7, 3, 9)
    mask = tf.constant(create_mask(2, 7, 7))

    def attend(query, key):
        return layer._compute_attention(query=query, key=key, value=key, attention_mask=mask)[:1]

    assert_patch_changes_no_result(layer, attend, [query, query])
    with pytest.raises(ValueError, match="Dimensions must be equal"):
        loops.Loop(attend, layer).run_step(query, query[..., :4])
