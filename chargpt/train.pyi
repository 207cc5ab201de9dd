from train import *  # noqa: F403 (for type checkers and editors: the file is ../train.py)
