"""The file format of models and checkpoints, and export to SavedModel and TFLite."""
