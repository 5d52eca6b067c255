"""From files, flags and variables to settings. Nothing here imports torch."""
