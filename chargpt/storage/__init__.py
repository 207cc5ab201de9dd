"""Checkpoints, run folders and other programs' model formats."""
