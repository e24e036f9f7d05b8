"""Trains, validates and predicts with 1,000 differently shaped models in one process."""

import time
from pathlib import Path

import numpy as np
from harness import read_resident_memory_mb

from fusetape import layers, loops

MODEL_COUNT = 1000


def main() -> None:
    x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    y = x.sum(1)
    compiled_count = 0
    start_time = time.perf_counter()
    for width in range(1, MODEL_COUNT + 1):
        model = layers.Sequential([layers.Dense(width, "tanh"), layers.Dense(1)])
        trainer = loops.Trainer(model, "mse", "sgd")
        history = trainer.fit(x, y, epochs=3, validation_data=(x, y), verbose=0)
        prediction_loss = np.mean((trainer.predict(x)[:, 0] - y) ** 2)
        np.testing.assert_allclose(prediction_loss, history["val_loss"][-1], rtol=1e-3)
        compiled_count += trainer.jit_compiled
    mapping_count = Path("/proc/self/maps").read_text().count("\n")
    print(
        f"{MODEL_COUNT:,} models in {time.perf_counter() - start_time:,.0f} s, "
        f"the first {compiled_count} under XLA. "
        f"The process ends with {mapping_count:,} memory mappings and {read_resident_memory_mb():,.0f} MB."
    )


if __name__ == "__main__":
    main()
