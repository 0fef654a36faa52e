"""An export's README.md, which says what data it was made from. It names files, and no folder of the user's."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from asrkit.core.textfile import read_json
from asrkit.data.data_dir import LM_SOURCE
from asrkit.inference.prepared.evaluation import System
from asrkit.inference.prepared.method_models import is_transcripts
from asrkit.lang.lm.lm_files import LmSource

MODEL_CARD = "README.md"


def _origin(source: LmSource) -> str:
    return "the training transcripts" if is_transcripts(source) else Path(str(source)).name


def model_card(system: System) -> Iterator[str]:
    method = system.method
    yield "# An asrkit model"
    yield ""
    yield f"- Method: {method.name}, over the tokens {system.model.token_set}"
    yield f"- Training sets: {', '.join(system.sets.train)}"
    yield f"- Tuning sets: {', '.join(system.sets.tuning)}"
    path = system.lang_dir / LM_SOURCE
    recorded = read_json(path) if path.is_file() else {}
    if method.has_word_graph and recorded:
        origin = _origin(Path(recorded["text"]) if recorded["text"] else ())
        if recorded.get("base_model"):
            origin += f" and the LM of {Path(recorded['base_model']).name}"
        elif recorded["arpa"]:
            origin = Path(recorded["arpa"]).name
        yield f"- The graph's LM is made from {origin}"
    if source := method.own_lm_source:
        kind = "rescoring" if method.has_word_graph else "token"
        yield f"- The {kind} LM is made from {_origin(source)}"
    if recorded.get("has_added_text") or recorded.get("added_words"):
        yield "- The LMs also hold what prepare.sh got as --add-text or --add-words"
    yield ""
    yield "An LM holds the words of its text, and runs of them. Share it only where you could share those."
