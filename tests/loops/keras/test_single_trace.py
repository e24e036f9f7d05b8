from unittest import mock

import keras
import numpy as np
import pytest

from fusetape.loops.keras import fit, steps


def test_building_the_optimizer_and_metrics_does_not_trace_the_step_again(classification_data):
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    with mock.patch.object(steps, "build_without_retrace", wraps=steps.build_without_retrace) as traces:
        fit(model, *classification_data, batch_size=50, verbose=0)
    assert traces.call_count == 1
    assert model.optimizer.iterations == 2


@pytest.mark.slow
def test_growing_loss_scale_matches_model_fit(classification_data):
    def train_model(fit_function):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, "softmax")])
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5), dynamic_growth_steps=2)
        model.compile(optimizer, "sparse_categorical_crossentropy")
        fit_function(model, *classification_data, batch_size=10, shuffle=False, verbose=0)
        return model.get_weights()[0]

    np.testing.assert_allclose(train_model(fit), train_model(keras.Model.fit), atol=1e-5)
