"""Memory, fault tolerance and end-to-end time: python benchmarks/limits.py [name ...].

Each benchmark runs in a new process, and imports only the libraries that it needs.
"""

import importlib
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from harness import read_peak_memory_mb, read_resident_memory_mb, reset_peak_memory
from jobs.workloads import LOSS
from settings import CLI_PATH, add_examples_to_path


def measure_resident_memory(directory: Path) -> str:
    trainer = _build_trainer()
    x, y = _generate_data(640_000, 784)
    initial_mb = read_resident_memory_mb()
    trainer.fit(x, y, batch_size=128, verbose=0)
    increase_mb = read_peak_memory_mb() - initial_mb
    return f"training on a 2 GB array peaks {increase_mb:.0f} MB above the array and TensorFlow"


def measure_streaming_memory(directory: Path) -> str:
    trainer = _build_trainer()
    peaks_mb = []
    for example_count in (64_000, 640_000):
        x, y = _generate_data(example_count, 784)
        path = directory / f"{example_count}.npy"
        np.save(path, x)
        del x
        reset_peak_memory()
        trainer.fit(np.load(path, mmap_mode="r"), y, batch_size=128, verbose=0)
        peaks_mb.append(read_peak_memory_mb())
    small_mb, large_mb = peaks_mb
    return (
        f"the process peaks at {small_mb:.0f} MB on a 0.2 GB memory map, and {large_mb:.0f} MB on a 2 GB one"
    )


def measure_memory_growth(directory: Path) -> str:
    trainer = _build_trainer()
    x, y = _generate_data(1000, 20)
    trainer.fit(x, y, batch_size=50, verbose=0)
    initial_mb = read_resident_memory_mb()
    for example_count in range(1, 1001):
        trainer.predict(x[:example_count])
    for seed in range(200):
        _build_trainer(seed).fit(x, y, batch_size=50, verbose=0)
    increase_mb = read_resident_memory_mb() - initial_mb
    return f"predict at 1,000 input sizes and 200 models grow the process by {increase_mb:.0f} MB"


def measure_resume_in_epochs(directory: Path) -> str:
    return _measure_resume(directory, _train_in_epochs, kill_count=20)


def measure_resume_in_steps(directory: Path) -> str:
    return _measure_resume(directory, _train_in_steps, kill_count=10)


def measure_and_or_example(directory: Path) -> str:
    add_examples_to_path()
    import and_or

    comparisons = []
    for package in ("keras", "tf_keras"):
        keras_module = importlib.import_module(package)
        layers_module = importlib.import_module(f"fusetape.layers.{package}")
        model = and_or.build_keras_model("B", keras_module, layers_module)
        model.fit(and_or.get_inputs("B"), and_or.labels, 4, verbose=0)
        baseline_seconds = 100 * _time_call(
            model.fit, and_or.get_inputs("B"), and_or.labels, 4, 200, verbose=0
        )
        seconds = _time_call(and_or.train_keras_model, "B", keras_module, layers_module)
        comparisons.append(f"{package} {seconds:.1f} s against {baseline_seconds:.0f} s")
    module_seconds = _time_call(and_or.train_module, "B")
    return (
        f"20,000 epochs: a module {module_seconds:.1f} s, {', '.join(comparisons)} "
        "(100 × 200 epochs of Model.fit)"
    )


def measure_table_preprocessing(directory: Path) -> str:
    import pandas
    import pyarrow.csv

    from fusetape.scripts import options
    from fusetape.scripts.preprocessing.pipeline import prepare_data

    rng = np.random.default_rng(0)
    flags = options.define_flags("train")
    path = directory / "table.csv"
    summaries = []
    for row_count in (100_000, 1_000_000):
        columns = {f"x{index}": rng.normal(size=row_count).round(5) for index in range(45)}
        columns |= {f"c{index}": rng.choice(["red", "green", "blue"], row_count) for index in range(5)}
        pyarrow.csv.write_csv(pyarrow.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))
        flags(["train", f"--data={path}", "--target=x0"])
        rounds = [(_time_call(prepare_data, flags), _time_call(pandas.read_csv, path)) for _ in range(5)]
        seconds, pandas_seconds = np.median(rounds, axis=0)
        summaries.append(
            f"{row_count:,} rows of 50 columns are preprocessed in {seconds:.2f} s, "
            f"and read by pandas in {pandas_seconds:.2f} s"
        )
    return "; ".join(summaries)


def measure_command_line(directory: Path) -> str:
    train_arguments = ["train", "--hidden=20,20", "--epochs=20", "--batch_size=100", f"--out={directory}/run"]
    train_label = "train"
    if "FUSETAPE_MNIST" in os.environ:
        train_arguments.append(f"--data={os.environ['FUSETAPE_MNIST']}")
        train_label = "train on MNIST"
    summaries = []
    for label, arguments in [("--help", ["--help"]), (train_label, train_arguments)]:
        seconds = _time_call(subprocess.run, [CLI_PATH, *arguments], capture_output=True, check=True)
        summaries.append(f"{label} takes {seconds:.2f} s")
    return ", ".join(summaries)


