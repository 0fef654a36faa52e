"""Stage 3 of prepare.sh for the token set "pretrained": the base model's pieces, and the transcripts as it writes."""

from __future__ import annotations

import dataclasses
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import filterfalse
from pathlib import Path

import numpy as np

from asrkit.core.atomic import write_json
from asrkit.core.cache import cached
from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import checksum
from asrkit.core.progress import progress
from asrkit.core.textfile import read_json
from asrkit.data.audio.levels import normalize_level
from asrkit.data.data_dir import DataDir
from asrkit.data.utterances import Utterance
from asrkit.inference.model import Model
from asrkit.inference.model_parts import Language
from asrkit.lang.directory import Lang
from asrkit.lang.lexicon.pretrained import MODEL_FILES, TOKENIZER_FILE, WRITTEN_FILE, PretrainedPieces
from asrkit.lang.text.normalization import MARK, Normalizer
from asrkit.lang.text.styling import has_case_and_punctuation, is_styled, style_transcripts
from asrkit.recipe.prepare.lang_sources import LangSources

_CHUNK_UTTERANCES = 256
"""These many are transcribed together and cached together, so that a killed stage goes on where it was."""
_log = logging.getLogger(__name__)


def _chunks(data: DataDir, names: Sequence[str], rules: Normalizer) -> Iterator[list[Utterance]]:
    """Yield the first utterance of each transcript that lacks capitals or punctuation. No chunk spans two sets."""
    seen = set()
    for name in names:
        firsts = []
        for each in data.utterances([name], with_audio=True):
            if each.text not in seen and each.text.strip() and not is_styled(each.text, rules):
                seen.add(each.text)
                firsts.append(each)
        for first in range(0, len(firsts), _CHUNK_UTTERANCES):
            yield firsts[first : first + _CHUNK_UTTERANCES]


def _transcribe_unstyled(
    model: Model, data: DataDir, names: Sequence[str], rules: Normalizer
) -> dict[str, str]:
    """Return the model's own text, without any LM, for each transcript that lacks capitals or punctuation."""
    chunks = list(_chunks(data, names, rules))
    if not chunks:
        return {}
    count = sum(map(len, chunks))
    _log.info(
        f"    {count:,} transcripts lack capitals or punctuation, and get those that {model.name} writes"
    )
    network = model.network
    weights = model.weights_checksum()
    pipeline = Model(network, Language(network)).build_pipeline()

    def transcribe(audio: Sequence[tuple[np.ndarray, int]], path: Path) -> None:
        outputs = network.compute_outputs([(normalize_level(samples, rate), rate) for samples, rate in audio])
        write_json(path, [" ".join(result.words) for result in pipeline.decode_all(outputs)])

    heard: dict[str, str] = {}
    for chunk in progress(chunks, "transcribing", unit="chunks"):
        audio = [each.load_audio() for each in chunk]
        inputs = {"weights": weights, "audio": [checksum([samples]) for samples, _ in audio]}
        path = cached(data.cache_folder / "heard" / "texts.json", inputs, partial(transcribe, audio))
        heard.update(zip((each.text for each in chunk), read_json(path)))
    return heard


def _written_texts(model: Model, sources: LangSources, rules: Normalizer) -> dict[str, str]:
    """Return what the model should write for each transcript of the training and tuning sets."""
    names = [*sources.sets.train, *sources.sets.tuning]
    texts = dict.fromkeys(sources.data.texts(names), "")
    characters = "".join(token for token in model.tokens if not MARK.fullmatch(token))
    if not has_case_and_punctuation(characters):
        own_case = dataclasses.replace(rules, case="upper" if characters.isupper() else "lower")
        return {text: " ".join(filterfalse(MARK.fullmatch, own_case(text))) for text in texts}
    return style_transcripts(texts | _transcribe_unstyled(model, sources.data, names, rules), rules)


def _copy_model_files(source: Path, folder: Path, new_tokens: int) -> None:
    for name in MODEL_FILES:
        (folder / name).unlink(missing_ok=True)
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
    config = read_json(source / "config.json")
    classes = config["vocab_size"] + new_tokens
    write_json(folder / "config.json", config | {"vocab_size": classes, "dtype": "float32"})
    generation = folder / "generation_config.json"
    if generation.is_file() and "durations" in config:  # their logits follow those of the tokens
        durations = list(range(classes, classes + len(config["durations"])))
        write_json(generation, read_json(generation) | {"suppress_tokens": durations})


def make_pretrained_lang(model: Model, sources: LangSources, rules: Normalizer, words: Iterable[str]) -> Lang:
    """Write the model's files and written.json, and return the lexicon of the normalised `words`."""
    source = model.language.pieces_folder
    if source.resolve() == sources.folder.resolve():
        raise AsrkitError(
            f"{model.name} was trained on {source}. Export it, and give the export as --base-model."
        )
    written = _written_texts(model, sources, rules)
    new_letters = PretrainedPieces(source / TOKENIZER_FILE).missing_letters(written.values())
    if new_letters:
        _log.info(
            f"    {len(new_letters):,} new letter(s) extend the tokens of {model.name}: {some(new_letters)}"
        )
    _copy_model_files(source, sources.folder, len(new_letters))
    pieces = PretrainedPieces(source / TOKENIZER_FILE, new_letters, len(model.tokens))
    write_json(sources.folder / TOKENIZER_FILE, pieces.contents)
    write_json(
        sources.folder / WRITTEN_FILE,
        {text: " ".join(filter(pieces.spell, each.split())) for text, each in written.items()},
    )
    lexicon = pieces.lexicon({word: word.lower() for word in words})
    return Lang.create([*model.tokens[1:], *new_letters], lexicon, None, rules)
