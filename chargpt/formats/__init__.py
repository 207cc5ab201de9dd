"""Other programs' model files, and the commands that convert them."""
