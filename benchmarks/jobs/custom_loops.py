"""Training loops other than epochs over a fixed dataset, in fusetape and in plain TensorFlow or Keras."""

import contextlib
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from harness import Job
from settings import add_examples_to_path

from fusetape import loops
from fusetape.loops.keras import fit
from fusetape.scripts.app import ScriptApplication


def create_burgers_job() -> Job:
    """Solves Burgers' equation. The job returns the relative error."""
    add_examples_to_path()
    import burgers

    application = ScriptApplication(
        burgers.build_experiment, "burgers.py", {"steps": 2000, "batch_size": 256}
    )

    def solve_equation() -> float:
        with (
            tempfile.TemporaryDirectory() as directory,
            contextlib.chdir(directory),
            contextlib.redirect_stdout(sys.stderr),
        ):
            application.run([])
            return float(json.loads(Path("run/metrics.json").read_text())["test"]["relative_error"])

    return solve_equation


def create_cartpole_job(use_fusetape: bool) -> Job:
    """Trains an agent from a new seed in each call, including tracing and compilation."""
    add_examples_to_path()
    import cartpole

    seeds = itertools.count()
    if use_fusetape:
        return lambda: cartpole.train_policy(next(seeds))

    def run_training() -> None:
        keras.utils.set_random_seed(next(seeds))
        train_step, _, _ = cartpole.create_agent(cartpole.STEPS)
        compiled_step = tf.function(train_step, jit_compile=True)
        for _ in range(cartpole.STEPS):
            compiled_step()

    return run_training


def create_cartpole_evaluation_job() -> Job:
    """Trains agents from five seeds. The job returns how many reach a mean return of 475."""
    add_examples_to_path()
    import cartpole

    return lambda: float(
        sum(cartpole.evaluate_policy(cartpole.train_policy(seed)[0]) >= 475 for seed in range(5))
    )


def create_q_network_job(use_fusetape: bool) -> Job:
    """Runs 500 single steps of a Q-network. Python reads each step's errors, as prioritized replay does."""
    model = _build_network()
    optimizer = keras.optimizers.Adam()

    def train_step(x: tf.Tensor, actions: tf.Tensor, targets: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            errors = tf.gather(model(x), actions, batch_dims=1) - targets
            loss = tf.reduce_mean(errors**2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return {"loss": loss, "errors": errors}

    if use_fusetape:
        run_step = loops.Loop(train_step, [model, optimizer]).run_step
    else:
        run_step = tf.function(train_step, jit_compile=True)
    rng = np.random.default_rng(0)
    batch = (rng.random((64, 4), "float32"), rng.integers(2, size=64), rng.random(64, "float32"))
    return lambda: [run_step(*batch)["errors"].numpy() for _ in range(500)]


def create_growing_dataset_job(use_fusetape: bool) -> Job:
    """Fits a new model 120 times, on 531 to 4,000 examples."""
    x = np.random.default_rng(0).random((4000, 4), "float32")

    def run_training() -> None:
        model = _build_network()
        model.compile("adam", "mse")
        fit_model = fit if use_fusetape else type(model).fit
        for example_count in np.linspace(531, 4000, 120, dtype=int):
            fit_model(model, x[:example_count], x[:example_count, :2], 64, verbose=0)

    return run_training


def _build_network() -> Any:
    hidden_layers = [keras.layers.Dense(64, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((4,)), *hidden_layers, keras.layers.Dense(2)])
