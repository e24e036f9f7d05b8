import numpy as np
import pytest
import tensorflow as tf


@pytest.fixture(scope="session")
def randomize_weights():
    """A function that builds a model, with weights for which each token depends on all earlier ones."""

    def assign_weights(model, seed=0):
        rng = np.random.default_rng(seed)
        model(tf.ones((2, 3), tf.int32))
        for variable in model.trainable_variables:
            variable.assign(rng.normal(0, 0.5, variable.shape).astype("float32"))
        return model

    return assign_weights


@pytest.fixture(scope="session")
def recompute_tokens():
    """The reference: greedy generation that calls the model eagerly on the whole sequence for each token."""

    def generate_greedily(model, prompt, token_count):
        tokens = np.array(prompt, np.int32)
        for _ in range(token_count):
            logits = np.asarray(model(tf.constant(tokens)))
            tokens = np.column_stack([tokens, logits[:, -1].argmax(-1).astype(np.int32)])
        return tokens[:, -token_count:]

    return generate_greedily
