import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from fusetape import layers
from fusetape.loops.sklearn import Classifier, Regressor


@pytest.mark.slow
def test_classifier_fits_a_dataframe_with_string_labels_and_pickles(classification_data):
    x, y = classification_data
    frame = pd.DataFrame(x * 1e4 + 1e6, columns=list("abcdef"))
    labels = pd.Series(np.array(["x", "y", "z"])[y])
    classifier = Classifier(hidden=(16,), learning_rate=0.03, epochs=30, members=2, random_state=0)
    classifier.fit(frame, labels)
    assert classifier.score(frame, labels) > 0.85
    assert list(classifier.feature_names_in_) == list("abcdef")
    restored = pickle.loads(pickle.dumps(classifier))
    np.testing.assert_allclose(restored.predict_proba(frame), classifier.predict_proba(frame))


@pytest.mark.slow
def test_grid_search_tunes_a_pipeline_with_a_custom_model(rng):
    x = rng.uniform(-1, 1, (64, 2))
    y = 1e9 + np.stack([x[:, 0] * x[:, 1], x[:, 0] ** 2], 1)
    regressor = Regressor(lambda: layers.Dense(5), members=1, validation_fraction=0, random_state=0)
    pipeline = make_pipeline(PolynomialFeatures(), regressor)
    search = GridSearchCV(pipeline, {"regressor__learning_rate": [1e-6, 0.03]}, cv=2).fit(x, y)
    assert search.best_params_ == {"regressor__learning_rate": 0.03}
    assert search.best_score_ > 0.95


@pytest.mark.fast_cases("Classifier")
@pytest.mark.parametrize("estimator_class", [Classifier, Regressor])
def test_failed_fit_leaves_the_estimator_unchanged(estimator_class, classification_data):
    x, y = classification_data
    estimator = estimator_class(hidden=(), epochs=0, members=1)
    with pytest.raises(ValueError, match="epochs"):
        estimator.fit(x, y)
    with pytest.raises(NotFittedError):
        sklearn.utils.validation.check_is_fitted(estimator)

    expected = estimator.set_params(epochs=1).fit(x, y).predict(x)
    with pytest.raises(ValueError, match="epochs"):
        estimator.set_params(epochs=0).fit(pd.DataFrame(x[:, :2], columns=["a", "b"]), 10 * y + 5)
    np.testing.assert_array_equal(estimator.predict(x), expected)


def test_pandas_transform_output_does_not_change_float32_predictions(classification_data):
    x, y = classification_data
    regressor = Regressor(hidden=(), epochs=1, members=1, random_state=0)
    expected = regressor.fit(x, y).predict(x)
    with sklearn.config_context(transform_output="pandas"):
        np.testing.assert_array_equal(regressor.fit(x, y).predict(x), expected)
