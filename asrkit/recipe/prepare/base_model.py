"""prepare.sh --base-model: an export's tokens, lexicon and LM, with the corpus's words and text added."""

from __future__ import annotations

import dataclasses
import logging
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.inference.loading.exported import DESCRIPTION, WORD_LM, Export
from asrkit.lang import symbols
from asrkit.lang.directory import Lang
from asrkit.lang.g2p.model import G2P_FILE
from asrkit.lang.lexicon.added_words import with_added_words
from asrkit.lang.lexicon.speller import BPE_MODEL
from asrkit.lang.lm.interpolation import best_weight, interpolate
from asrkit.lang.lm.ngram import NgramLm
from asrkit.lang.lm.stored import load_lm
from asrkit.lang.text.normalization import Normalizer
from asrkit.recipe.prepare.lang_sources import LangSources

_log = logging.getLogger(__name__)


def open_base(sources: LangSources) -> Export:
    folder = sources.config.base_model
    if folder is None or not (folder / DESCRIPTION).is_file():
        raise AsrkitError(f"{folder} is no export. Correct --base-model.")
    export = Export(folder)
    if export.model.token_set != sources.tokens:
        raise AsrkitError(
            f"{folder} has the tokens {export.model.token_set}, not {sources.tokens}. "
            "Give those as --tokens, or leave out --base-model."
        )
    return export


def base_inputs(export: Export) -> list[Path]:
    """Return the files that `extend_lang` reads."""
    names = ("tokens.txt", "lexicon.txt", G2P_FILE, BPE_MODEL)
    return [export.folder / name for name in names if (export.folder / name).is_file()]


def extend_lang(
    sources: LangSources, normalizer: Normalizer, spoken: Counter[str], more: Iterable[str]
) -> Lang:
    """Return the export's lexicon with more words, and copy what spells them. New letters become tokens."""
    export = open_base(sources)
    speller = export.speller
    if speller.by_pieces:
        letters = {
            letter for word in spoken if word != symbols.UNKNOWN and not speller(word) for letter in word
        }
        speller = dataclasses.replace(
            speller, tokens=[*speller.tokens, *sorted(letters - speller.ids.keys())]
        )
    lang = Lang.create(speller.tokens[1:], dict(speller.lexicon), speller.silence, normalizer)
    if sources.config.add_words and not speller.by_pieces:
        has_g2p = speller.g2p_path is not None
        lang = with_added_words(
            lang, sources.config.add_words, sources.config.keep_stress, bare_words=has_g2p
        )

    missing = [
        word for word in dict.fromkeys([*spoken, *sources.added_words, *more]) if word not in lang.lexicon
    ]
    new = {word: spellings for word in missing if (spellings := speller.leniently(word))}
    _log.info(f"    kept the {len(lang.lexicon):,} words of {export.folder}, and spelt {len(new):,} new ones")
    for name in (G2P_FILE, BPE_MODEL):
        (sources.folder / name).unlink(missing_ok=True)
        if (export.folder / name).is_file():
            shutil.copyfile(export.folder / name, sources.folder / name)
    return Lang.create(lang.tokens[1:], lang.lexicon | new, lang.silence, normalizer)


def base_lm_path(sources: LangSources) -> Path | None:
    folder = sources.config.base_model
    return folder / WORD_LM if folder and (folder / WORD_LM).is_file() else None


def tuning_text(sources: LangSources) -> list[str]:
    return sources.data.texts(sources.sets.tuning)


def adapt_lm(sources: LangSources, own: NgramLm) -> tuple[NgramLm, str]:
    """Return the export's LM with `own` mixed in, and what it comes from."""
    path = base_lm_path(sources)
    if path is None:
        _log.warning(
            f"{sources.config.base_model} has no {WORD_LM}, so the LM is from {sources.lm_name} alone. "
            "To keep the model's own, export it again, without --max-size."
        )
        return own, sources.lm_name
    base = load_lm(path)
    weight = sources.config.lm_weight
    if weight is None:
        weight, perplexity = best_weight(base, own, map(sources.lang.normalizer, tuning_text(sources)))
        _log.info(f"    chose --lm-weight {weight:g}, for a perplexity of {perplexity:.0f} on the tuning set")
    if not weight:
        return base, str(path)
    return interpolate(base, own, weight), f"{path} and {sources.lm_name}"
