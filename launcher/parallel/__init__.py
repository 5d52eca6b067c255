"""From settings to a sharded model, and from a live model back to what it really does."""
