"""What graphs cost to compile, and what rescoring saves."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from asrkit.core.atomic import write_json
from asrkit.core.textfile import read_json
from asrkit.decoding.ngram_rescoring import NgramScorer
from asrkit.decoding.pipeline import Pipeline
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from tools.benchmarks.decoding.inputs import Inputs
from tools.benchmarks.decoding.worker import call

_SIZES = {"pruned": (3, [0, 0, 1]), "full": (5, [])}


def compiled(inputs: Inputs, model: str, system: str) -> tuple[Path, dict[str, Any]]:
    lang = inputs.lang(model)

    def make(folder: Path) -> None:
        folder.mkdir()
        out = folder / "graph.npz"
        if system == "asrkit":
            figures = call(
                sys.executable, "ours", "compile_graph", lang_dir=lang, out=out, grammar=lang / "G.fst"
            )
        else:
            figures = call(inputs.peer_python, "k2_peer", "compile_graph", lang_dir=lang, out=out)
        write_json(folder / "figures.json", figures)

    folder = inputs.made(f"{model}-{system}", make)
    return folder / "graph.npz", read_json(folder / "figures.json")


def beside_k2(inputs: Inputs) -> None:
    print("| System | Seconds | Peak MB | States | Arcs |\n|---|--:|--:|--:|--:|")
    for system in ("asrkit", *({"k2"} - set(inputs.without))):
        row = compiled(inputs, "weak", system)[1]
        print(
            f"| {system} | {row['seconds']:.1f} | {row['memory']:,.0f} | {row['states']:,} | {row['arcs']:,} |",
            flush=True,
        )


def _from_text(inputs: Inputs, name: str) -> Path:
    order, prune = _SIZES[name]
    arguments = {
        "lang_dir": inputs.weak_model.language.folder,
        "text": inputs.lm_text,
        "order": order,
        "prune": prune,
    }

    def make(folder: Path) -> None:
        figures = call(sys.executable, "ours", "from_text", out=folder, **arguments)
        write_json(folder / "figures.json", figures)

    return inputs.made(name, make)


def growth(inputs: Inputs) -> None:
    print("| LM | N-grams | Seconds from text to graph | Peak MB | Arcs |\n|---|--:|--:|--:|--:|")
    for name, (order, _) in _SIZES.items():
        row = read_json(_from_text(inputs, name) / "figures.json")
        figures = f"{row['ngrams']:,} | {row['seconds']:.0f} | {row['memory']:,.0f} | {row['arcs']:,}"
        print(f"| {name} {order}-gram | {figures} |", flush=True)


def rescoring(inputs: Inputs) -> None:
    """Print the WER with each LM and with rescoring, all with the scales that were tuned for the run's own LM."""
    test = inputs.weak("test")
    scales = inputs.weak_scales
    pruned = DecodingGraph.load(_from_text(inputs, "pruned") / "LG.npz")
    scorer = NgramScorer(_from_text(inputs, "full") / "lm", pruned.words)
    print("| Decoding | WER |\n|---|--:|")
    print(f"| pruned LM | {test.searched(pruned, scales):.2f} |")
    rescored = test.wer_through(Pipeline(pruned, given_scales=scales._asdict(), scorers=[scorer]))
    print(f"| its lattices rescored with the full LM | {rescored:.2f} |")
    full = DecodingGraph.load(_from_text(inputs, "full") / "LG.npz")
    print(f"| full LM | {test.searched(full, scales):.2f} |")
