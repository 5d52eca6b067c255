"""Claiming a run folder, and saving, choosing and restoring checkpoints, for any training loop."""
