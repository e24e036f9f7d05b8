"""Typical steps, on each strategy of the process, against one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from fusetape import loops

STEP_COUNT = 20
BATCH_SIZE = 8  # which three replicas do not divide


def generate_data(*shapes, id_count=0, batch_size=BATCH_SIZE):
    rng = np.random.default_rng(0)
    shapes = [(STEP_COUNT * batch_size, *shape) for shape in shapes]
    if id_count:
        return tuple(rng.integers(id_count, size=shape, dtype="int32") for shape in shapes)
    return tuple(rng.normal(size=shape).astype("float32") for shape in shapes)


def build_mlp(input_width, *widths):
    hidden = [layers.Dense(width, "tanh") for width in widths[:-1]]
    return keras.Sequential([keras.Input((input_width,)), *hidden, layers.Dense(widths[-1])])


def update_model(compute_loss, model, optimizer):
    with tf.GradientTape() as tape:
        loss = compute_loss()
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


def create_loop(model, compute_loss, optimizer=None):
    """Returns a loop that minimizes `compute_loss(*batch)`. SGD would show a wrong scale of the gradient."""
    optimizer = optimizer or keras.optimizers.SGD(0.02, momentum=0.5)
    return loops.Loop(
        lambda *batch: update_model(lambda: compute_loss(*batch), model, optimizer),
        [model, optimizer],
        seed=0,
    )


def create_classifier(inputs, features, x, optimizer=None):
    model = keras.Model(inputs, layers.Dense(3)(features))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    loop = create_loop(model, lambda x, y: loss(y, model(x, training=True)), optimizer)
    batch_size = len(x) // STEP_COUNT
    return loop, {
        "data": (x, *generate_data((), id_count=3, batch_size=batch_size)),
        "batch_size": batch_size,
    }


def create_regression(reduce_errors):
    model = build_mlp(4, 8, 2)
    loop = create_loop(model, lambda x, y: reduce_errors(tf.square(model(x) - y)))
    return loop, {"data": generate_data((4,), (2,)), "batch_size": BATCH_SIZE}


def create_resnet():
    def apply_block(x):
        return layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same", use_bias=False)(x))

    images = keras.Input((6, 6, 3))
    hidden = layers.Activation("silu")(apply_block(images))
    branch = layers.Dropout(0.2)(layers.Activation("silu")(apply_block(hidden)))
    hidden = layers.AveragePooling2D(2)(hidden + apply_block(branch))
    return create_classifier(images, layers.Flatten()(hidden), *generate_data((6, 6, 3)))


def create_lstm():
    tokens = keras.Input((7,), dtype="int32")
    features = layers.LSTM(8, dropout=0.2)(layers.Embedding(10, 4, mask_zero=True)(tokens))
    return create_classifier(tokens, features, *generate_data((7,), id_count=10))


def create_transformer():
    tokens = keras.Input((64,), dtype="int32")
    hidden = layers.Embedding(20, 64)(tokens)  # large enough for the kernel of layer normalization
    branch = layers.MultiHeadAttention(2, 8, dropout=0.1)(hidden, hidden, use_causal_mask=True)
    hidden = layers.LayerNormalization()(hidden + layers.Dropout(0.1)(branch))
    hidden = layers.GlobalAveragePooling1D()(layers.Dense(16, "gelu")(hidden))
    return create_classifier(tokens, hidden, *generate_data((64,), id_count=20))


def create_sparse_embeddings():
    ids = keras.Input((2,), dtype="int32")
    features = layers.Flatten()(layers.Embedding(100_000, 4)(ids))
    return create_classifier(ids, features, *generate_data((2,), id_count=30), keras.optimizers.Adagrad(0.1))


def create_wgan():
    generator, critic = build_mlp(3, 8, 4), build_mlp(4, 8, 1)
    optimizers = [keras.optimizers.SGD(0.02), keras.optimizers.SGD(0.02)]

    def generate_samples():
        return generator(tf.random.normal((BATCH_SIZE, 3)))

    def compute_critic_loss(real):
        fake = generate_samples()
        mixed = real + tf.random.uniform((BATCH_SIZE, 1)) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(mixed)
            scores = critic(mixed)
        penalty = tf.reduce_mean(tf.square(tf.norm(tape.gradient(scores, mixed), axis=1) - 1))
        return tf.reduce_mean(critic(fake)) - tf.reduce_mean(critic(real)) + penalty

    def train_step(real):
        update_model(lambda: compute_critic_loss(real), critic, optimizers[0])
        return update_model(lambda: -tf.reduce_mean(critic(generate_samples())), generator, optimizers[1])

    loop = loops.Loop(train_step, [generator, critic, *optimizers], seed=0)
    return loop, {"data": loops.Sample(*generate_data((4,)), BATCH_SIZE), "steps": STEP_COUNT}


def create_pinn():
    model = build_mlp(2, 8, 8, 1)

    def compute_loss():
        x, t = tf.random.uniform((32, 1), -1, 1), tf.random.uniform((32, 1))
        with tf.GradientTape() as outer_tape:
            outer_tape.watch(x)
            with tf.GradientTape() as inner_tape:
                inner_tape.watch([x, t])
                u = t * (1 - x * x) * model(tf.concat([x, t], 1)) - tf.sin(np.pi * x)
            u_x, u_t = inner_tape.gradient(u, [x, t])
        return tf.reduce_mean(tf.square(u_t + u * u_x - 0.01 * outer_tape.gradient(u_x, x)))

    return create_loop(model, compute_loss), {"steps": STEP_COUNT}


def create_contrastive():
    model = build_mlp(4, 8, 4)

    def compute_loss(first_view, second_view):
        first, second = (tf.math.l2_normalize(model(view), 1) for view in (first_view, second_view))
        logits = tf.matmul(first, second, transpose_b=True) / 0.5
        labels = tf.range(tf.shape(logits)[0])
        losses = [
            tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x) for x in (logits, tf.transpose(logits))
        ]
        return tf.reduce_mean(losses)

    return create_loop(model, compute_loss), {"data": generate_data((4,), (4,)), "batch_size": BATCH_SIZE}


# Each factory, its number of exchanges, and the types of the ops that gather their inputs.
CASES = {
    "mean": (lambda: create_regression(tf.reduce_mean), 1, set()),
    "sum": (lambda: create_regression(tf.reduce_sum), 1, set()),
    "resnet": (create_resnet, 10, set()),
    "lstm": (create_lstm, 1, set()),
    "transformer": (create_transformer, 1, set()),
    "embeddings": (create_sparse_embeddings, 2, {"ResourceScatterAdd", "ResourceScatterSub"}),
    "wgan": (create_wgan, 2, set()),
    "pinn": (create_pinn, 1, set()),
    "contrastive": (create_contrastive, 4, {"MatMul", "SparseSoftmaxCrossEntropyWithLogits"}),
}


@pytest.mark.filterwarnings("ignore:Layer .lstm.* mask")  # Keras says so of its own LSTM
@pytest.mark.parametrize("name", CASES)
def test_step_matches_one_device(name, strategies, assert_same_weights, get_sharded_trace):
    create_case, exchange_count, gathering_ops = CASES[name]
    reference, arguments = create_case()
    expected_history = reference.run(**arguments, verbose=0)
    for strategy in strategies:
        keras.utils.set_random_seed(0)
        with strategy.scope():
            loop, _ = create_case()
        history = loop.run(**arguments, verbose=0)
        assert loop.steps_done == STEP_COUNT
        assert history["loss"] == pytest.approx(expected_history["loss"], rel=1e-5, abs=1e-6)
        assert_same_weights(loop.state, reference.state)
        assert loop.jit_compiled
        assert not loop.fallback_ops
        trace = get_sharded_trace()
        assert (trace.count_exchanges(), set(trace.count_gathering_ops())) == (exchange_count, gathering_ops)


def test_lstm_whose_gradient_is_in_an_inlined_branch(strategy, assert_same_weights):
    def train_model():
        model = keras.Sequential([keras.Input((5, 3)), layers.LSTM(4)])

        def train_step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(model(x) + 1))

            def update_weights():
                for weight, gradient in zip(model.weights, tape.gradient(loss, model.weights), strict=True):
                    weight.assign_sub(0.1 * gradient)
                return loss

            return tf.cond(tf.constant(True), update_weights, lambda: loss)

        (x,) = generate_data((5, 3))
        loops.Loop(train_step, model, seed=0).run(x[:BATCH_SIZE], verbose=0)
        return model

    reference = train_model()
    keras.utils.set_random_seed(0)
    with strategy.scope():
        assert_same_weights(train_model(), reference)
