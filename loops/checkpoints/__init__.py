"""Saving checkpoints during a run, and resuming from them."""
