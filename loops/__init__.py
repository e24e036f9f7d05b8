"""The compiled training engine, `Loop`, and its ready-made client, `Trainer`. Keras's is in `keras`."""

from fusetape.kernels.runtime_checks import CheckError
from fusetape.kernels.version import __version__
from fusetape.loops.callbacks import EarlyStopping, Report, TensorBoard
from fusetape.loops.checkpoints.weights import restore_weights
from fusetape.loops.data.sample_feed import Sample
from fusetape.loops.engine.failures import DivergenceError
from fusetape.loops.engine.persistent_cache import enable_compile_cache
from fusetape.loops.engine.predictor import Predictor
from fusetape.loops.generation.generator import generate_tokens
from fusetape.loops.loop import Loop
from fusetape.loops.plots import plot_history
from fusetape.loops.population.cross_validation import cross_validate
from fusetape.loops.population.population import Population
from fusetape.loops.profiling.profiler import profile_step
from fusetape.loops.quasi_newton import lbfgs
from fusetape.loops.trainer.trainer import Trainer

__all__ = [
    "CheckError",
    "DivergenceError",
    "EarlyStopping",
    "Loop",
    "Population",
    "Predictor",
    "Report",
    "Sample",
    "TensorBoard",
    "Trainer",
    "__version__",
    "cross_validate",
    "enable_compile_cache",
    "generate_tokens",
    "lbfgs",
    "plot_history",
    "profile_step",
    "restore_weights",
]
