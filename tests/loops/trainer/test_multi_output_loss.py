"""Compares the losses and metrics of multi-output models with Keras."""

import keras
import numpy as np
import pytest

from fusetape import layers, loops

LOSS_BY_NAME = {"click": "binary_crossentropy", "rating": "mse"}
CLICK_LOSS_ONLY = {"click": "mse"}


def build_two_head_model(returns_dict, trains_rating):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((6,))
    features = keras.layers.Dense(4, "tanh")(inputs)
    outputs = {
        "rating": keras.layers.Dense(1, name="rating", trainable=trains_rating)(features),
        "click": keras.layers.Dense(1, "sigmoid", name="click")(features),
    }
    if not returns_dict:
        outputs = list(outputs.values())
    return keras.Model(inputs, outputs)


@pytest.mark.fast_cases("named_list_outputs")
@pytest.mark.parametrize(
    ("returns_dict", "options"),
    [
        pytest.param(
            True,
            {
                "loss": LOSS_BY_NAME,
                "loss_weights": {"rating": 0.3, "click": 1.0},
                "metrics": {"click": ["auc", "accuracy"]},
            },
            id="dict_outputs",
        ),
        pytest.param(
            False,
            {"loss": LOSS_BY_NAME, "metrics": {"rating": "mae"}, "weighted_metrics": {"rating": ["mae"]}},
            id="named_list_outputs",
        ),
        pytest.param(
            False,
            {"loss": ["huber", "mae"], "loss_weights": [2.0, 0.5], "metrics": [["mse", "mae"], ["mse"]]},
            id="positional",
        ),
        pytest.param(False, {"loss": "mse", "metrics": ["mae", "mse"]}, id="shared_loss"),
        pytest.param(True, {"loss": CLICK_LOSS_ONLY}, id="output_without_loss"),
    ],
)
def test_each_output_is_trained_and_reported_as_in_keras(classification_data, rng, returns_dict, options):
    x, _ = classification_data
    y = {"rating": x[:, :1], "click": (x[:, 1:2] > 0).astype("float32")}
    sample_weight = {name: rng.uniform(size=100).astype("float32") for name in y}
    if not returns_dict:
        y = list(y.values())
        sample_weight = list(sample_weight.values())
    fit_options = {"epochs": 2, "batch_size": 50, "shuffle": False, "verbose": 0}
    trains_rating = options["loss"] != CLICK_LOSS_ONLY

    reference_model = build_two_head_model(returns_dict, trains_rating)
    reference_model.compile("sgd", **options, run_eagerly=True)
    expected = reference_model.fit(x, y, sample_weight=sample_weight, **fit_options).history
    model = build_two_head_model(returns_dict, trains_rating)
    trainer = loops.Trainer(model, optimizer="sgd", **options, jit_compile=returns_dict)
    history = trainer.fit(x, y, sample_weight=sample_weight, **fit_options)
    assert history == {name: pytest.approx(values, rel=1e-4) for name, values in expected.items()}
    np.testing.assert_allclose(model.get_weights()[0], reference_model.get_weights()[0], atol=1e-6)


@pytest.fixture
def dict_output_model():
    return layers.Sequential([layers.Dense(2), lambda x: {"click": x[:, :1], "rating": x[:, 1:]}])


def test_omitted_loss_weight_is_one(dict_output_model, classification_data):
    x, labels = classification_data
    loss = {"click": "mae", "rating": "mse"}
    trainer = loops.Trainer(dict_output_model, loss, loss_weights={"rating": 0.3}, run_eagerly=True)
    logs = trainer.evaluate(x, dict.fromkeys(loss, labels % 2))
    assert logs["loss"] == pytest.approx(logs["click_loss"] + 0.3 * logs["rating_loss"])


@pytest.mark.parametrize(
    "options",
    [{"loss_weights": {"ratings": 0.3}}, {"metrics": {"ratings": ["mae"]}}],
    ids=["loss_weights", "metrics"],
)
def test_unknown_output_name_is_rejected(options, dict_output_model, classification_data):
    x, labels = classification_data
    with pytest.raises(ValueError, match=r"has \['ratings'\], and the outputs have"):
        loops.Trainer(dict_output_model, "mse", **options).fit(x, dict.fromkeys(LOSS_BY_NAME, labels % 2))
