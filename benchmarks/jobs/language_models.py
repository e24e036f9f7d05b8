"""One causal transformer in fusetape, Keras, JAX and PyTorch.

Each function imports its framework, so that a worker process loads only the one that it times.
"""

import dataclasses
from typing import Any

import numpy as np
from harness import Job

from jobs.baselines import create_jax_scan_job
from jobs.workloads import LOSS


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """Pre-norm blocks with a gelu layer of twice the width, and dropout on attention and on each branch."""

    length: int
    batch_size: int
    dropout: float
    width: int = 128
    head_count: int = 4
    block_count: int = 2
    vocabulary_size: int = 100
    step_count: int = 10

    def generate_data(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns random token ids, and the next token at each position."""
        shape = (self.step_count * self.batch_size, self.length + 1)
        ids = np.random.default_rng(0).integers(self.vocabulary_size, size=shape, dtype="int32")
        return ids[:, :-1].copy(), ids[:, 1:].copy()


def create_fusetape_job(config: TransformerConfig) -> Job:
    from fusetape import layers, loops

    model = layers.Sequential([layers.Embedding(config.vocabulary_size, config.width)])
    for _ in range(config.block_count):
        attention = [layers.Attention(config.head_count, dropout=config.dropout, is_causal=True)]
        feed_forward = [layers.Dense(2 * config.width, "gelu"), layers.Dense(config.width)]
        for branch in (attention, feed_forward):
            model.add(layers.Residual([layers.RMSNorm(), *branch, layers.Dropout(config.dropout)]))
    model.add(layers.RMSNorm())
    model.add(layers.Dense(config.vocabulary_size))
    trainer = loops.Trainer(model, LOSS, seed=0)
    x, y = config.generate_data()
    return lambda: float(trainer.fit(x, y, batch_size=config.batch_size, verbose=0)["loss"][-1])


def create_keras_job(config: TransformerConfig) -> Job:
    import keras
    from keras import layers

    ids = keras.Input((config.length,), dtype="int32")
    hidden = layers.Embedding(config.vocabulary_size, config.width)(ids)
    head_width = config.width // config.head_count
    for _ in range(config.block_count):
        attention = layers.MultiHeadAttention(config.head_count, head_width, dropout=config.dropout)
        branch = layers.RMSNormalization()(hidden)
        branch = attention(branch, branch, use_causal_mask=True)
        hidden = hidden + layers.Dropout(config.dropout)(branch)
        branch = layers.RMSNormalization()(hidden)
        branch = layers.Dense(2 * config.width, "gelu")(branch)
        branch = layers.Dense(config.width)(branch)
        hidden = hidden + layers.Dropout(config.dropout)(branch)
    hidden = layers.RMSNormalization()(hidden)
    model = keras.Model(ids, layers.Dense(config.vocabulary_size)(hidden))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, jit_compile=True, steps_per_execution=config.step_count)
    x, y = config.generate_data()
    return lambda: float(model.fit(x, y, config.batch_size, verbose=0).history["loss"][-1])


def create_jax_job(config: TransformerConfig) -> Job:
    import jax
    import jax.numpy as jnp
    import optax

    rng = np.random.default_rng(0)
    width = config.width

    def initialize_dense(input_width: int, units: int) -> Any:
        kernel = rng.normal(0, input_width**-0.5, (input_width, units))
        return jnp.asarray(kernel, "float32"), jnp.zeros(units)

    def initialize_block() -> Any:
        kernel_shapes = [(width, 3 * width), (width, width), (width, 2 * width), (2 * width, width)]
        dense_layers = [initialize_dense(*shape) for shape in kernel_shapes]
        return jnp.ones(width), jnp.ones(width), *dense_layers

    def dense(x: Any, layer: Any) -> Any:
        kernel, bias = layer
        return x @ kernel + bias

    def rms_norm(x: Any, scale: Any) -> Any:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale

    def compute_loss(weights: Any, ids: Any, labels: Any, key: Any) -> Any:
        embeddings, blocks, output_scale, output_layer = weights
        dropout_keys = iter(jax.random.split(key, 3 * config.block_count))

        def dropout(x: Any) -> Any:
            if not config.dropout:
                return x
            keep_probability = 1 - config.dropout
            keep_mask = jax.random.bernoulli(next(dropout_keys), keep_probability, x.shape)
            return jnp.where(keep_mask, x / keep_probability, 0)

        hidden = embeddings[ids.ravel()]
        for attention_scale, feed_forward_scale, qkv_layer, projection, up_layer, down_layer in blocks:
            qkv = dense(rms_norm(hidden, attention_scale), qkv_layer)
            queries, keys, values = qkv.reshape(*ids.shape, 3, config.head_count, -1).transpose(2, 0, 3, 1, 4)
            scores = queries * queries.shape[-1] ** -0.5 @ keys.mT
            scores = jnp.where(np.tri(config.length, dtype=bool), scores, -1e30)
            branch = dropout(jax.nn.softmax(scores)) @ values
            branch = branch.swapaxes(1, 2).reshape(hidden.shape)
            hidden += dropout(dense(branch, projection))
            branch = dense(rms_norm(hidden, feed_forward_scale), up_layer)
            branch = jax.nn.gelu(branch, approximate=False)
            hidden += dropout(dense(branch, down_layer))
        logits = dense(rms_norm(hidden, output_scale), output_layer)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels.ravel()).mean(), ()

    blocks = [initialize_block() for _ in range(config.block_count)]
    embeddings, _ = initialize_dense(config.vocabulary_size, width)
    weights = (embeddings, blocks, jnp.ones(width), initialize_dense(width, config.vocabulary_size))
    x, y = config.generate_data()
    return create_jax_scan_job(compute_loss, weights, x, y, config.batch_size, epochs=1)


def create_pytorch_job(config: TransformerConfig) -> Job:
    import torch
    from torch import nn

    width = config.width
    dropout = nn.Dropout(config.dropout)

    class Attention(nn.Module):
        def forward(self, qkv: Any) -> Any:
            query, key, value = qkv.view(*qkv.shape[:2], 3, config.head_count, -1).permute(2, 0, 3, 1, 4)
            output = nn.functional.scaled_dot_product_attention(
                query, key, value, dropout_p=config.dropout, is_causal=True
            )
            return output.transpose(1, 2).flatten(2)

    class Residual(nn.Sequential):
        def forward(self, hidden: Any) -> Any:
            return hidden + dropout(super().forward(hidden))

    model = nn.Sequential(nn.Embedding(config.vocabulary_size, width))
    for _ in range(config.block_count):
        model.append(
            Residual(nn.RMSNorm(width), nn.Linear(width, 3 * width), Attention(), nn.Linear(width, width))
        )
        model.append(
            Residual(nn.RMSNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        )
    model.append(nn.RMSNorm(width))
    model.append(nn.Linear(width, config.vocabulary_size))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    x, y = (torch.from_numpy(ids).long() for ids in config.generate_data())

    def run_training() -> float:
        total_loss = torch.zeros(())
        for indices in torch.randperm(len(y)).view(-1, config.batch_size):
            loss = nn.functional.cross_entropy(model(x[indices]).flatten(0, 1), y[indices].ravel())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total_loss += loss.detach()
        return float(total_loss) / config.step_count

    return run_training
