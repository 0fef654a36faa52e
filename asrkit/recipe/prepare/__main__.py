"""`python -m asrkit.recipe.prepare RECIPE_DIR [COMMAND] [FLAGS]`: what the prepare.sh of `asrkit new` runs."""

import sys
from pathlib import Path

from asrkit.recipe.prepare.stages import prepare_main

if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(
            "error: give the recipe's folder first: python -m asrkit.recipe.prepare RECIPE_DIR [COMMAND] [FLAGS]"
        )
    prepare_main(Path(sys.argv[1]).resolve(), argv=sys.argv[2:])
