"""Stands in for ../train.py, which is the file to read."""

from typing import TYPE_CHECKING

from chargpt.checkout import stand_in_for

if TYPE_CHECKING:
    from train import *  # noqa: F403

stand_in_for("train")
