"""The other Transformers, built from the layers in model.py."""
