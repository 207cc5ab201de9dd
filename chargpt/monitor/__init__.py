"""Watching a run: the terminal, a notebook's cell, plots, and the verdict."""
