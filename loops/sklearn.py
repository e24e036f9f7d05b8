"""scikit-learn estimators that train a Population. They need the extra: `pip install '.[sklearn]'`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Self

import keras
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fusetape import layers
from fusetape.kernels.activations.registry import ActivationLike
from fusetape.layers.introspection.tracking import LayerLike
from fusetape.loops.callbacks import EarlyStopping
from fusetape.loops.data.checks import validate_integer
from fusetape.loops.engine.predictor import Predictor
from fusetape.loops.population.cross_validation import pad_to_full_batches, split_validation_indices
from fusetape.loops.population.population import Population
from fusetape.loops.trainer.trainer import Trainer

__all__ = ["Classifier", "Regressor"]

Count = int | Literal["auto"]

_INPUT_DTYPES = [np.float64, np.float32]
# Standardized inputs are soft-clipped to this magnitude, so that no outlier or rare feature dominates.
_MAX_INPUT_MAGNITUDE = 5
_MIN_EXAMPLES_FOR_VALIDATION = 50
_MAX_ELEMENTS_FOR_ENSEMBLE = 2**21
_TARGET_STEP_COUNT = 2000


# Pickles store the names of the subclasses, and of all instance attributes.
class _NeuralEstimator(BaseEstimator):
    """The parameters and the training that `Classifier` and `Regressor` share."""

    def __init__(
        self,
        model: Callable[[], LayerLike] | None = None,
        *,
        hidden: Sequence[int] = (256, 128),
        activation: ActivationLike = "relu",
        dropout: float = 0.1,
        learning_rate: float = 0.003,
        weight_decay: float = 0.05,
        epochs: Count = "auto",
        batch_size: Count = "auto",
        members: Count = "auto",
        validation_fraction: float = 0.1,
        patience: int = 20,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
    ) -> None:
        self.model = model
        self.hidden = hidden
        self.activation = activation
        self.dropout = dropout
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.epochs = epochs
        self.batch_size = batch_size
        self.members = members
        self.validation_fraction = validation_fraction
        self.patience = patience
        self.random_state = random_state
        self.verbose = verbose

    @contextlib.contextmanager
    def _restore_on_error(self) -> Iterator[None]:
        """Makes `fit` atomic, so that new classes, scalers or feature names never mix with an older model."""
        previous_attributes = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = previous_attributes
            raise

    def _fit_ensemble(
        self, x: np.ndarray, y: np.ndarray, loss: str, output_size: int, output_activation: str | None
    ) -> Self:
        example_count = len(x)
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        member_count, batch_size, epochs = self._resolve_counts(x)
        train_indices = [np.arange(example_count)] * member_count
        validation_indices = None
        callbacks = []
        has_enough_examples = example_count >= _MIN_EXAMPLES_FOR_VALIDATION
        if self.validation_fraction and has_enough_examples and epochs > self.patience:
            splits = [
                split_validation_indices(indices, self.validation_fraction, rng) for indices in train_indices
            ]
            train_indices = [indices for indices, _ in splits]
            validation_indices = [indices for _, indices in splits]
            callbacks.append(EarlyStopping(patience=self.patience))
        train_indices, batch_size = pad_to_full_batches(train_indices, batch_size, rng)
        step_count = epochs * len(train_indices[0]) // batch_size

        def create_trainer(seed: int) -> Trainer:
            model = layers.Sequential(
                [*self._create_hidden_layers(), layers.Dense(output_size, output_activation)]
            )
            return Trainer(model, loss, self._create_optimizer(step_count), seed=seed)

        self.scaler_ = StandardScaler().fit(x)
        seeds = rng.integers(2**31, size=member_count).tolist()
        population = Population(map(create_trainer, seeds))
        self.histories_ = population.fit(
            _scale_inputs(self.scaler_, x),
            y,
            epochs,
            batch_size,
            callbacks=callbacks,
            verbose=self.verbose,
            rows=train_indices,
            validation_rows=validation_indices,
        )
        self.model_ = population.mean()
        self._predictor = Predictor(self.model_)
        return self

    def _resolve_counts(self, x: np.ndarray) -> tuple[int, int, int]:
        """Returns `members`, `batch_size` and `epochs`, with "auto" resolved for the inputs `x`."""
        example_count = len(x)
        auto_member_count = 4 if x.size <= _MAX_ELEMENTS_FOR_ENSEMBLE else 1
        member_count = _resolve_count("members", self.members, auto_member_count)
        auto_batch_size = np.clip(2 ** round(np.log2(example_count / 32)), 32, 256)
        batch_size = _resolve_count("batch_size", self.batch_size, int(auto_batch_size))
        auto_epochs = np.clip(_TARGET_STEP_COUNT * batch_size / example_count, 8, 200)
        epochs = _resolve_count("epochs", self.epochs, int(auto_epochs))
        return member_count, batch_size, epochs

    def _create_hidden_layers(self) -> list[LayerLike]:
        if self.model is not None:
            return [self.model()]
        hidden_layers: list[LayerLike] = []
        for units in self.hidden:
            hidden_layers += [layers.Dense(units, self.activation), layers.Dropout(self.dropout)]
        return hidden_layers

    def _create_optimizer(self, step_count: int) -> keras.Optimizer:
        peak_rate = float(self.learning_rate)
        warmup_steps = step_count // 20
        schedule = keras.optimizers.schedules.CosineDecay(
            peak_rate / 10, step_count - warmup_steps, warmup_target=peak_rate, warmup_steps=warmup_steps
        )
        return keras.optimizers.AdamW(schedule, self.weight_decay)

    def _compute_outputs(self, x: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "model_")
        inputs = validate_data(self, x, reset=False, dtype=_INPUT_DTYPES)
        return self._predictor(_scale_inputs(self.scaler_, inputs))


class Classifier(ClassifierMixin, _NeuralEstimator):
    """A scikit-learn classifier that averages an ensemble of neural networks.

    Inputs are standardized, and then soft-clipped as `5 * tanh(z / 5)`. Each member stops early on its own
    validation split.

    Args:
        model: A function without arguments that creates all layers before the output Dense. It replaces
            `hidden`, `activation` and `dropout`.
        hidden: The number of units in each hidden layer.
        activation: The activation of the hidden layers.
        dropout: The dropout rate after each hidden layer.
        learning_rate: The peak learning rate of AdamW, between a linear warmup and a cosine decay.
        weight_decay: The weight decay of AdamW.
        epochs: The maximum number of epochs. "auto" gives about 2,000 steps, in 8 to 200 epochs.
        batch_size: "auto" chooses from 32 to 256, by the number of examples.
        members: The number of networks. "auto" is 4, or 1 if `X` has over two million elements.
        validation_fraction: The fraction of the examples in each member's validation split. Early stopping
            is disabled by 0, by fewer than 50 examples, or if `epochs` does not exceed `patience`.
        patience: The number of epochs without improvement after which a member stops.
        random_state: Seeds the initial weights, the validation splits, the shuffling and dropout.
        verbose: As for `Trainer.fit`.

    Attributes:
        classes_: The sorted distinct labels.
        model_: A layer that maps scaled inputs to class probabilities.
        histories_: The training history of each member.

    Example:
        >>> from fusetape.loops.sklearn import Classifier
        >>> classifier = Classifier(hidden=(), learning_rate=0.1, epochs=50, members=1, random_state=0)
        >>> classifier.fit([[0], [1], [8], [9]], ["low", "low", "high", "high"]).predict([[9]]).tolist()
        ['high']
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Trains the ensemble. If it raises, the estimator is unchanged.

        Args:
            X: Numeric inputs of shape `(examples, features)`, as an array or a DataFrame.
            y: The label of each example, as numbers or strings.

        Returns:
            This estimator.

        Raises:
            ValueError: A parameter or the data is invalid, or `y` has only one class.
        """
        with self._restore_on_error():
            x, labels = validate_data(self, X, y, dtype=_INPUT_DTYPES)
            check_classification_targets(labels)
            self.classes_, class_indices = np.unique(labels, return_inverse=True)
            class_count = len(self.classes_)
            if class_count < 2:
                raise ValueError(
                    f"`y` must have at least two classes, but has one class: {self.classes_[0]}."
                )
            return self._fit_ensemble(
                x, class_indices, "sparse_categorical_crossentropy", class_count, "softmax"
            )

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Computes the mean of the members' class probabilities.

        Args:
            X: Inputs with the same features as in `fit`.

        Returns:
            An array of shape `(examples, classes)`, with the columns in the order of `classes_`.

        Raises:
            NotFittedError: `fit` has not been called.
        """
        return self._compute_outputs(X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predicts the most probable class.

        Args:
            X: Inputs with the same features as in `fit`.

        Returns:
            An element of `classes_` for each example.

        Raises:
            NotFittedError: `fit` has not been called.
        """
        class_indices = self._compute_outputs(X).argmax(1)
        return self.classes_[class_indices]


class Regressor(RegressorMixin, _NeuralEstimator):
    """A scikit-learn regressor that averages an ensemble of neural networks.

    It minimizes the mean squared error of the standardized targets. Inputs are scaled as for `Classifier`.

    Args:
        model: As for `Classifier`.
        hidden: As for `Classifier`.
        activation: As for `Classifier`.
        dropout: As for `Classifier`.
        learning_rate: As for `Classifier`.
        weight_decay: As for `Classifier`.
        epochs: As for `Classifier`.
        batch_size: As for `Classifier`.
        members: As for `Classifier`.
        validation_fraction: As for `Classifier`.
        patience: As for `Classifier`.
        random_state: As for `Classifier`.
        verbose: As for `Trainer.fit`.

    Attributes:
        model_: A layer that maps scaled inputs to standardized targets.
        histories_: The training history of each member.

    Example:
        >>> from fusetape.loops.sklearn import Regressor
        >>> regressor = Regressor(hidden=(), learning_rate=0.1, members=1, random_state=0)
        >>> regressor.fit([[0], [1], [2], [3]], [0, 2, 4, 6]).predict([[1.5]]).round().tolist()
        [3.0]
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Trains the ensemble. If it raises, the estimator is unchanged.

        Args:
            X: Numeric inputs of shape `(examples, features)`, as an array or a DataFrame.
            y: Targets of shape `(examples,)` or `(examples, targets)`. All columns have equal weight.

        Returns:
            This estimator.

        Raises:
            ValueError: A parameter or the data is invalid.
        """
        with self._restore_on_error():
            x, targets = validate_data(self, X, y, dtype=_INPUT_DTYPES, multi_output=True, y_numeric=True)
            self._row_shape = targets.shape[1:]
            columns = targets.reshape(len(x), -1).astype(np.float64)
            self.target_scaler_ = StandardScaler().fit(columns)
            scaled_targets = _standardize_columns(self.target_scaler_, columns)
            return self._fit_ensemble(x, scaled_targets, "mse", columns.shape[1], None)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Computes the mean of the members' predictions.

        Args:
            X: Inputs with the same features as in `fit`.

        Returns:
            The predictions, in the units and with the per-example shape of `y` in `fit`.

        Raises:
            NotFittedError: `fit` has not been called.
        """
        outputs = self._compute_outputs(X).astype(np.float64)
        return self.target_scaler_.inverse_transform(outputs).reshape(-1, *self._row_shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _resolve_count(name: str, value: Count, auto_value: int) -> int:
    if value == "auto":
        return auto_value
    return validate_integer(name, value, 1)


def _standardize_columns(scaler: StandardScaler, x: np.ndarray) -> np.ndarray:
    """Returns a writable float32 array. Under `transform_output="pandas"`, the scaler's is read-only."""
    return np.require(np.asarray(scaler.transform(x)), np.float32, ["WRITEABLE"])


def _scale_inputs(scaler: StandardScaler, x: np.ndarray) -> np.ndarray:
    """Standardizes the inputs, and soft-clips them to `_MAX_INPUT_MAGNITUDE`."""
    standardized = _standardize_columns(scaler, x)
    return _MAX_INPUT_MAGNITUDE * np.tanh(standardized / _MAX_INPUT_MAGNITUDE, out=standardized)
