"""fusetape's layers as Keras layers, implemented once for both Keras 3 and tf-keras."""
