"""`compare` and `check`."""
