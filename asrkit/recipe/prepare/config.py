"""The settings of prepare.sh."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal

from asrkit.core.errors import AsrkitError
from asrkit.core.resuming import StoredSettings, read_stored_file
from asrkit.core.settings import Given, bounded
from asrkit.core.upgrade import infer_data_choices, infer_data_settings
from asrkit.data.data_dir import DataDir
from asrkit.data.extraction import Storage
from asrkit.data.features import FeatureConfig


def check_token_set(name: str) -> None:
    if not re.fullmatch(r"phone|char|bpe_\d+|pretrained", name):
        raise AsrkitError(f'tokens must be phone, char, bpe_N (such as bpe_500) or pretrained, not "{name}".')


def is_subword_set(name: str) -> bool:
    """Return whether the tokens are letters or pieces from the training transcripts, which spell words as written."""
    return name == "char" or name.startswith("bpe_")


@dataclass(frozen=True)
class PrepareConfig(StoredSettings):
    """Prepare a corpus for training, in the numbered stages of prepare.sh.

    It is safe to kill. A rerun skips what is up to date and rebuilds what is stale.
    data_dir stores the settings for later runs; --NAME none unsets one.
    """

    FOLDER = "data_dir"
    OF_ONE_START = frozenset({"stage", "stop_stage", "feature_job", "num_jobs", "check_disk", "data_dir"})
    ALTERNATIVES = (("lm_text", "lm_arpa"), ("corpus", "corpora", "corpus_dir"))
    HELP_GROUPS: ClassVar[dict[str, tuple[str, ...]]] = {
        "Most runs need only these": (
            *("stage", "stop_stage", "corpus", "corpus_dir", "data_dir", "num_jobs"),
            *("speed_perturb", "tokens", "lexicon", "lm_text", "lm_arpa"),
        ),
        "Stages 0 and 1: download and manifests": ("download_dir", "check_disk", "musan_dir", "labelled"),
        "Stage 2: features": (
            *(each.name for each in fields(FeatureConfig)),
            *("feature_storage", "speed_copies", "feature_job"),
        ),
        "Stage 3: tokens, lexicon and P": (
            *("normalization", "initial_case", "keep_stress", "optional_silence", "g2p"),
            *("bpe_model", "base_model", "add_words", "p_order"),
        ),
        "Stages 4 and 5: word LM and decoding graph": (
            *("lm_order", "lm_prune", "add_text", "lm_keeps_held_out", "lm_weight", "open_vocabulary"),
        ),
    }
    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {"--base-model": ("lm_weight",)}

    stage: int = bounded(0, 0)
    """The first stage to run."""
    stop_stage: int = bounded(100, 0)
    """The last stage to run."""
    corpus_dir: Path | None = None
    """The corpus's folder, or its parent. Without it, stage 0 downloads the corpus."""
    data_dir: Path = Path("data")
    """The folder for the manifests, the features and lang_*/."""
    num_jobs: int | None = bounded(None, 1)
    """The number of processes that extract features. By default, one for each core."""

    download_dir: Path = Path("download")
    """The folder for downloads."""
    check_disk: bool = True
    """Check that the disk has room before downloading or extracting features."""
    musan_dir: Path | None = None
    """MUSAN, or any folder of noise recordings, for train.py --enable-musan."""
    labelled: Path | None = None
    """The output folder of `asrkit label`. It becomes the training set "labelled", which the word LM ignores."""

    features: FeatureConfig = field(default_factory=FeatureConfig)
    feature_storage: Literal["auto", Storage] = "auto"
    """numpy takes 115 MB an hour and is the quickest to read; lilcom takes less than a third of that. With
    none, training and decoding compute the features from the audio. auto keeps data_dir's storage; a new
    folder gets numpy, or lilcom for over 300 hours of training speech."""
    speed_perturb: bool = False
    """Also train on every utterance at 0.9 and 1.1 times its speed."""
    speed_copies: Literal["derived", "stored"] = "derived"
    """derived computes speed-perturbed features from the original's when a batch is read, and takes no disk.
    stored extracts them from resampled audio, and triples the disk."""
    feature_job: str | None = None
    """K/N: extract only the K-th of N shares of the features, counting from 1, as one task of a job array.
    A later run without this flag joins the shares."""

    tokens: tuple[str, ...] = ("phone",)
    """The token sets to prepare, each in its own lang_*/: any of phone, char and bpe_N, such as bpe_500. Or
    pretrained: the word pieces of base_model, to fine-tune it under its own head."""
    normalization: Path | None = None
    """A file of text normalisation rules. It is copied into each lang_*/ whenever it changes."""
    initial_case: Literal["upper", "lower", "keep"] = "upper"
    """The case of the text in a new lang_*/. To change it later, edit lang_*/normalization.yaml."""
    lexicon: Path | None = None
    """Pronunciations, as WORD PHONE PHONE ... lines. Only phones need a lexicon."""
    keep_stress: bool = False
    """Keep ARPAbet's stress digits, so that AH0 and AH1 are different tokens."""
    optional_silence: bool = True
    """Allow the phone SIL before, between and after words."""
    g2p: bool | None = None
    """Train a G2P model on the lexicon, to pronounce the other words of the transcripts, the LM and add_words.
    By default it is on if the lexicon has at least 1,000 words when lang_phone/ is first made."""
    bpe_model: Path | None = None
    """A sentencepiece model to use instead of training one. Its token set is bpe_N, where N counts its
    pieces and blank."""
    base_model: Path | None = None
    """An exported model to adapt. Its tokens and lexicon are kept and extended, and its LM is
    interpolated with the word LM. For the tokens pretrained, it may also be Parakeet's name or folder."""
    add_words: Path | None = None
    """More words for the lexicon and the LM, one a line. A word may be followed by its phones, which it needs
    without g2p. The tokens do not change, so a trained model can use the new graph."""
    p_order: int = bounded(2, 2, 4)
    """The order of P, the token LM in LF-MMI's denominator."""

    lm_text: Path | None = None
    """Estimate the word LM from this text, one sentence a line. Without lm_text or lm_arpa, the corpus's own
    LM is used, or else the LM is estimated from the training transcripts."""
    lm_arpa: Path | None = None
    """The word LM, as an ARPA file, plain or gzipped."""
    lm_order: int = bounded(3, 1, 6)
    """The order of an estimated word LM."""
    lm_prune: tuple[int, ...] = bounded((0, 0, 1), 0)
    """Drop 1-grams, 2-grams, ... that occur at most this often. The last number applies to longer n-grams too."""
    add_text: Path | None = None
    """More sentences for an estimated LM, such as examples of the added words."""
    lm_keeps_held_out: bool = False
    """Keep the sentences of the tuning and test sets in the word LM's text. By default they are removed, unless
    they are short or the training transcripts are a closed set of commands."""
    lm_weight: float | None = None
    """The interpolation weight of the word LM against base_model's LM, from 0 to 1. By default, the weight that
    minimises the tuning set's perplexity."""
    open_vocabulary: bool = False
    """Let a character or BPE model also spell out-of-vocabulary words, at the tuning set's OOV rate."""

    def __post_init__(self) -> None:
        if self.stage > self.stop_stage:
            raise AsrkitError(
                f"--stage {self.stage} comes after --stop-stage {self.stop_stage}. Change either."
            )
        if self.lm_weight is not None and not 0 <= self.lm_weight <= 1:
            raise AsrkitError("lm_weight must be from 0 to 1.")
        if "pretrained" in self.tokens and not self.base_model:
            raise AsrkitError(
                "the tokens pretrained are those of a model. Give it as --base-model, such as "
                "nvidia/parakeet-tdt-0.6b-v3."
            )
        if self.base_model and self.lexicon:
            raise AsrkitError("base_model brings its own lexicon. Give further words as --add-words.")
        if self.base_model and self.bpe_model:
            raise AsrkitError("base_model brings its own tokens. Leave out bpe_model.")
        if self.lm_arpa and self.lm_text:
            raise AsrkitError("lm_arpa and lm_text both give the word LM. Keep one.")
        if any(self.lm_prune[:1]) or list(self.lm_prune) != sorted(self.lm_prune):
            raise AsrkitError("lm_prune must start with 0 and never fall, such as 0,0,1.")
        if self.feature_job and not self.job:
            raise AsrkitError("feature_job must be K/N, from 1/N to N/N.")
        for name in self.tokens or [""]:
            check_token_set(name)

    @classmethod
    def read_stored(cls, folder: Path, given: Mapping[str, Given]) -> dict[str, Any]:
        stored = read_stored_file(DataDir(folder).settings_path)
        return stored or infer_data_choices(folder) | infer_data_settings(folder)

    @property
    def job(self) -> tuple[int, int] | None:
        """`feature_job` as the task's index, from 0, and the number of tasks."""
        found = re.fullmatch(r"(\d+)/(\d+)", self.feature_job or "")
        if not found or not 1 <= int(found[1]) <= int(found[2]):
            return None
        return int(found[1]) - 1, int(found[2])
