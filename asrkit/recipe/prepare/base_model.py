"""prepare.sh --base-model: an export's tokens, lexicon and LM, with the corpus's words and text added."""

from __future__ import annotations

import dataclasses
import logging
import shutil
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrkit.core.errors import AsrkitError
from asrkit.lang import symbols
from asrkit.lang.directory import Lang, with_added_words
from asrkit.lang.lexicon.g2p import G2P_FILE
from asrkit.lang.lexicon.pretrained import PRETRAINED
from asrkit.lang.lexicon.tokenizer import BPE_MODEL
from asrkit.lang.lm.ngram import NgramLm, load_lm
from asrkit.lang.lm.pruning import best_weight, interpolate
from asrkit.lang.text.normalization import Normalizer
from asrkit.recipe.prepare.lang_sources import LangSources

if TYPE_CHECKING:
    from asrkit.inference.model import Model

_log = logging.getLogger(__name__)


class BaseModel:
    """The export in `folder`. For the token set "pretrained" it may be any model, which may have no LM.

    The inference package is imported only here, so that the stages start without it when there is no base model.
    """

    def __init__(self, folder: Path, tokens: str) -> None:
        from asrkit.inference.exported import WORD_LM
        from asrkit.inference.locating import DESCRIPTION

        if tokens != PRETRAINED and not (folder / DESCRIPTION).is_file():
            raise AsrkitError(f"{folder} is not an exported model. Correct --base-model, or set it to none.")
        self.folder = folder
        self._lm_path = folder / WORD_LM

    @cached_property
    def model(self) -> Model:
        from asrkit.inference.model import Model

        return Model.load(self.folder, device="cpu", needs=["training"])

    def require_token_set(self, tokens: str) -> None:
        if self.model.network.token_set != tokens:
            raise AsrkitError(
                f"{self.model.name} has the tokens {self.model.network.token_set}, not {tokens}. "
                "Give those as --tokens, or leave out --base-model."
            )

    def lexicon_files(self) -> dict[str, Any]:
        """Return the files that `extend_lang` reads, by name."""
        names = ("tokens.txt", "lexicon.txt", G2P_FILE, BPE_MODEL)
        return {name: self.folder / name for name in names if (self.folder / name).is_file()}

    def lm_file(self) -> Path | None:
        """Return the file that `adapt_lm` reads, if the export has it."""
        return self._lm_path if self._lm_path.is_file() else None

    def lm_words(self) -> list[str]:
        path = self.lm_file()
        return [word for word in load_lm(path).vocabulary if word not in symbols.LM_MARKS] if path else []

    def extend_lang(
        self,
        sources: LangSources,
        normalizer: Normalizer,
        spoken: Counter[str],
        more_words: Iterable[str],
        keep_stress: bool,
    ) -> Lang:
        """Return the export's lexicon with the new words, and copy its G2P or BPE model. New letters become tokens."""
        tokenizer = self.model.tokenizer
        if tokenizer.by_pieces:
            unspellable = [word for word in spoken if word != symbols.UNKNOWN and not tokenizer(word)]
            new_letters = set().union(*unspellable) - tokenizer.ids.keys()
            tokenizer = dataclasses.replace(tokenizer, tokens=[*tokenizer.tokens, *sorted(new_letters)])
        lang = Lang.create(tokenizer.tokens[1:], dict(tokenizer.lexicon), tokenizer.silence, normalizer)
        if sources.files.add_words and not tokenizer.by_pieces:
            has_g2p = tokenizer.g2p_path is not None
            lang = with_added_words(lang, sources.files.add_words, keep_stress, bare_words=has_g2p)

        words = dict.fromkeys([*spoken, *sources.added_words, *more_words])
        missing = [word for word in words if word not in lang.lexicon]
        new = {word: spellings for word in missing if (spellings := tokenizer.tokenize_leniently(word))}
        _log.info(
            f"    kept the {len(lang.lexicon):,} words of {self.folder}, and spelt {len(new):,} new ones"
        )
        for name in (G2P_FILE, BPE_MODEL):
            (sources.folder / name).unlink(missing_ok=True)
            if (self.folder / name).is_file():
                shutil.copyfile(self.folder / name, sources.folder / name)
        return Lang.create(lang.tokens[1:], lang.lexicon | new, lang.silence, normalizer)

    def adapt_lm(self, sources: LangSources, own: NgramLm, weight: float | None) -> tuple[NgramLm, str]:
        """Return the export's LM interpolated with `own`, and the name of its sources.

        `weight` is the share of `own`. Without it, the share that minimises the tuning set's perplexity is taken.
        """
        path = self.lm_file()
        if path is None:
            _log.warning(
                f"{self.folder} has no {self._lm_path.name}, so the LM is from {sources.lm_name} alone. "
                "To keep the model's own LM, export the model again without --max-size."
            )
            return own, sources.lm_name
        base = load_lm(path)
        if weight is None:
            weight, perplexity = best_weight(base, own, map(sources.lang.normalizer, sources.tuning_text()))
            _log.info(
                f"    chose --lm-weight {weight:g}, for a perplexity of {perplexity:.0f} on the tuning set"
            )
        if not weight:
            return base, str(path)
        return interpolate(base, own, weight), f"{path} and {sources.lm_name}"
