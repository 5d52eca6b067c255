"""The ranks themselves: their process group, their devices, and their watchdog."""
