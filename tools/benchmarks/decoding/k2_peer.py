"""k2's side, for `worker`: HLG by the usual steps, and its pruned intersection."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import k2
import numpy as np
import torch

from tools.benchmarks.decoding.ladder import climb
from tools.benchmarks.decoding.peers import scaled, symbols


def compile_graph(lang_dir: str, out: str) -> dict[str, Any]:
    classes = sum(not token.startswith("#") for token in symbols(lang_dir, "tokens.txt"))
    lexicon = k2.Fsa.from_openfst(Path(lang_dir, "L.fst.txt").read_text(), acceptor=False)
    grammar = k2.Fsa.from_openfst(Path(lang_dir, "G.fst.txt").read_text(), acceptor=False)
    started = time.perf_counter()
    graph = k2.connect(k2.compose(k2.arc_sort(lexicon), k2.arc_sort(grammar)))
    graph = k2.connect(k2.determinize(graph))
    graph.labels = graph.labels.masked_fill(graph.labels >= classes, 0)
    graph = k2.connect(k2.remove_epsilon(graph))
    graph.aux_labels = graph.aux_labels.remove_values_eq(0)
    graph = k2.arc_sort(k2.connect(k2.compose(k2.ctc_topo(classes - 1), k2.arc_sort(graph))))
    seconds = time.perf_counter() - started
    torch.save(graph.as_dict(), out)
    return {"seconds": seconds, "states": graph.shape[0], "arcs": graph.num_arcs}


def k2_search(graph: str, lang_dir: str, scales: list[float], **ladder: Any) -> dict[str, Any]:
    hlg = k2.create_fsa_vec([k2.Fsa.from_dict(torch.load(graph))])
    words = symbols(lang_dir, "words.txt")

    def decode(outputs: Sequence[np.ndarray], beam: float) -> list[list[str]]:
        order = sorted(range(len(outputs)), key=lambda index: -len(outputs[index]))  # as k2 demands
        hyps = []
        for first in range(0, len(outputs), 8):
            batch = [torch.from_numpy(scaled(outputs[index], scales)) for index in order[first : first + 8]]
            segments = torch.tensor([[row, 0, len(x)] for row, x in enumerate(batch)], dtype=torch.int32)
            dense = k2.DenseFsaVec(torch.nn.utils.rnn.pad_sequence(batch, batch_first=True), segments)
            # The narrow output beam spares k2 a lattice that a best path does not need.
            lattice = k2.intersect_dense_pruned(hlg, dense, beam / scales[0], 1.0, 30, 2000)
            paths = k2.shortest_path(lattice, use_double_scores=True)
            arcs = paths.arcs.shape()
            labels = paths.aux_labels
            # A failed search's path cannot be indexed, so the labels are taken all at once.
            first_arcs = arcs.row_splits(2)[arcs.row_splits(1).long()]
            ends = labels.shape.row_splits(1)[first_arcs.long()].tolist()
            values = labels.values.tolist()
            for start, end in zip(ends, ends[1:]):
                hyps.append([words[label] for label in values[start:end] if label > 0])
        return [hyps[index] for index in np.argsort(order)]

    return climb(lambda beam: lambda outputs: decode(outputs, beam), [8, 10, 12, 14, 16, 20, 26], **ladder)
