"""`python -m local RECIPE [COMMAND] [FLAGS]`: what each recipe's prepare.sh runs."""

import importlib
import sys
from pathlib import Path
from typing import Any

from asrkit.recipe import prepare_main

if __name__ == "__main__":
    recipes = Path(__file__).resolve().parents[1] / "egs"
    names = sorted(path.stem for path in Path(__file__).parent.glob("*.py") if (recipes / path.stem).is_dir())
    if len(sys.argv) < 2 or sys.argv[1] not in names:
        sys.exit(f"error: run python -m local RECIPE [COMMAND] [FLAGS], with a RECIPE of: {', '.join(names)}")
    source: Any = importlib.import_module(f"local.{sys.argv[1]}")
    prepare_main(recipes / sys.argv[1], source, source.Config, sys.argv[2:])
