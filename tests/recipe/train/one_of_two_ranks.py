"""Run train.py once for each list of flags, as one of two machines. A process for each run would take far longer.

Usage: python -m tests.recipe.train.one_of_two_ranks NODE_RANK JSON

Each item of the JSON list says whether to use the pretend GPU, and gives the flags.
"""

import json
import sys
from contextlib import nullcontext

from asrkit.recipe import train_main
from tests.pretend_gpu import pretend_gpu
from tests.programs import RECIPE

if __name__ == "__main__":
    node, runs = sys.argv[1:]
    for pretends, flags in json.loads(runs):
        sys.argv = ["train.py", *flags, "--nodes", "2", "--num-proc", "1", "--node-rank", node]
        with pretend_gpu() if pretends else nullcontext():
            train_main(RECIPE)
