"""Export to SavedModel and TFLite: lookup tables, custom derivatives, and which paths may be overwritten."""

import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, layers

WORDS = np.array([[b"b"], [b"a"], [b"unknown"]])


def build_model(lookup, x):
    model = layers.Sequential([lookup, layers.Embedding(4, 2)])
    model(x)
    return model


@pytest.mark.fast_cases("keras-file", "keras-table", "tf_keras-integer")
@pytest.mark.parametrize("lookup_type", ["integer", "string", "file", "text", "table"])
def test_saved_model_includes_its_lookup_table(keras_variant, lookup_type, tmp_path):
    keras_layers = keras_variant.keras.layers
    vocabulary_path = tmp_path / "vocabulary.txt"
    vocabulary_path.write_text("a\nb\n")
    x = WORDS
    expected_ids = [[2], [1], [0]]
    if lookup_type == "integer":
        lookup = keras_layers.IntegerLookup()
        lookup.adapt([10, 10, 20])
        x = np.array([[20], [10], [7]])
    elif lookup_type == "text":
        lookup = keras_layers.TextVectorization(output_sequence_length=1, vocabulary=["a", "b"])
        expected_ids = [[3], [2], [1]]
    elif lookup_type == "table":
        initializer = tf.lookup.KeyValueTensorInitializer(["a", "b"], np.array([0, 1]))
        lookup = tf.lookup.StaticVocabularyTable(initializer, num_oov_buckets=1).lookup
        expected_ids = [[1], [0], [2]]
    elif lookup_type == "file":
        lookup = keras_layers.StringLookup(vocabulary=str(vocabulary_path))
    else:
        lookup = keras_layers.StringLookup(vocabulary=["a", "b"])
    model = build_model(lookup, x)
    for _ in range(2):  # the second export replaces the first
        layers.export(model, tmp_path / "model")
    vocabulary_path.unlink()
    actual = tf.saved_model.load(str(tmp_path / "model"))(x)
    np.testing.assert_array_equal(actual, model.get_weights()[-1][expected_ids])


@pytest.mark.fast_cases("keras")
@pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")
def test_tflite_includes_string_tables_and_rejects_others(keras_variant, tmp_path):
    keras_layers = keras_variant.keras.layers
    first = keras_layers.StringLookup(vocabulary=["a", "b"])
    second = keras_layers.StringLookup(vocabulary=["unknown"])
    model = build_model(lambda x: first(x) + 3 * second(x), WORDS)
    layers.export(model, tmp_path / "model.tflite")
    runner = tf.lite.Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()
    np.testing.assert_array_equal(runner(x=WORDS)["output_0"], model.get_weights()[0][[[2], [1], [3]]])

    (tmp_path / "vocabulary.txt").write_text("a\nb\n")
    file_model = build_model(keras_layers.StringLookup(vocabulary=str(tmp_path / "vocabulary.txt")), WORDS)
    integer_model = build_model(keras_layers.IntegerLookup(vocabulary=[5]), np.array([[5]]))
    for model in (file_model, integer_model):
        with pytest.raises(ValueError, match="TFLite does not support"):
            layers.export(model, tmp_path / "model.tflite")


def test_saved_model_keeps_a_registered_derivative(tmp_path):
    kernels.register_activation("straight_through", tf.round, derivative=tf.ones_like)
    model = layers.Dense(1, "straight_through", kernel_initializer="ones", input_shape=(2,))
    layers.export(model, tmp_path / "served")
    served = tf.saved_model.load(str(tmp_path / "served"))
    x = tf.Variable([[0.2, 0.1]])
    with tf.GradientTape() as tape:
        y = served(x)
    assert y == 0
    assert tape.gradient(y, x).numpy().tolist() == [[1, 1]]


@pytest.mark.fast_cases("without_export-*", "after_export-assets/*")
@pytest.mark.parametrize("file_name", ["notes.txt", "assets/logo.txt", "variables/notes.txt"])
@pytest.mark.parametrize("export_count", [0, 2], ids=["without_export", "after_export"])
def test_export_does_not_replace_a_directory_with_other_files(tmp_path, file_name, export_count):
    model = layers.Dense(2, input_shape=(4,))
    for _ in range(export_count):
        layers.export(model, tmp_path / "served")
    user_file = tmp_path / "served" / file_name
    user_file.parent.mkdir(parents=True, exist_ok=True)
    user_file.write_text("user data")
    with pytest.raises(ValueError, match="will not replace"):
        layers.export(model, tmp_path / "served")
    assert user_file.read_text() == "user data"


def test_export_replaces_only_models_that_it_wrote(tmp_path):
    foreign_module = tf.Module()
    foreign_module.serve = tf.function(lambda x: 2 * x, input_signature=[tf.TensorSpec([1])])
    tf.saved_model.save(foreign_module, tmp_path / "foreign")
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "foreign"))
    (tmp_path / "foreign.tflite").write_bytes(converter.convert())
    model = layers.Dense(2, input_shape=(4,))
    for name in ("foreign", "foreign.tflite"):
        with pytest.raises(ValueError, match="will not replace"):
            layers.export(model, tmp_path / name)
    for _ in range(2):
        layers.export(model, tmp_path / "exported.tflite")


def test_failed_export_raises_a_one_line_error_and_writes_nothing(tmp_path):
    model = layers.Dense(2, input_shape=(4,))
    with pytest.raises(ValueError, match="cannot write a .onnx file"):
        layers.export(model, tmp_path / "model.onnx")
    (tmp_path / "notes.tflite").write_text("user data")
    with pytest.raises(ValueError, match="will not replace"):
        layers.export(model, tmp_path / "notes.tflite")
    unsupported_model = layers.Sequential([model, lambda x: tf.linalg.det(x[:, None] * x[..., None])])
    with pytest.raises(
        ValueError, match=r"^TFLite does not support this model: .* MatrixDeterminant [^\n]*$"
    ):
        layers.export(unsupported_model, tmp_path / "model.tflite")
    layers.export(model, tmp_path / "model.v2")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.v2", "notes.tflite"]
