"""Measurements of speed and robustness. Run them from the checkout: python -m benchmarks.NAME."""
