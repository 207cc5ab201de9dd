from sample import *  # noqa: F403 (for type checkers and editors: the file is ../sample.py)
