"""Stands in for ../model.py, which is the file to read."""

from typing import TYPE_CHECKING

from chargpt.checkout import stand_in_for

if TYPE_CHECKING:
    from model import *  # noqa: F403

stand_in_for("model")
