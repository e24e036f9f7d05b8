"""Jobs that train many models."""

import itertools
from typing import Any

import keras
import numpy as np
from harness import Job

from fusetape import layers, loops
from fusetape.scripts.readers.source import DIGITS_PATH
from jobs.baselines import build_layers
from jobs.workloads import LOSS, Workload


def create_population_job(workload: Workload, member_count: int) -> Job:
    def build_member(seed: int) -> loops.Trainer:
        optimizer = keras.optimizers.Adam(1e-3 * 0.9**seed)
        model = layers.Sequential(build_layers(layers, workload))
        return loops.Trainer(model, LOSS, optimizer, ["accuracy"], seed)

    population = loops.Population(map(build_member, range(member_count)))
    x, y = workload.generate_data()
    return lambda: float(population.fit(x, y, workload.epochs, workload.batch_size, verbose=0)[0]["loss"][-1])


def create_sweep_job(use_population: bool) -> Job:
    """Sweeps 4 learning rates, 4 dropout rates and 2 weight decays. The job returns the best accuracy."""
    with np.load(DIGITS_PATH) as file:
        x, y = (file[name] for name in file.files[:2])
    x = x.reshape(len(x), -1) / np.float32(16)
    permutation = np.random.default_rng(0).permutation(len(x))
    validation_indices, train_indices = np.split(permutation, [360])
    validation_data = (x[validation_indices], y[validation_indices])
    options: dict[str, Any] = {"epochs": 20, "validation_data": validation_data, "verbose": 0}

    def build_member(learning_rate: float, dropout: float, weight_decay: float) -> loops.Trainer:
        model = layers.Sequential(
            [layers.Dense(64, "relu"), layers.Dropout(dropout), layers.Dense(10, "softmax")]
        )
        optimizer = keras.optimizers.AdamW(learning_rate, weight_decay)
        return loops.Trainer(model, LOSS, optimizer, ["accuracy"], seed=0)

    def run_sweep() -> float:
        grid = itertools.product([1e-3, 3e-3, 1e-2, 3e-2], [0.0, 0.1, 0.2, 0.3], [1e-4, 1e-2])
        trainers = list(itertools.starmap(build_member, grid))
        if use_population:
            histories = loops.Population(trainers).fit(x[train_indices], y[train_indices], **options)
        else:
            histories = [trainer.fit(x[train_indices], y[train_indices], **options) for trainer in trainers]
        return float(max(history["val_accuracy"][-1] for history in histories))

    return run_sweep
