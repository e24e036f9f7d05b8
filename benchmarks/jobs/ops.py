"""Jobs for the kernels and for the plain ops that they replace: forward and backward passes under XLA."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from harness import Job

from fusetape import kernels, layers, loops

SQUARE_MATMUL_JOB_FLOPS = 8 * 2 * 2048**3
_ROUTING_EXAMPLE_COUNT = 4096


def create_gradient_job(
    function: Callable[..., tf.Tensor],
    input_shapes: list[tuple[int, ...]],
    output_shape: tuple[int, ...],
    call_count: int,
) -> Job:
    """Runs `function` and its gradient under XLA `call_count` times, on random normal float32 inputs."""

    @tf.function(jit_compile=True)
    def compute_gradients(output_gradient: tf.Tensor, *inputs: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = function(*inputs)
        return output, tape.gradient(output, inputs, output_gradient)

    operands = [tf.random.normal(shape, stddev=0.3) for shape in (output_shape, *input_shapes)]

    def run_calls() -> None:
        for _ in range(call_count):
            compute_gradients(*operands)

    return run_calls


def create_dense_job(activation: str, fused: bool) -> Job:
    parameters = {}
    if activation == "threshold":
        parameters = {"threshold": 0.1, "default_value": 0.0}

    def dense(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        if fused:
            return kernels.dense(x, kernel, bias, kernels.get_activation(activation, **parameters))
        return keras.activations.get(activation)(x @ kernel + bias, **parameters)

    output_width = 512 if activation == "glu" else 1024
    return create_gradient_job(dense, [(4096, 64), (64, 1024), (1024,)], (4096, output_width), call_count=6)


def create_gated_dense_job(fused: bool) -> Job:
    def plain_gated_dense(x: tf.Tensor, gate_kernel: tf.Tensor, value_kernel: tf.Tensor) -> tf.Tensor:
        return keras.activations.silu(x @ gate_kernel) * (x @ value_kernel)

    function = kernels.gated_dense if fused else plain_gated_dense
    return create_gradient_job(function, [(2048, 128), (128, 700), (128, 700)], (2048, 700), call_count=10)


def create_cross_entropy_job(fused: bool) -> Job:
    labels = tf.random.uniform([8192], maxval=50_000, dtype=tf.int32)

    def compute_loss(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        if fused:
            return kernels.dense_cross_entropy(x, kernel, bias, labels)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ kernel + bias)

    return create_gradient_job(compute_loss, [(8192, 256), (256, 50_000), (50_000,)], (8192,), call_count=1)


def create_attention_job(is_causal: bool, fused: bool) -> Job:
    def plain_attention(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        scores = tf.einsum("bqhd,bkhd->bhqk", query / 8, key)
        if is_causal:
            scores = tf.where(tf.range(8192) <= tf.range(8192)[:, None], scores, -1e30)
        return tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(scores), value)

    shape = (1, 8192, 4, 64)
    function = functools.partial(kernels.attention, is_causal=is_causal) if fused else plain_attention
    return create_gradient_job(function, [shape] * 3, shape, call_count=1)


def create_switch_job(is_skewed: bool, use_routing: bool) -> Job:
    """Trains a `Switch`. With `is_skewed`, 86% of the examples select the first branch."""
    probabilities = [0.86] + [0.02] * 7 if is_skewed else None
    branch_indices = np.random.default_rng(1).choice(8, _ROUTING_EXAMPLE_COUNT, p=probabilities)
    branches = _build_branches()
    model = layers.Switch(branches)

    def run_forward_pass(x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        if use_routing:
            return model([x, indices])
        return sum(tf.where(indices[:, None] == index, branch(x), 0) for index, branch in enumerate(branches))

    return _create_training_job(model, run_forward_pass, branch_indices)


def create_experts_job(top_k: int, use_routing: bool) -> Job:
    branches = _build_branches()
    model = layers.MixtureOfExperts(branches, top_k)
    model.build((None, 256))

    def run_forward_pass(x: tf.Tensor) -> tf.Tensor:
        if use_routing:
            return model(x)
        gates = tf.nn.softmax(x @ model.router_kernel + model.router_bias)
        return sum(gates[:, index, None] * branch(x) for index, branch in enumerate(branches))

    return _create_training_job(model, run_forward_pass)


def create_square_matmul_job(use_bfloat16: bool) -> Job:
    """Runs eight 2048³ matmuls, to measure the machine's matmul throughput."""
    dtype = tf.bfloat16 if use_bfloat16 else tf.float32
    matrix = tf.random.normal((2048, 2048), dtype=dtype)
    square_matrix = tf.function(lambda x: tf.matmul(x, x, output_type=tf.float32), jit_compile=True)
    return lambda: [square_matrix(matrix).shape for _ in range(8)]


def _build_branches() -> list[layers.Layer]:
    return [layers.Sequential([layers.Dense(1024, "relu"), layers.Dense(256)]) for _ in range(8)]


def _create_training_job(
    model: layers.Layer, run_forward_pass: Callable[..., tf.Tensor], *extra_inputs: np.ndarray
) -> Job:
    """Runs eight steps at batch size 2048 in a `Loop`."""
    x = np.random.default_rng(0).standard_normal((_ROUTING_EXAMPLE_COUNT, 256), "float32")
    optimizer = keras.optimizers.SGD()

    def train_step(*batch: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(run_forward_pass(*batch)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    loop = loops.Loop(train_step, [model, optimizer])
    return lambda: loop.run((x, *extra_inputs), epochs=4, batch_size=2048, verbose=0)
