"""Support code that depends on XLA, on the processor, or on TensorFlow's private API."""
