"""The three files of earlier releases, which runs have kept, import what is no longer there."""

from pathlib import Path

LAST_COMMIT = "3f9be49"  # 0.3.0, which runs the files of 0.2.0 too
SIGNS = {"model.py": b"def own_losses(", "train.py": b"import open_training"}
SIGNS |= {"sample.py": b"import retired_names"}


def why_it_cannot_run(folder: Path, names: tuple[str, ...] = tuple(SIGNS)) -> str:
    """Nothing, if those of the three files that are in the folder fit today's package."""
    paths = [folder / name for name in names if (folder / name).is_file()]
    if not any(SIGNS[path.name] in path.read_bytes() for path in paths):
        return ""
    return (
        f"The code in {folder} is for an earlier chargpt, and can't run with this one. Commit "
        f"{LAST_COMMIT} (version 0.3.0) runs it, with `chargpt --code` or `compare --baseline`."
    )
