"""What graphs cost to compile, and what rescoring saves."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from asrkit.core.atomic import write_json
from asrkit.core.textfile import read_json
from asrkit.decoding.lattice.word_lattice import Weights
from asrkit.decoding.scorers.ngram import Rescorer
from asrkit.decoding.search.graph import DecodingGraph
from asrkit.decoding.search.graph_search import SearchConfig, search_lattice
from tools.benchmarks.decoding.inputs import Inputs
from tools.benchmarks.decoding.worker import call

_SIZES = {"pruned": (3, [0, 0, 1]), "full": (5, [])}


def compiled(inputs: Inputs, model: str, system: str) -> tuple[Path, dict[str, Any]]:
    lang = inputs.lang(model)

    def make(folder: Path) -> None:
        folder.mkdir()
        python, module = (sys.executable, "ours") if system == "asrkit" else (inputs.peer_python, "k2_peer")
        grammar = {"grammar": lang / "G.fst"} if system == "asrkit" else {}
        figures = call(python, module, "compile_graph", lang_dir=lang, out=folder / "graph.npz", **grammar)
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
    (order, prune), lang = _SIZES[name], inputs.system.data.lang_folder(inputs.system.model.token_set)
    arguments = {"lang_dir": lang, "text": inputs.lm_text, "order": order, "prune": prune}
    return inputs.made(
        name,
        lambda to: write_json(
            to / "figures.json", call(sys.executable, "ours", "from_text", out=to, **arguments)
        ),
    )


def growth(inputs: Inputs) -> None:
    print("| LM | N-grams | Seconds from text to graph | Peak MB | Arcs |\n|---|--:|--:|--:|--:|")
    for name, (order, _) in _SIZES.items():
        row = read_json(_from_text(inputs, name) / "figures.json")
        figures = f"{row['ngrams']:,} | {row['seconds']:.0f} | {row['memory']:,.0f} | {row['arcs']:,}"
        print(f"| {name} {order}-gram | {figures} |", flush=True)


def rescoring(inputs: Inputs) -> None:
    """All three use the scales that were tuned for the pruned LM."""
    test, scales = inputs.weak("test"), inputs.system.scales[0]
    pruned, weights = (
        DecodingGraph.load(_from_text(inputs, "pruned") / "LG.npz"),
        Weights(scales.lm_scale, scales.word_penalty),
    )
    rescorer = Rescorer(_from_text(inputs, "full") / "lm", pruned.words)
    lattices = (
        rescorer.rescore(search_lattice(pruned, x, SearchConfig(), scales), weights) for x in test.values
    )
    print(f"| Decoding | WER |\n|---|--:|\n| pruned LM | {test.searched(pruned, scales):.2f} |")
    rescored = test.wer([pruned.spell(each.best(weights)) for each in lattices])
    print(f"| its lattices rescored with the full LM | {rescored:.2f} |")
    print(
        f"| full LM | {test.searched(DecodingGraph.load(_from_text(inputs, 'full') / 'LG.npz'), scales):.2f} |"
    )
