"""`Population` and `cross_validate`: many Trainers vectorized into one compiled program."""
