"""The failures that reach the user as one message and an exit status, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class ChargptError(Exception):
    exit_status = 1


class UserError(ChargptError, ValueError):
    """The input is at fault. The message names the cause and the cure."""

    exit_status = 2


class EditedModelError(UserError):
    """An edit to model.py is more than some format can hold."""


class OtherCodeError(UserError):
    """Weights that today's model.py does not run as their own did.

    `code` is the folder that has their own, if it was kept. `fits` is whether today's can run them.
    """

    def __init__(
        self,
        message: str,
        checkpoint: Path | None = None,
        code: Path | None = None,
        fits: bool = False,
    ) -> None:
        super().__init__(message)
        self.checkpoint, self.code, self.fits = checkpoint, code, fits


class RunError(ChargptError):
    """The input was fine but the work failed, as on a full disk."""


class DivergedError(RunError):
    """A loss, gradient or weight stopped being finite."""


class Interrupted(ChargptError):
    """A signal stopped the run, after it had saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number, self.exit_status = signal_number, 128 + signal_number


@contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Around the import of an optional package."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f'{what} needs the package {error.name}. Run pip install ".[{extra}]" in the checkout.'
        ) from None
