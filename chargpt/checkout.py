"""In a checkout, chargpt.model, chargpt.train and chargpt.sample are the files in its root.

The wheel holds those files themselves in the package, and has no need of this one.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def stand_in_for(name: str) -> None:
    """Make `chargpt.NAME` the root's NAME.py, and never a user's own file of that name."""
    path, alias = ROOT / f"{name}.py", f"chargpt.{name}"
    if _file_behind(name) == path.resolve():  # then `import NAME` must give the same classes
        sys.modules[alias] = import_module(name)
        return
    spec = spec_from_file_location(alias, path)
    assert spec and spec.loader
    module = sys.modules[alias] = module_from_spec(spec)
    spec.loader.exec_module(module)


def _file_behind(name: str) -> Path | None:
    """What `import NAME` would give, found without running it."""
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    else:
        file = getattr(find_spec(name), "origin", None)
    return Path(file).resolve() if file else None
