"""Saving, choosing and restoring checkpoints, for any training loop."""
