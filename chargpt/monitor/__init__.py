"""Watching a run: the terminal, the metrics log, activation statistics and plots."""
