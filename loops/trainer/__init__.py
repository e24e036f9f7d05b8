"""`Trainer`, and its adapters for Keras losses, metrics and optimizers."""
