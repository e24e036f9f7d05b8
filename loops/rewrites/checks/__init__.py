"""Rules that add the runtime checks which eager TensorFlow performs and XLA omits."""
