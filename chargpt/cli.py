"""What every command shares: flag spelling, safe output streams and exit statuses."""

import argparse
import errno
import gc
import io
import logging
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, TextIO

from tqdm import tqdm

from chargpt.errors import ChargptError, OtherCodeError, UserError
from chargpt.files import BUNDLE, INSTALLED, PACKAGE
from chargpt.startup import drop_guard

OUT_OF_MEMORY = "out of memory|can't allocate memory|not enough memory"  # as each system puts it


class Parser(argparse.ArgumentParser):
    """Takes --n_layer for --n-layer, and turns mistakes into a one-line UserError."""

    def __init__(
        self,
        description: str | None,
        verbatim: Sequence[str] = (),
        usage: str = "%(prog)s [options]",
    ) -> None:
        super().__init__(
            description=description,
            usage=usage,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.verbatim = verbatim  # flags whose value may be any text, even "--x"

    def add_checkpoint_argument(self) -> None:
        help = "A run's folder, a checkpoint file, or builtin:starter. (default: the newest run)"
        self.add_argument("--checkpoint", metavar="RUN", help=help)

    def add_current_code_argument(self) -> None:
        help = "Use model.py as it is now, even if the model was trained with a different one."
        self.add_argument("--current-code", action="store_true", help=help)

    def add_beam_size_argument(self) -> None:
        help = "For pairs, how many outputs to search among. (default: 1)"
        self.add_argument("--beam-size", type=int, default=1, help=help)

    def add_device_argument(self) -> None:
        help = "Run on cpu, mps (Apple), cuda (NVIDIA) or auto. (default: cpu)"
        self.add_argument("--device", default="cpu", help=help)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words, respelled = iter(sys.argv[1:] if args is None else args), []
        for word in words:
            if word.startswith("--"):
                flag, equals, value = word.partition("=")
                word = flag.replace("_", "-") + equals + value
                if flag in self.verbatim:
                    if not equals and (value := next(words, None)) is None:
                        self.error(f"{flag} needs a value")
                    word = f"{flag}=\0{value}"  # the mark hides a lone "--" from argparse
            respelled.append(word)
        return super().parse_known_args(respelled, namespace)

    def error(self, message: str) -> NoReturn:
        stray_words = re.match("unrecognized arguments: [^-]", message)
        cure = "Put a text that has spaces in quotes." if stray_words else "See --help."
        raise UserError(f"{message[0].upper()}{message[1:]}. {cure}")


def verbatim_text(argument: str) -> str:
    """The value of a verbatim flag as it was typed, even where the locale can't express it."""
    return argument.removeprefix("\0").encode(errors="surrogateescape").decode(errors="replace")


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") == "0":
            say(record.getMessage(), sys.stderr)


_NOTICES = _NoticeHandler()


@contextmanager
def quiet(part: str = "chargpt") -> Iterator[None]:
    """Hold back the notices of a part of the package."""
    logger = logging.getLogger(part)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def each_notice_once() -> Iterator[None]:
    """For a command that makes many runs alike."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    _NOTICES.addFilter(is_new)
    try:
        yield
    finally:
        _NOTICES.removeFilter(is_new)


def printable(text: str) -> str:
    """A name or a sample may hold anything, and must not command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def say(text: str, stream: TextIO | None = None) -> None:
    """Print above any progress bar. A closed pipe or terminal must not end a run."""
    stream = stream or sys.stdout
    try:
        tqdm.write(printable(text), stream)
        stream.flush()
    except OSError:
        _discard(stream)


def write(text: str) -> int:
    """A model's or a file's text, to stdout: as it is into a pipe, and harmless on a terminal."""
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()
    return len(text)


def _discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _is_closed_pipe(error: OSError) -> bool:
    as_on_windows = sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or as_on_windows


def run_command(main: Callable[[Sequence[str]], int | None], argv: Sequence[str]) -> int:
    """Run a command and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Redirected, it would have Windows' code page, which lacks most of the world's letters.
            encoding = None if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    logger = logging.getLogger("chargpt")
    logger.addHandler(_NOTICES)
    try:
        status = main(argv) or 0
        sys.stdout.flush()
        return status
    except OtherCodeError as error:
        say(f"Error: {error}{_ways_on(error, argv)}", sys.stderr)
        return error.exit_status
    except ChargptError as error:
        say(f"{'Error: ' if error.exit_status < 128 else ''}{error}", sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        say("Interrupted.", sys.stderr)
        return 130
    except OSError as error:  # a path that the system refuses, wherever it was first used
        if _is_closed_pipe(error):  # the reader has had enough, as in `sample.py | head`
            _discard(sys.stdout)
            return 0
        say(f"Error: {error}", sys.stderr)
        return 2 if error.filename else 1
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not re.search(OUT_OF_MEMORY, str(error)):
            raise
        say("Error: out of memory. Lower the batch size, context or model size.", sys.stderr)
        return 1
    finally:
        logger.removeHandler(_NOTICES)


def _ways_on(error: OtherCodeError, argv: Sequence[str]) -> str:
    """The same command with the run's own code, and the flag that goes on with today's."""
    command = Path(sys.argv[0]).stem.split()[-1]  # of train.py, or of `chargpt train`
    words = list(argv[2:] if argv[:1] == ["--code"] else argv)
    words, ways = words[words[:1] == [command] :], ""
    if command not in ("train", "sample", "eval", "export", "check"):
        return ways
    if error.code and error.checkpoint:
        if "--resume" in words and not any(re.match("--out[-_]dir", word) for word in words):
            words += [f"--out-dir={error.checkpoint.parent}"]  # the newest run may soon be another
        elif command != "train" and not any(word.startswith("--checkpoint") for word in words):
            words += [f"--checkpoint={error.checkpoint}"]
        own = command_line("--code", error.code, command, *words)
        ways += f"\nThis runs the code that the run kept, so use it if you trust that:\n  {own}"
    if error.fits:
        ways += "\nTo run the weights under today's code on purpose, add --current-code."
    return ways


def launch(main: Callable[[Sequence[str]], int | None]) -> NoReturn:
    gc.freeze()  # torch's many objects need not be scanned again, in the run or at exit
    drop_guard()
    # A notebook passes on its own backend, which may not be installed here. Commands need none.
    os.environ.pop("MPLBACKEND", None)
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    status = run_command(main, sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def command_line(command: str, *arguments: object) -> str:
    """What the user would type to run one of chargpt's commands from the current folder."""
    in_checkout = Path.cwd() == BUNDLE
    if INSTALLED:
        words = ["chargpt", command]
    elif command in ("train", "sample"):
        words = [_python(), f"{command}.py" if in_checkout else str(BUNDLE / f"{command}.py")]
    else:
        words = [_python(), *(("-m", "chargpt") if in_checkout else (str(PACKAGE),)), command]
    return shell_line([*words, *map(_word, arguments)])


def resume_command(folder: Path, *flags: str) -> str:
    return command_line("train", "--resume", "--out-dir", folder, *flags)


def shell_line(words: Sequence[str]) -> str:
    return " ".join(map(_windows_word, words)) if sys.platform == "win32" else shlex.join(words)


def _windows_word(word: str) -> str:
    """Double quotes suit both cmd and PowerShell, which still expand %NAME% and $NAME in them."""
    if re.fullmatch(r"[\w./:\\=+-]+", word):
        return word
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') + '"'


def _python() -> str:
    """quickstart.py uses an environment without activating it, and `python` is then another."""
    ours, on_path = Path(sys.executable), shutil.which("python")
    if not ours.is_relative_to(Path.cwd()) or (on_path and Path(on_path).parent == ours.parent):
        return "python"
    return str(ours.relative_to(Path.cwd()))


def _word(argument: object) -> str:
    like_a_flag = isinstance(argument, Path) and str(argument).startswith("-")
    return os.path.join(os.curdir, str(argument)) if like_a_flag else str(argument)
