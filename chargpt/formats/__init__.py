"""Other programs' model files, in and out."""
