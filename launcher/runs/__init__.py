"""What a run leaves on disk: names, formats and atomic writes. Nothing here imports torch."""
