"""Trains a character-level transformer on the source of Python's standard library, and prints a sample.

python examples/language_model.py [train|evaluate|predict|export] [--steps=3000] [--experts=4] [--prompt=TEXT]
"""

import sysconfig
from pathlib import Path

import keras
import numpy as np
from absl import flags

from fusetape import layers, loops, scripts

EXPERTS = flags.DEFINE_integer("experts", 0, "Experts in each block, with top-2 routing. 0 for dense blocks.")
PROMPT = flags.DEFINE_string("prompt", "def ", "The ASCII text that the sample continues.")

SEQUENCE_LENGTH = 96
MODEL_WIDTH = 96
VOCABULARY_SIZE = 128


def load_tokens() -> np.ndarray:
    """Returns the top-level modules of the standard library as ASCII codes."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    tokens = np.frombuffer(b"".join(path.read_bytes() for path in paths), np.uint8)
    return tokens[tokens < VOCABULARY_SIZE]


def build_feed_forward(units: int) -> layers.Layer:
    return layers.Sequential([layers.GatedDense(units), layers.Dense(MODEL_WIDTH)])


def build_model(expert_count: int, block_count: int = 2) -> layers.Layer:
    """Returns a pre-norm decoder with rotary position embeddings and tied input and output embeddings."""
    embedding = layers.Embedding(VOCABULARY_SIZE, MODEL_WIDTH)
    model = layers.Sequential([embedding])
    for _ in range(block_count):
        feed_forward: layers.Layer
        if expert_count:
            experts = [build_feed_forward(MODEL_WIDTH) for _ in range(expert_count)]
            feed_forward = layers.MixtureOfExperts(experts)
        else:
            feed_forward = build_feed_forward(2 * MODEL_WIDTH)
        model.add(layers.Residual([layers.RMSNorm(), layers.Attention(4, is_causal=True, rotary=True)]))
        model.add(layers.Residual([layers.RMSNorm(), feed_forward]))
    model.add(layers.RMSNorm())
    model.add(layers.TiedOutput(embedding))
    return model


def print_sample(model: layers.Layer, min_length: int = 400) -> None:
    """Continues --prompt half a window at a time, so that no position exceeds those of training."""
    tokens = list(PROMPT.value.encode("ascii"))
    half_length = SEQUENCE_LENGTH // 2
    while len(tokens) < min_length:
        tokens.extend(loops.generate_tokens(model, [tokens[-half_length:]], half_length, temperature=0.7)[0])
    print(bytes(tokens).decode("ascii"))


def build_experiment() -> scripts.Experiment:
    """The test loss is in nats per character, on the last 2% of the text."""
    window_length = SEQUENCE_LENGTH + 1  # the targets are the inputs shifted by one token
    windows = np.lib.stride_tricks.sliding_window_view(load_tokens(), window_length)[::window_length]
    train_windows, test_windows = np.split(windows, [len(windows) * 49 // 50])

    model = build_model(EXPERTS.value)
    steps = flags.FLAGS.steps or flags.FLAGS.epochs * len(train_windows) // flags.FLAGS.batch_size
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps, warmup_target=5e-3, warmup_steps=steps // 20
    )
    optimizer = keras.optimizers.AdamW(schedule)
    trainer = loops.Trainer(model, "sparse_categorical_crossentropy", optimizer, seed=flags.FLAGS.seed)
    return scripts.Experiment.from_trainer(
        trainer,
        train_windows[:, :-1],
        train_windows[:, 1:],
        evaluate=lambda: trainer.evaluate(test_windows[:, :-1], test_windows[:, 1:]),
        finish=lambda: print_sample(model),
        predict=lambda: print_sample(model),
    )


if __name__ == "__main__":
    scripts.run_app(build_experiment, steps=3000, batch_size=16, out="language_model_run")
