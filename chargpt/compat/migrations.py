"""What the settings of earlier releases' runs need, to mean today what they meant then."""

from dataclasses import replace
from typing import Any

from chargpt.settings import Settings


def migrated(stored: dict[str, Any], format_version: int) -> dict[str, Any]:
    """A checkpoint's settings, as today's format would hold them."""
    return stored | {"legacy_reading": True} if format_version == 1 else stored


def on_resuming(settings: Settings, saved: Settings) -> Settings:
    """A format-1 run's config.toml does not say how it read its files. Its checkpoint does."""
    return replace(settings, legacy_reading=saved.legacy_reading)


def for_other_files(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1's way of reading was for that run's own files."""
    return values | {"legacy_reading": False}
