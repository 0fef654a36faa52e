"""Running the user's Python files that register encoders, heads, scorers and optimisers."""

import importlib.util
import sys
from pathlib import Path

from asrkit.core.errors import AsrkitError


def load_plugin(path: Path) -> None:
    """Run a Python file that registers parts of its own. Only the command line may name one: data files never do."""
    path = path.resolve()
    name = f"asrkit_plugin_{path.stem}"
    while name in sys.modules:
        if sys.modules[name].__file__ == str(path):
            return
        name += "_"  # another folder's file of the same name
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise AsrkitError(f"{path}: there is no such Python file. Correct --plugin.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
