"""A checkpoint directory accepts only the run that wrote it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops
from fusetape.layers.saving import archive, checkpoint_keys

X = np.sin(np.arange(600.0)).reshape(100, 6)
Y = X[:, :3].argmax(1)
BATCH_SPEC = (tf.TensorSpec([None, 6], tf.float64), tf.TensorSpec([None], tf.int64))


def fit_model(
    directory,
    x=X,
    y=Y,
    activation=None,
    loss="sparse_categorical_crossentropy",
    learning_rate=0.01,
    epochs=2,
    modify_trainer=None,
    build_dataset=None,
    **options,
):
    model = layers.Sequential([layers.Dense(4, activation), layers.LayerNorm(), layers.Dense(3, "softmax")])
    trainer = loops.Trainer(model, loss, keras.optimizers.SGD(learning_rate), seed=0, jit_compile=False)
    if modify_trainer is not None:
        modify_trainer(trainer)
    data = [x, y] if build_dataset is None else [build_dataset(x, y)]
    return trainer.fit(*data, epochs=epochs, checkpoint_dir=directory, verbose=0, **options)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def build_generator_dataset(x, y):
    return tf.data.Dataset.from_generator(lambda: iter([(x, y)]), output_signature=BATCH_SPEC)


def create_fold_options(fold_index):
    def build_dataset(x, y):
        rows = tf.data.Dataset.from_tensor_slices((x, y)).enumerate()
        training_rows = rows.filter(lambda index, _: index % 5 != fold_index)
        return training_rows.map(lambda _, row: row).shuffle(99).batch(80)

    return {"build_dataset": build_dataset}


def create_scaling_options(factor):
    def build_dataset(x, y):
        rows = tf.data.Dataset.from_tensor_slices((x, y))
        return rows.map(lambda x, y: (x * factor, y)).shuffle(99).batch(50)

    return {"build_dataset": build_dataset}


def create_subset_options(row_indices):
    def build_dataset(x, y):
        def generate_batches():
            np.random.shuffle(row_indices)
            yield x[row_indices], y[row_indices]

        return tf.data.Dataset.from_generator(generate_batches, output_signature=BATCH_SPEC)

    return {"build_dataset": build_dataset}


def create_weight_decay_options(excluded_name):
    def modify_trainer(trainer):
        trainer.optimizer.weight_decay = 0.1
        trainer.optimizer.exclude_from_weight_decay(var_names=[excluded_name])

    return {"modify_trainer": modify_trainer}


def create_temperature_options(temperature):
    def modify_trainer(trainer):
        trainer.model.temperature = tf.Variable(temperature, trainable=False)

    return {"modify_trainer": modify_trainer}


def set_clipnorm(trainer):
    trainer.optimizer.clipnorm = 1.0


def set_epsilon(trainer):
    trainer.model.layers[1].epsilon = 1.0


# The options of the saved run, those of a different run, and the start of the mismatch in the error message.
DIFFERENT_RUNS = {
    "array_row": ({}, {"x": np.where(np.arange(100)[:, None] == 57, 0, X)}, "data:"),
    "sample_weight": ({}, {"sample_weight": np.ones(100)}, "data:"),
    "validation_data": ({"validation_data": (X, Y)}, {"validation_data": (X[::-1], Y)}, "validation data:"),
    "generator_batch": (
        {"build_dataset": build_generator_dataset},
        {"build_dataset": build_generator_dataset, "y": (Y + 1) % 3},
        "data:",
    ),
    "dataset_filter": (create_fold_options(0), create_fold_options(1), "sources:"),
    "dataset_array": (create_fold_options(0), {**create_fold_options(0), "x": -X}, "sources:"),
    "dataset_map": (create_scaling_options(1), create_scaling_options(2), "sources:"),
    "generator_closure": (
        create_subset_options(np.arange(50)),
        create_subset_options(np.arange(50, 100)),
        "sources:",
    ),
    "activation": (
        {"activation": "tanh"},
        {"activation": "relu"},
        r"model.layers\[0\].activation: tanh in the checkpoint, relu in this run",
    ),
    "weight_decay_exclusion": (
        create_weight_decay_options("kernel"),
        create_weight_decay_options("bias"),
        "step's computation:",
    ),
    "scalar_variable": (
        create_temperature_options(1.0),
        create_temperature_options(2.0),
        "model.temperature: 1 in the checkpoint",
    ),
    "learning_rate": ({}, {"learning_rate": 0.5}, "optimizer._learning_rate: 0.01 in the checkpoint, 0.5"),
    "schedule": (
        {"learning_rate": keras.optimizers.schedules.CosineDecay(0.01, 9)},
        {"learning_rate": keras.optimizers.schedules.CosineDecay(0.01, 8)},
        "optimizer._learning_rate.decay_steps",
    ),
    "clipnorm": ({}, {"modify_trainer": set_clipnorm}, "optimizer.clipnorm"),
    "layer_attribute": ({}, {"modify_trainer": set_epsilon}, r"model.layers\[1\].epsilon"),
    "loss_option": (
        {"loss": keras.losses.SparseCategoricalCrossentropy(label_smoothing=0.0)},
        {"loss": keras.losses.SparseCategoricalCrossentropy(label_smoothing=0.1)},
        "loss._fn_kwargs.label_smoothing",
    ),
    "loss_code": (
        {"loss": lambda y, output: output[:, 0] * 2},
        {"loss": lambda y, output: output[:, 0] * 3},
        r"loss \(in Python",
    ),
    "callback_setting": (
        {"callbacks": [loops.EarlyStopping("loss", patience=3)]},
        {"callbacks": [loops.EarlyStopping("loss", patience=4)]},
        "EarlyStopping 0.patience",
    ),
}


@pytest.mark.fast_cases("array_row")
@pytest.mark.parametrize("case", DIFFERENT_RUNS)
def test_resume_rejects_different_run_and_accepts_same_run(case, tmp_path, caplog):
    saved_options, different_options, mismatch = DIFFERENT_RUNS[case]
    fit_model(tmp_path, **saved_options)
    expected_files = read_files(tmp_path)
    with pytest.raises(ValueError, match=f"holds a different run. Mismatch in {mismatch}"):
        fit_model(tmp_path, **different_options)
    assert read_files(tmp_path) == expected_files
    assert "The run in" not in caplog.text
    assert len(fit_model(tmp_path, **saved_options, epochs=3)["loss"]) == 3
    assert "resumes in epoch 3" in caplog.text


def test_resume_rejects_rewritten_dataset_file(tmp_path):
    data_path = tmp_path / "rows.txt"

    def run_epoch(first_value):
        data_path.write_text("".join(f"{first_value + index}\n" for index in range(99)))
        dataset = tf.data.TextLineDataset(str(data_path)).map(tf.strings.to_number).shuffle(99).batch(9)
        loops.Loop(tf.reduce_sum, jit_compile=False).run(dataset, checkpoint_dir=tmp_path / "run")

    run_epoch(1)
    run_epoch(1)
    with pytest.raises(ValueError, match="Mismatch in sources"):
        run_epoch(2)


def run_identity_loop(directory, epochs):
    loop = loops.Loop(lambda x: x, jit_compile=False)
    return loop.run(np.ones(2), epochs, checkpoint_dir=directory, verbose=0)


@pytest.mark.parametrize("key", [checkpoint_keys.BATCH_SIZE, checkpoint_keys.STEP])
def test_resume_rejects_signature_without_required_key(key, tmp_path):
    run_identity_loop(tmp_path, 1)
    path = max(tmp_path.glob("checkpoint-*"))
    manifest, arrays = archive.read_archive(path, "checkpoint")
    del manifest[checkpoint_keys.SIGNATURE][key]
    archive.write_archive(path, "checkpoint", manifest, arrays)
    with pytest.raises(ValueError, match=f"Mismatch in {key}: no entry in the checkpoint"):
        run_identity_loop(tmp_path, 2)


def test_resume_rejects_renamed_key_that_migration_treats_as_optional(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_keys, "STEPS_PER_EPOCH", "epoch length")
        run_identity_loop(tmp_path, 1)
    with pytest.raises(ValueError, match="Mismatch in epoch length: all in the checkpoint, no entry in this"):
        run_identity_loop(tmp_path, 2)
