import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops
from fusetape.loops.keras import fit

TABLE = tf.reshape(tf.range(15.0), (5, 3))
VARIABLE = tf.Variable(TABLE)


def create_variable_case(update_variable):
    """Returns a function of the indices that resets a variable, updates it, and returns its value."""
    variable = tf.Variable(TABLE)

    def update_and_read(indices):
        variable.assign(TABLE)
        update_variable(variable, indices)
        return variable.read_value()

    return update_and_read


def create_coordinates(columns):
    return tf.stack([tf.zeros_like(columns), columns], 1)


def get_list_item(indices):
    tensor_list = tf.raw_ops.TensorListFromTensor(tensor=TABLE, element_shape=[3])
    return tf.raw_ops.TensorListGetItem(
        input_handle=tensor_list, index=indices[1], element_shape=[3], element_dtype=tf.float32
    )


# A function of two indices, and the size of the indexed axis.
CASES = {
    "gather": (lambda i: tf.gather(TABLE, i), 5),
    "gather_last_axis": (lambda i: tf.gather(TABLE, i, axis=-1), 3),
    "gather_batch_dims": (lambda i: tf.gather(TABLE[:2], i, batch_dims=1), 3),
    "gather_nd": (lambda i: tf.gather_nd(TABLE, create_coordinates(i)), 3),
    "embedding_lookup": (lambda i: tf.nn.embedding_lookup(VARIABLE, i), 5),
    "scatter_nd": (lambda i: tf.scatter_nd(create_coordinates(i), [1.0, 2.0], (5, 3)), 3),
    "tensor_scatter": (lambda i: tf.tensor_scatter_nd_add(TABLE, i[:, None], TABLE[:2]), 5),
    "scatter_add": (create_variable_case(lambda v, i: v.scatter_add(tf.IndexedSlices(TABLE[:2], i))), 5),
    "scatter_nd_add": (
        create_variable_case(lambda v, i: v.scatter_nd_add(create_coordinates(i), [1.0, 2.0])),
        3,
    ),
    "segment_sum": (lambda i: tf.math.unsorted_segment_sum(TABLE[:2], i, 4), 4),
    "sparse_labels": (lambda i: tf.nn.sparse_softmax_cross_entropy_with_logits(i, TABLE[:2]), 3),
    "tensor_list": (get_list_item, 5),
    "subscript": (lambda i: TABLE[i[1]], 5),
    "subscript_after_ellipsis": (lambda i: TABLE[None, ..., i[1]], 3),
}


def get_invalid_indices(name, size):
    """Returns those of the tested indices that eager TensorFlow rejects in the case `name`."""
    if name == "segment_sum":  # skips negative ids
        return [size]
    if name in ("subscript", "subscript_after_ellipsis"):  # counts negative indices from the end
        return [-size - 1, size]
    return [-size - 1, -size, -1, size]


@pytest.mark.fast_cases("gather", "scatter_nd_add", "segment_sum", "subscript_after_ellipsis")
@pytest.mark.parametrize("name", CASES)
def test_check_fails_only_for_indices_that_eager_execution_rejects(rewrite_function, name):
    function, size = CASES[name]

    def apply_in_loop(indices):
        """Like the data of a step, the indices come from a loop. XLA would treat an argument as constant."""
        return tf.map_fn(function, tf.stack([indices, indices]), fn_output_signature=tf.float32)[0]

    rewritten = rewrite_function(apply_in_loop, [0, 0])
    for index in -size - 1, -size, -1, size - 1, size:
        indices = tf.constant([0, index])
        (actual,), failure = rewritten(indices)
        if index in get_invalid_indices(name, size):
            with pytest.raises(tf.errors.InvalidArgumentError):
                function(indices)
            assert failure.startswith(f"The index {index} is out of range for a size of {size} (in ")
        else:
            assert failure is None
            np.testing.assert_allclose(actual, function(indices), rtol=1e-6)


@pytest.mark.fast_cases("True-xla")
@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": False}, {"run_eagerly": True}], ids=["xla", "graph", "eager"]
)
@pytest.mark.parametrize("stop_on_divergence", [True, False])
def test_index_error_reports_value_and_step_and_rolls_back_that_step(options, stop_on_divergence):
    def create_model():
        return layers.Sequential([keras.layers.Embedding(8, 2, name="words"), layers.Dense(1)])

    def train_one_epoch(model, ids):
        trainer = loops.Trainer(model, "mse", seed=0, stop_on_divergence=stop_on_divergence, **options)
        callbacks = [lambda report: report.stop()]
        trainer.fit(ids, np.ones(len(ids)), 2, 10, shuffle=False, verbose=0, callbacks=callbacks)

    ids = np.arange(100) % 8
    ids[77] = 12345
    expected_model = create_model()
    train_one_epoch(expected_model, ids[:70])
    model = create_model()
    message_regex = r"(?s)step 8 \(step 8 of epoch 1\).* 12345 "
    with pytest.raises(tf.errors.InvalidArgumentError, match=message_regex) as error_info:
        train_one_epoch(model, ids)
    assert "run_eagerly" in options or "words" in str(error_info.value)
    np.testing.assert_allclose(model.get_weights()[0], expected_model.get_weights()[0], rtol=1e-6)


def test_ignore_policy_disables_index_check(rewrite_function):
    def scatter_values(indices):
        return tf.scatter_nd(indices, [1.0, 2.0], [3], bad_indices_policy="IGNORE")

    rewrite_function(scatter_values, [[1], [7]]).assert_matches_eager()


@pytest.mark.slow
def test_fit_evaluate_and_predict_check_indices(keras_variant):
    keras_module = keras_variant.keras
    inputs = keras_module.Input((), dtype="int32")
    model = keras_module.Sequential([inputs, keras_module.layers.Embedding(8, 1)])
    model.compile("sgd", "mse")
    trainer = loops.Trainer(model, "mse")
    ids = np.arange(40) % 9
    message = "index 8 is out of range for a size of 8"
    with pytest.raises(ValueError, match=message):
        fit(model, ids, ids)
    with pytest.raises(ValueError, match=message):
        trainer.evaluate(ids, ids)
    with pytest.raises(ValueError, match=message):
        trainer.predict(ids)
    assert trainer.predict(ids[:8]).shape == (8, 1)


@pytest.mark.slow
def test_switch_branch_checks_only_examples_routed_to_it():
    branches = [keras.layers.Embedding(size, 2) for size in (3, 9)]
    trainer = loops.Trainer(layers.Switch(branches), "mse")
    ids = np.array([8, 7, 1, 2])
    trainer.fit([ids, np.array([1, 1, 0, 1])], np.ones((4, 2)), batch_size=2, shuffle=False, verbose=0)
    assert trainer.jit_compiled
    with pytest.raises(ValueError, match="index 7 is out of range for a size of 3"):
        trainer.predict([ids, np.array([1, 0, 0, 1])])
