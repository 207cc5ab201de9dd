"""Stands in for ../sample.py, which is the file to read."""

from typing import TYPE_CHECKING

from chargpt.checkout import stand_in_for

if TYPE_CHECKING:
    from sample import *  # noqa: F403

stand_in_for("sample")
