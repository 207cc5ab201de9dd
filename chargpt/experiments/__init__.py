"""Comparing settings, reporting on runs and checking symmetries."""
