"""What a scorer is: a named score for the paths that a search has found."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from asrkit.decoding.lattice.nbest import NbestList
from asrkit.decoding.lattice.word_lattice import Lattice, LatticeScales
from asrkit.decoding.result import NetworkOutput


class Scorer:
    """Set `name`, and override `score`, or else `rescore` together with `takes_lattices`."""

    name = ""
    """The score that it gives. "acoustic" and "lm" take the place of the search's own. Any other is added to
    those, times the scale `{name}_scale`, which is tuned like the rest."""
    default_scale = 0.5
    """Where tuning starts."""
    takes_lattices = False
    """Whether it scores whole lattices. Such scorers run first, and the n-best list is drawn after them."""
    needs_encoder = False
    """Whether it reads `NetworkOutput.encoded`."""
    needs_ref = False
    """Whether it reads `NetworkOutput.ref`, and so serves prepared sets alone."""
    version = ""
    """Changes with whatever it has read besides the model and the graph, so that its scale is tuned again."""

    def score(self, paths: NbestList, output: NetworkOutput) -> np.ndarray:
        """Return a log score for each path, [paths]. The blank penalty is already in `output.log_probs`."""
        raise NotImplementedError

    def rescore(self, lattice: Lattice, weights: LatticeScales) -> Lattice:
        """Return the lattice with this scorer's scores. `weights` are the search's, for pruning."""
        raise NotImplementedError

    def save(self, export: Path) -> None:
        """Write into an export's folder the files that it needs."""
