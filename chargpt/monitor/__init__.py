"""Watching a run: progress, the metrics log, activation statistics and plots."""
