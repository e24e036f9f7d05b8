"""Builds the model and the optimizer that the flags describe."""

import itertools
from typing import Any

import keras
from absl.flags import FlagValues

from fusetape import kernels, layers, loops
from fusetape.layers.core import keras_objects
from fusetape.scripts.custom_models import CustomNetwork, NetworkSpec
from fusetape.scripts.global_seed import set_global_seed
from fusetape.scripts.model_builder import ModelBuilder
from fusetape.scripts.preprocessing.pipeline import PreparedData
from fusetape.scripts.preprocessing.targets import ClassificationTarget
from fusetape.scripts.training.encoding import get_embedding_vocabulary_sizes
from fusetape.scripts.training.hyperparameters import Hyperparameters

_MAX_WEIGHTS = 500_000_000
_EMBEDDING_SIZE = 16
# The first layer's default L1 factor, times the training row count. A squared error needs a smaller one,
# because its gradient shrinks with the residuals.
_CLASSIFICATION_INPUT_L1 = 0.5
_REGRESSION_INPUT_L1 = 0.03


def create_trainer(
    flags: FlagValues,
    data: PreparedData,
    hyperparameters: Hyperparameters,
    encoder: layers.Layer,
    total_steps: int,
    seed: int,
) -> loops.Trainer:
    """Returns a `Trainer` whose learning rate decays over `total_steps`."""
    if isinstance(data.preprocessor.target, ClassificationTarget):
        loss = "sparse_categorical_crossentropy"
        metric = "accuracy"
    else:
        loss = "mse"
        metric = "mae"
    if flags.model is None:
        model = _build_model(data, hyperparameters, encoder, flags.precision)
    else:
        model = _build_custom_model(data, hyperparameters, encoder, flags.model, seed)
    optimizer = _create_optimizer(hyperparameters, total_steps, flags.clipnorm)
    # NaN encodes a missing value, so the inputs are not checked for it.
    return loops.Trainer(model, loss, optimizer, [metric], seed, check_finite=False)


def check_weight_count(
    data: PreparedData, hyperparameters: Hyperparameters, encoder: layers.Layer, model_count: int
) -> None:
    """Raises `ValueError` if `model_count` models would have more than `_MAX_WEIGHTS` weights in total."""
    vocabulary_sizes = get_embedding_vocabulary_sizes(data)
    encoder_width = encoder(data.inputs[:1]).shape[-1]
    # Each embedded column replaces one code with a vector.
    input_width = encoder_width + len(vocabulary_sizes) * (_EMBEDDING_SIZE - 1)
    widths = [input_width, *hyperparameters.hidden, _get_output_size(data)]
    kernel_weight_count = sum(fan_in * fan_out for fan_in, fan_out in itertools.pairwise(widths))
    weight_count = model_count * (kernel_weight_count + sum(vocabulary_sizes) * _EMBEDDING_SIZE)
    if weight_count > _MAX_WEIGHTS:
        subject = "The model" if model_count == 1 else f"The {model_count} models"
        raise ValueError(
            f"{subject} would have {weight_count:,} weights, and the limit is {_MAX_WEIGHTS:,}. "
            "Reduce --hidden, or train fewer models."
        )


def _get_output_size(data: PreparedData) -> int:
    target = data.preprocessor.target
    if isinstance(target, ClassificationTarget):
        return len(target.labels)
    return 1


def _build_input_layers(data: PreparedData, encoder: layers.Layer) -> list[layers.Layer]:
    """Returns the layers that map preprocessed inputs to the features of the network."""
    vocabulary_sizes = get_embedding_vocabulary_sizes(data)
    if vocabulary_sizes:
        return [encoder, layers.CategoryEmbedding(vocabulary_sizes, _EMBEDDING_SIZE)]
    return [encoder]


def _build_custom_model(
    data: PreparedData,
    hyperparameters: Hyperparameters,
    encoder: layers.Layer,
    builder: ModelBuilder,
    seed: int,
) -> layers.Sequential:
    set_global_seed(seed)
    input_layers = _build_input_layers(data, encoder)
    features = layers.Sequential(input_layers)(data.inputs[:1])
    spec = NetworkSpec(
        arguments=dict(hyperparameters.model_arguments),
        input_shape=tuple(features.shape[1:]),
        output_size=_get_output_size(data),
        is_classifier=isinstance(data.preprocessor.target, ClassificationTarget),
        seed=seed,
    )
    return layers.Sequential([*input_layers, CustomNetwork(builder, spec)])


def _build_model(
    data: PreparedData, hyperparameters: Hyperparameters, encoder: layers.Layer, precision: str
) -> layers.Sequential:
    activation = kernels.get_activation(hyperparameters.activation)
    regularizer = _create_regularizer(hyperparameters.l1 or 0.0, hyperparameters.l2)
    input_regularizer = _create_regularizer(_choose_input_l1(data, hyperparameters), hyperparameters.l2)

    model_layers = _build_input_layers(data, encoder)
    for index, width in enumerate(hyperparameters.hidden):
        penalty = regularizer if index else input_regularizer
        model_layers.append(layers.Dense(width, activation, dtype=precision, kernel_regularizer=penalty))
        model_layers.append(layers.Dropout(hyperparameters.dropout))

    output_activation = None
    if isinstance(data.preprocessor.target, ClassificationTarget):
        output_activation = "softmax"
    # The output layer keeps full precision under a mixed policy.
    output_dtype = "float64" if precision == "float64" else "float32"
    output_layer = layers.Dense(
        _get_output_size(data), output_activation, dtype=output_dtype, kernel_regularizer=regularizer
    )
    return layers.Sequential([*model_layers, output_layer])


def _choose_input_l1(data: PreparedData, hyperparameters: Hyperparameters) -> float:
    """Returns --l1, or by default a factor that zeroes the weights of bins that carry no signal."""
    if hyperparameters.l1 is not None:
        return hyperparameters.l1
    if isinstance(data.preprocessor.target, ClassificationTarget):
        return _CLASSIFICATION_INPUT_L1 / len(data.training_indices)
    return _REGRESSION_INPUT_L1 / len(data.training_indices)


def _create_regularizer(l1: float, l2: float) -> keras.Regularizer | None:
    if l1 or l2:
        return keras.regularizers.L1L2(l1, l2)
    return None


def _create_optimizer(hyperparameters: Hyperparameters, total_steps: int, clipnorm: float) -> Any:
    learning_rate = hyperparameters.learning_rate
    if hyperparameters.schedule == "cosine":
        learning_rate = keras.optimizers.schedules.CosineDecay(learning_rate, total_steps)
    elif hyperparameters.schedule == "exponential":
        learning_rate = keras.optimizers.schedules.ExponentialDecay(
            learning_rate, total_steps, decay_rate=0.01
        )

    # A flag that is 0 leaves the optimizer's default in place.
    options = {}
    if hyperparameters.weight_decay:
        options["weight_decay"] = hyperparameters.weight_decay
    if clipnorm:
        options["global_clipnorm"] = clipnorm
    optimizer_class = type(keras_objects.resolve_identifier("optimizer", hyperparameters.optimizer))
    return optimizer_class(learning_rate=learning_rate, **options)
