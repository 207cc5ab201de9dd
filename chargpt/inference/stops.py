"""Ending streamed text at a stop string, without ever showing part of one."""

from collections.abc import Sequence

from chargpt.errors import UserError


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        if "" in stops:
            raise UserError("A stop string can't be empty.")
        self.stops = sorted(stops, key=len, reverse=True)
        self.stopped = False
        self._held = ""  # the longest tail that may yet become a stop string

    def feed(self, text: str) -> str:
        """The part of the text so far that is now safe to show."""
        if not self.stops:
            return "" if self.stopped else text
        shown = ""
        for character in text:
            if self.stopped:
                break
            self._held += character
            if found := next((stop for stop in self.stops if self._held.endswith(stop)), None):
                self._held = self._held.removesuffix(found)
                return shown + self.finish()
            while not any(stop.startswith(self._held) for stop in self.stops):
                shown, self._held = shown + self._held[0], self._held[1:]
        return shown

    def finish(self) -> str:
        """End the text, and give up what was held back."""
        held, self._held, self.stopped = self._held, "", True
        return held
