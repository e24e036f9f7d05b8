"""Greedy generation from one decoder in fusetape and in PyTorch.

Each function imports its framework, so that a worker process loads only the one that it times.
"""

import dataclasses
from typing import Any

import numpy as np
from harness import Job


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """Pre-norm blocks with rotary positions, two query heads per key head and SwiGLU, and tied embeddings."""

    width: int
    block_count: int
    vocabulary_size: int
    batch_size: int
    head_depth: int = 32
    prompt_length: int = 16
    length: int = 512

    @property
    def head_count(self) -> int:
        return self.width // self.head_depth

    @property
    def hidden_width(self) -> int:
        return 3 * self.width

    @property
    def token_count(self) -> int:
        return self.length - self.prompt_length

    def generate_prompt(self) -> np.ndarray:
        shape = (self.batch_size, self.prompt_length)
        return np.random.default_rng(0).integers(self.vocabulary_size, size=shape, dtype="int32")


def build_model(config: DecoderConfig) -> Any:
    from fusetape import layers

    embedding = layers.Embedding(config.vocabulary_size, config.width)
    model = layers.Sequential([embedding])
    for _ in range(config.block_count):
        attention = layers.Attention(
            config.head_count, num_key_value_heads=config.head_count // 2, is_causal=True, rotary=True
        )
        feed_forward = [layers.GatedDense(config.hidden_width), layers.Dense(config.width)]
        model.add(layers.Residual([layers.RMSNorm(), attention]))
        model.add(layers.Residual([layers.RMSNorm(), *feed_forward]))
    model.add(layers.RMSNorm())
    model.add(layers.TiedOutput(embedding))
    return model


def create_fusetape_job(config: DecoderConfig) -> Job:
    from fusetape import loops

    model = build_model(config)
    prompt = config.generate_prompt()
    return lambda: loops.generate_tokens(model, prompt, config.token_count)


def create_recomputation_job(config: DecoderConfig, token_count: int) -> Job:
    """Calls the compiled model on the whole sequence for each of `token_count` tokens.

    A compiled model needs a fixed length, so every token costs the same. The sequence is padded to the mean
    length of the prefixes, half of `config.length`, which is less work than any real loop with padding has.
    """
    from fusetape import loops

    predictor = loops.Predictor(_select_last_position(build_model(config)))
    tokens = np.zeros((config.batch_size, config.length // 2), "int32")

    def run_generation() -> None:
        for position in range(token_count):
            tokens[:, position] = predictor(tokens, config.batch_size).argmax(-1)

    return run_generation


def _select_last_position(model: Any) -> Any:
    """Returns a model that computes logits only for the last position."""
    from fusetape import layers

    *body, output_layer = model.layers
    return layers.Sequential([*body, lambda hidden: hidden[:, -1], output_layer])


def create_pytorch_job(config: DecoderConfig) -> Job:
    """An eager loop with a preallocated cache, one projection for queries, keys and values, and SDPA."""
    import torch
    from torch import nn

    width = config.width
    depth = config.head_depth
    head_counts = [config.head_count, config.head_count // 2, config.head_count // 2]
    angles = torch.outer(torch.arange(config.length), 10_000.0 ** (-torch.arange(0, depth, 2) / depth))
    cos_table = angles.cos()
    sin_table = angles.sin()

    def rotate_features(x: Any, cos: Any, sin: Any) -> Any:
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.attention_norm = nn.RMSNorm(width)
            self.qkv = nn.Linear(width, sum(head_counts) * depth)
            self.projection = nn.Linear(width, width)
            self.feed_forward_norm = nn.RMSNorm(width)
            self.up = nn.Linear(width, 2 * config.hidden_width)
            self.down = nn.Linear(config.hidden_width, width)

        def forward(self, hidden: Any, cache: Any, start: int, cos: Any, sin: Any) -> Any:
            batch_size, count, _ = hidden.shape
            stop = start + count
            heads = self.qkv(self.attention_norm(hidden)).view(batch_size, count, -1, depth).transpose(1, 2)
            query, key, value = heads.split(head_counts, 1)
            keys, values = cache
            keys[:, :, start:stop] = rotate_features(key, cos, sin)
            values[:, :, start:stop] = value
            output = nn.functional.scaled_dot_product_attention(
                rotate_features(query, cos, sin),
                keys[:, :, :stop],
                values[:, :, :stop],
                is_causal=start == 0,
                enable_gqa=True,
            )
            hidden = hidden + self.projection(output.transpose(1, 2).flatten(2))
            gate, up = self.up(self.feed_forward_norm(hidden)).chunk(2, -1)
            return hidden + self.down(nn.functional.silu(gate) * up)

    embedding = nn.Embedding(config.vocabulary_size, width)
    blocks = [Block() for _ in range(config.block_count)]
    output_norm = nn.RMSNorm(width)
    prompt = torch.from_numpy(config.generate_prompt()).long()
    cache_shape = (config.batch_size, head_counts[1], config.length, depth)

    @torch.inference_mode()
    def run_generation() -> Any:
        caches = [(torch.empty(cache_shape), torch.empty(cache_shape)) for _ in blocks]
        outputs = [prompt]
        start = 0
        for _ in range(config.token_count):
            hidden = embedding(outputs[-1])
            stop = start + hidden.shape[1]
            cos = cos_table[start:stop]
            sin = sin_table[start:stop]
            for block, cache in zip(blocks, caches, strict=True):
                hidden = block(hidden, cache, start, cos, sin)
            logits = nn.functional.linear(output_norm(hidden[:, -1]), embedding.weight)
            outputs.append(logits.argmax(-1, keepdim=True))
            start = stop
        return torch.cat(outputs[1:], 1)

    return run_generation
