"""Jobs for each of fusetape's APIs for training, evaluation and prediction."""

import enum
import importlib
import tempfile
import weakref
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from harness import Job

from fusetape import layers, loops
from fusetape.loops.keras import fit
from jobs.baselines import build_keras_model, build_layers
from jobs.workloads import LOSS, Workload


class Feature(enum.Enum):
    """One difference from a default `Trainer.fit`. The value is its table label."""

    NO_DIVERGENCE_DETECTION = "divergence detection disabled"
    CHECKPOINTS = "checkpoints"
    PARTIAL_LAST_BATCH = "partial last batch"
    VALIDATION = "validation"
    MEMORY_MAP = "memory map"
    DATASET = "Dataset"


class FallbackOp(enum.Enum):
    """An op outside XLA to add to a custom step. The value is its table label."""

    PERIODIC_SUMMARY = "summary every 100 steps"
    SUMMARY = "summary in every step"
    BETWEEN_PASSES = "op between the forward and backward passes"


def create_trainer_job(workload: Workload, feature: Feature | None = None) -> Job:
    trainer = _build_trainer(workload, stop_on_divergence=feature is not Feature.NO_DIVERGENCE_DETECTION)
    x, y = workload.generate_data()
    temporary_directory = tempfile.TemporaryDirectory()
    options: dict[str, Any] = {"x": x, "y": y, "batch_size": workload.batch_size, "epochs": workload.epochs}
    if feature is Feature.PARTIAL_LAST_BATCH:
        options.update(x=x[:-7], y=y[:-7])
    elif feature is Feature.VALIDATION:
        options["validation_data"] = (x[: len(x) // 6], y[: len(x) // 6])
    elif feature is Feature.MEMORY_MAP:
        path = Path(temporary_directory.name, "x.npy")
        np.save(path, x)
        options["x"] = np.load(path, mmap_mode="r")
    elif feature is Feature.DATASET:
        dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(workload.batch_size)
        options.update(x=dataset, y=None, batch_size=None)

    def run_training() -> float:
        with tempfile.TemporaryDirectory(dir=temporary_directory.name) as directory:
            checkpoint_dir = directory if feature is Feature.CHECKPOINTS else None
            history = trainer.fit(**options, checkpoint_dir=checkpoint_dir, verbose=0)
        return float(history["loss"][-1])

    return run_training


def create_custom_step_job(workload: Workload, fallback_op: FallbackOp | None = None) -> Job:
    """Trains with `Loop` and a `tf.GradientTape` step."""
    model = layers.Sequential(build_layers(layers, workload))
    optimizer = keras.optimizers.get(workload.optimizer)
    data = workload.generate_data()
    log_directory = tempfile.TemporaryDirectory()
    writer = tf.summary.create_file_writer(log_directory.name)

    def write_summary(loss: tf.Tensor, condition: Any) -> None:
        with writer.as_default(), tf.summary.record_if(condition):
            tf.summary.scalar("loss", loss, step=optimizer.iterations)

    def train_step(x: tf.Tensor, y: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            outputs = model(x, training=True)
            loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, outputs))
            if fallback_op is FallbackOp.BETWEEN_PASSES:
                loss = tf.math.log(tf.math.bessel_i0(loss))
        if fallback_op is FallbackOp.PERIODIC_SUMMARY:
            write_summary(loss, optimizer.iterations % 100 == 0)
        elif fallback_op is FallbackOp.SUMMARY:
            write_summary(loss, True)
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"loss": loss, "accuracy": tf.argmax(outputs, 1, tf.int32) == y}

    loop = loops.Loop(train_step, [model, optimizer], seed=0)
    weakref.finalize(loop, log_directory.cleanup)
    return lambda: float(loop.run(data, workload.epochs, workload.batch_size, verbose=0)["loss"][-1])


def create_keras_fit_job(workload: Workload, package: str, use_drop_ins: bool = False) -> Job:
    """Trains a Keras model with `loops.keras.fit`."""
    model = build_keras_model(workload, package, use_drop_ins)
    x, y = workload.generate_data()
    return lambda: float(
        fit(model, x, y, workload.batch_size, workload.epochs, verbose=0).history["loss"][-1]
    )


def create_eager_call_job(workload: Workload, package: str, use_drop_ins: bool) -> Job:
    """Calls a Keras model eagerly 60 times on one batch."""
    model = build_keras_model(workload, package, use_drop_ins)
    x, _ = workload.generate_data()
    batch = tf.constant(x[: workload.batch_size])
    return lambda: [model(batch, training=True) for _ in range(60)]


def create_inference_job(
    workload: Workload,
    method_name: str,
    example_count: int,
    call_count: int,
    keras_batch_size: int | None = None,
) -> Job:
    """Calls `predict` or `evaluate` of a Trainer, or of a Keras model if `keras_batch_size` is set."""
    x, y = workload.generate_data()
    arrays = [x[:example_count]]
    if method_name == "evaluate":
        arrays.append(y[:example_count])
    options = {}
    if keras_batch_size is None:
        method = getattr(_build_trainer(workload), method_name)
    else:
        method = getattr(build_keras_model(workload, "keras"), method_name)
        options = {"batch_size": keras_batch_size, "verbose": 0}
    return lambda: [method(*arrays, **options) for _ in range(call_count)]


def create_cnn_job(package: str, use_fusetape: bool) -> Job:
    """Trains a small convolutional model with `loops.keras.fit` or with default `Model.fit`."""
    keras_module = importlib.import_module(package)
    model = keras_module.Sequential(
        [
            keras_module.Input((28, 28, 1)),
            keras_module.layers.Conv2D(8, 3, activation="relu"),
            keras_module.layers.MaxPool2D(),
            keras_module.layers.Conv2D(16, 3, activation="relu"),
            keras_module.layers.MaxPool2D(),
            keras_module.layers.Flatten(),
            keras_module.layers.Dense(10, "softmax"),
        ]
    )
    model.compile("adam", LOSS, metrics=["accuracy"])
    rng = np.random.default_rng(0)
    x = rng.random((6400, 28, 28, 1), "float32")
    y = rng.integers(10, size=6400)
    fit_model = fit if use_fusetape else type(model).fit
    return lambda: fit_model(model, x, y, 32, verbose=0)


def create_iteration_job(workload: Workload) -> Job:
    """Iterates over the workload's data as a `tf.data.Dataset`, without training."""
    dataset = tf.data.Dataset.from_tensor_slices(workload.generate_data()).batch(workload.batch_size)
    return lambda: sum(1 for _ in range(workload.epochs) for _ in dataset)


def _build_trainer(workload: Workload, **options: Any) -> loops.Trainer:
    model = layers.Sequential(build_layers(layers, workload))
    return loops.Trainer(model, LOSS, workload.optimizer, ["accuracy"], seed=0, **options)


def create_single_thread_job(workload: Workload) -> Job:
    """As `create_trainer_job`, with one intra-op thread. It needs a worker of its own."""
    tf.config.threading.set_intra_op_parallelism_threads(1)
    return create_trainer_job(workload)
