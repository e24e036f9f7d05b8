"""Input pipelines: from arrays, Datasets and generators to the chunks that a program reads."""
