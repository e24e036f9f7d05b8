"""Rules that restore the results of eager TensorFlow where XLA or Grappler would change them."""
