"""Shows a run's progress, on the terminal and in trackers."""
