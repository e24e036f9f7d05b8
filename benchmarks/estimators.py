"""The scikit-learn estimators: python benchmarks/estimators.py [mnist] [checks]."""

import os
import sys
import time

import numpy as np
from sklearn.neural_network import MLPClassifier
from sklearn.utils.estimator_checks import check_estimator

from fusetape.loops.sklearn import Classifier, Regressor


def compare_on_mnist() -> None:
    """Prints the accuracy and time of `Classifier` and of scikit-learn's `MLPClassifier`."""
    with np.load(os.environ["FUSETAPE_MNIST"]) as file:
        x_train = file["x_train"].reshape(-1, 784) / np.float32(255)
        x_test = file["x_test"].reshape(-1, 784) / np.float32(255)
        y_train = file["y_train"]
        y_test = file["y_test"]
    for estimator in (Classifier(random_state=0), MLPClassifier(random_state=0)):
        start_time = time.perf_counter()
        accuracy = estimator.fit(x_train, y_train).score(x_test, y_test)
        print(f"{type(estimator).__name__}: {accuracy:.2%} in {time.perf_counter() - start_time:.1f} s")


def run_estimator_checks() -> None:
    """Runs all of scikit-learn's checks. They fit hundreds of models, which is too slow for the tests."""
    for estimator_class in (Classifier, Regressor):
        estimator = estimator_class(hidden=(16,), learning_rate=0.03, epochs=20, members=1)
        results = check_estimator(estimator, on_fail=None)
        not_passed = [result for result in results if result["status"] != "passed"]
        print(f"{estimator_class.__name__}: {len(results) - len(not_passed)} of {len(results)} checks pass")
        for result in not_passed:
            print(f"- {result['check_name']} {result['status']}: {str(result['exception'])[:400]}")


BENCHMARKS = {"mnist": compare_on_mnist, "checks": run_estimator_checks}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
