"""Run train.py once for each list of flags, as one of two machines. A process for each run would take far longer.

Usage: python -m tests.recipe.one_of_two_ranks real|pretend NODE_RANK JSON
"""

import json
import sys
from contextlib import nullcontext

from asrkit.recipe import train_main
from tests.pretend_gpu import pretend_gpu
from tests.programs import RECIPE

if __name__ == "__main__":
    kind, node, runs = sys.argv[1:]
    with pretend_gpu() if kind == "pretend" else nullcontext():
        for flags in json.loads(runs):
            sys.argv = ["train.py", *flags, "--nodes", "2", "--num-proc", "1", "--node-rank", node]
            train_main(RECIPE)
