"""`Model.fit` for both versions of Keras, on the compiled training loop."""

from fusetape.loops.keras.fitting import fit

__all__ = ["fit"]
