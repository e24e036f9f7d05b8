"""Layers as `tf.Module` objects, with saving and export. `keras` and `tf_keras` hold the Keras versions."""

# Saved models and pickles store each layer's module, class name, constructor arguments and instance
# attributes, including private ones. Renaming any of them breaks existing files.

from fusetape.kernels.version import __version__
from fusetape.layers.activation import Activation
from fusetape.layers.attention import Attention
from fusetape.layers.category_embedding import CategoryEmbedding
from fusetape.layers.columns import Columns
from fusetape.layers.core.layer import Layer
from fusetape.layers.dates import Dates
from fusetape.layers.dense import Dense, GatedDense
from fusetape.layers.dropout import Dropout
from fusetape.layers.embedding import Embedding, TiedOutput
from fusetape.layers.ensemble import Ensemble
from fusetape.layers.flatten import Flatten
from fusetape.layers.layer_norm import LayerNorm
from fusetape.layers.mixture_of_experts import MixtureOfExperts
from fusetape.layers.one_hot import OneHot
from fusetape.layers.piecewise_linear import PiecewiseLinear
from fusetape.layers.residual import Residual
from fusetape.layers.rms_norm import RMSNorm
from fusetape.layers.saving.exporting import export
from fusetape.layers.saving.models import load, save
from fusetape.layers.sequential import Sequential
from fusetape.layers.switch import Switch

__all__ = [
    "Activation",
    "Attention",
    "CategoryEmbedding",
    "Columns",
    "Dates",
    "Dense",
    "Dropout",
    "Embedding",
    "Ensemble",
    "Flatten",
    "GatedDense",
    "Layer",
    "LayerNorm",
    "MixtureOfExperts",
    "OneHot",
    "PiecewiseLinear",
    "RMSNorm",
    "Residual",
    "Sequential",
    "Switch",
    "TiedOutput",
    "__version__",
    "export",
    "load",
    "save",
]
