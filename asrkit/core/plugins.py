"""Running the user's Python files that register encoders, heads, scorers and optimisers."""

import importlib.util
import sys
from pathlib import Path

from asrkit.core.errors import AsrkitError

_PREFIX = "asrkit_plugin_"


def load_plugin(path: Path) -> None:
    """Run a plugin, once in a process. Only the command line may name one: data files never do."""
    path = path.resolve()
    if path in loaded_plugins():
        return
    name = f"{_PREFIX}{path.stem}"
    while name in sys.modules:
        name += "_"  # another folder has a plugin of the same name
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise AsrkitError(f"{path}: there is no such Python file. Correct --plugin.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)


def loaded_plugins() -> list[Path]:
    """Return the plugins that this process has run, in order."""
    return [
        Path(str(module.__file__)) for name, module in list(sys.modules.items()) if name.startswith(_PREFIX)
    ]
