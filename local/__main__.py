"""`python -m local RECIPE [COMMAND] [FLAGS]`: what each recipe's prepare.sh runs."""

import importlib
import sys
from pathlib import Path
from typing import Any

from asrkit.recipe import prepare_main

if __name__ == "__main__":
    source: Any = importlib.import_module(f"local.{sys.argv[1]}")
    prepare_main(
        Path(__file__).resolve().parents[1] / "egs" / sys.argv[1], source, source.Config, sys.argv[2:]
    )