def _build_trainer(seed: int = 0) -> Any:
    from fusetape import layers, loops

    model = layers.Sequential([layers.Dense(32, "relu"), layers.Dropout(0.2), layers.Dense(10, "softmax")])
    return loops.Trainer(model, LOSS, "adam", ["accuracy"], seed)


def _generate_data(example_count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).random((example_count, width), "float32")
    return x, x[:, :10].argmax(1)


def _time_call(function: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    start_time = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start_time


def _delay_training(_report: object) -> None:
    """A callback that sleeps, so that on any machine the run is still active when the signal arrives."""
    time.sleep(0.01)


def _save_weights(model: Any, directory: Path) -> None:
    np.concatenate([weight.ravel() for weight in model.get_weights()]).tofile(directory / "weights")


def _train_in_epochs(directory: Path) -> None:
    trainer = _build_trainer()
    x, y = _generate_data(6000, 200)
    trainer.fit(
        x, y, epochs=200, batch_size=60, callbacks=[_delay_training], checkpoint_dir=directory, verbose=0
    )
    _save_weights(trainer.model, directory)


def _train_in_steps(directory: Path) -> None:
    import keras
    import tensorflow as tf

    from fusetape import loops

    model = _build_trainer().model
    optimizer = keras.optimizers.Adam()

    def train_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            outputs = model(x + tf.random.normal(x.shape), training=True)
            loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, outputs))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    loop = loops.Loop(train_step, [model, optimizer], seed=0)
    data = loops.Sample(_generate_data(6000, 200), 60)
    loop.run(data, steps=20_000, callbacks=[_delay_training], checkpoint_dir=directory, verbose=0)
    _save_weights(model, directory)


def _measure_resume(directory: Path, train_model: Callable[[Path], None], kill_count: int) -> str:
    """Interrupts and resumes runs of `train_model`, and compares them with an uninterrupted run."""
    importlib.import_module("fusetape.loops")  # imported once here, because each run is a fork

    def run_process(run_directory: Path, signal_number: int | None = None) -> float:
        """Returns the seconds until the process exits, counted from the signal if there is one."""
        process = multiprocessing.get_context("fork").Process(target=train_model, args=[run_directory])
        process.start()
        if signal_number:
            while process.is_alive() and not any(run_directory.glob("checkpoint-*")):
                time.sleep(0.01)
            time.sleep(random.uniform(0, 1.2))
            assert process.pid is not None
            os.kill(process.pid, signal_number)
        return _time_call(process.join)

    def interrupt_and_resume(run_directory: Path, signal_number: int) -> tuple[bool, float]:
        """Returns whether the final weights are as expected, and the seconds from the signal to the exit."""
        exit_seconds = run_process(run_directory, signal_number)
        if (run_directory / "weights").exists():
            raise RuntimeError(f"The run in {run_directory} finished before signal {signal_number} was sent.")
        run_process(run_directory)
        return (run_directory / "weights").read_bytes() == expected_weights, exit_seconds

    run_process(directory / "uninterrupted")
    expected_weights = (directory / "uninterrupted" / "weights").read_bytes()
    identical_count = 0
    for index in range(kill_count):
        is_identical, _ = interrupt_and_resume(directory / str(index), signal.SIGKILL)
        identical_count += is_identical
    is_identical, exit_seconds = interrupt_and_resume(directory / "terminated", signal.SIGTERM)
    return (
        f"{identical_count} of {kill_count} killed runs end bit-identical. "
        f"SIGTERM takes {exit_seconds:.1f} s ({is_identical=})"
    )


# Each function receives a temporary directory, and returns a one-line summary.
BENCHMARKS = {
    "resident_memory": measure_resident_memory,
    "streaming_memory": measure_streaming_memory,
    "many_models": measure_memory_growth,
    "kills": measure_resume_in_epochs,
    "kills_in_steps": measure_resume_in_steps,
    "and_or": measure_and_or_example,
    "tables": measure_table_preprocessing,
    "command_line": measure_command_line,
}


def main() -> None:
    if sys.argv[1:2] == ["--worker"]:
        name, directory = sys.argv[2:]
        print(BENCHMARKS[name](Path(directory)))
        return
    for name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            command = [sys.executable, __file__, "--worker", name, directory]
            process = subprocess.run(command, capture_output=True, text=True)
        print(f"- {name}: {process.stdout.strip() or process.stderr[-2000:]}", flush=True)


if __name__ == "__main__":
    main()
