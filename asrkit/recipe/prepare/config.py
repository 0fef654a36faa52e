"""The settings of prepare.sh."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.extraction import Storage
from asrkit.data.features import FeatureConfig


def check_token_set(name: str) -> None:
    if not re.fullmatch(r"phone|char|bpe_\d+", name):
        raise AsrkitError(f'tokens must be phone, char or bpe_N (such as bpe_500), not "{name}".')


@dataclass(frozen=True)
class PrepareConfig:
    """Prepare a corpus for training, in stages:

    0 download, 1 manifests, 2 features, 3 tokens, lexicon and P, 4 word LM, 5 decoding graph.
    It is safe to kill. A rerun skips what is up to date and rebuilds what is stale.
    data_dir keeps the flags that it is given; --NAME none unsets one.
    """

    stage: int = bounded(0, 0, 5)
    """The first stage to run."""
    stop_stage: int = bounded(5, 0, 5)
    """The last stage to run."""
    corpus_dir: Path | None = None
    """The folder that holds the corpus, or its parent. Without it, stage 0 downloads the corpus."""
    download_dir: Path = Path("download")
    """Where downloads go."""
    data_dir: Path = Path("data")
    """Where everything else goes."""
    num_jobs: int | None = bounded(None, 1)
    """Processes that extract features. By default one a core."""
    features: FeatureConfig = field(default_factory=FeatureConfig)
    speed_perturb: bool = False
    """Also train on every utterance at 0.9 and 1.1 times its speed."""
    feature_storage: Literal["auto", Storage] = "auto"
    """numpy takes 115 MB an hour and is the quickest to read; lilcom takes less than a third of that.
    With none, training and decoding compute the features from the audio. auto is what data_dir has
    already; or else numpy, and lilcom for over 300 hours of training speech."""
    musan_dir: Path | None = None
    """MUSAN, or any folder of noise recordings, for train.py --enable-musan."""
    initial_case: Literal["upper", "lower", "keep"] = "upper"
    """The case that a new lang_*/normalization.yaml gives all text. After that, edit the file."""
    tokens: tuple[str, ...] = ("phone",)
    """The token sets to prepare, each in its own lang_*/: any of phone, char and bpe_N, such as bpe_500."""
    lexicon: Path | None = None
    """Pronunciations, as WORD PHONE PHONE ... lines. Only phones need one."""
    keep_stress: bool = False
    """Keep ARPAbet's stress digits, so that AH0 and AH1 are different tokens."""
    optional_silence: bool = True
    """Allow the phone SIL before, between and after words."""
    p_order: int = bounded(2, 2, 4)
    """The order of P, LF-MMI's token LM."""
    lm_arpa: Path | None = None
    """The word LM, as an ARPA file, plain or gzipped."""
    lm_text: Path | None = None
    """Estimate the word LM from this text, one sentence a line. With neither, the recipe's own LM is
    used, or else the training transcripts."""
    lm_order: int = bounded(3, 1, 6)
    """The order of an estimated word LM."""
    lm_prune: tuple[int, ...] = bounded((0, 0, 1), 0)
    """Drop 1-grams, 2-grams, ... that occur at most this often. The last number holds for longer ones."""
    normalization: Path | None = None
    """Text rules, which are copied into each lang_*/ whenever this file changes."""
    add_words: Path | None = None
    """More words for the lexicon and the LM, one a line. Phones may follow a word, and without g2p they
    must. The tokens stay as they are, so a trained model can use the new graph."""
    add_text: Path | None = None
    """More sentences for an estimated LM, which show how the new words are used."""
    feature_job: str | None = None
    """K/N: extract only the K-th of N shares of the features, from 1, as one task of a job array. A later
    run without this joins them."""
    speed_copies: Literal["derived", "stored"] | None = field(default=None, kw_only=True)
    """How speed_perturb's copies are had. derived stretches the original's features as they are read, and takes
    no disk. stored computes them from resampled audio, and triples the disk. By default they are derived,
    unless the set has stored ones already."""
    check_disk: bool = field(default=True, kw_only=True)
    """Stop before downloading or extracting what the disk has no room for."""
    g2p: bool | None = field(default=None, kw_only=True)
    """Learn from the lexicon how words are pronounced, and give phones to the words of the transcripts, the LM
    and add_words that it lacks. By default a new lang_phone/ does so if the lexicon has 1,000 words, and an
    existing one goes on as it was made."""
    base_model: Path | None = field(default=None, kw_only=True)
    """An export to adapt. Its tokens, lexicon and LM are kept; new words are spelt, and the word LM is mixed in."""
    lm_weight: float | None = field(default=None, kw_only=True)
    """The share of the word LM beside base_model's, from 0 to 1. By default, the best on the tuning set's text."""
    labelled: Path | None = field(default=None, kw_only=True)
    """What `asrkit label` wrote. It becomes the training set "labelled", whose text stays out of the word LM."""
    open_vocabulary: bool = field(default=False, kw_only=True)
    """Let a model of characters or BPE also spell words that the LM lacks, as often as the tuning set has them."""
    bpe_model: Path | None = field(default=None, kw_only=True)
    """A sentencepiece model to take as it is. Its token set is bpe_N, where N counts its pieces and blank."""
    lm_keeps_held_out: bool = field(default=False, kw_only=True)
    """Leave the tuning and test sets' sentences in the word LM's text, as a closed set of commands needs. By
    default they stay only if they are short, or if the training transcripts repeat a few hundred sentences."""

    def __post_init__(self) -> None:
        if self.stage > self.stop_stage:
            raise AsrkitError(
                f"--stage {self.stage} comes after --stop-stage {self.stop_stage}. Change either."
            )
        if self.lm_weight is not None and not (self.base_model and 0 <= self.lm_weight <= 1):
            raise AsrkitError("lm_weight must be from 0 to 1, and needs base_model.")
        if self.base_model and self.lexicon:
            raise AsrkitError("base_model brings its own lexicon. Give further words as --add-words.")
        if self.base_model and self.bpe_model:
            raise AsrkitError("base_model brings its own tokens. Leave out bpe_model.")
        if self.lm_arpa and self.lm_text:
            raise AsrkitError("lm_arpa and lm_text both give the word LM. Keep one.")
        if any(self.lm_prune[:1]) or list(self.lm_prune) != sorted(self.lm_prune):
            raise AsrkitError("lm_prune must start with 0 and never fall, such as 0,0,1.")
        job, jobs = self.job
        if self.feature_job and not (self.stage == self.stop_stage == 2 and 0 <= job < jobs):
            raise AsrkitError("feature_job must be K/N, from 1/N to N/N, and needs --stage 2 --stop-stage 2.")
        for name in self.tokens or [""]:
            check_token_set(name)

    @property
    def job(self) -> tuple[int, int]:
        """`feature_job`'s K, from 0, and N."""
        found = re.fullmatch(r"(\d+)/(\d+)", self.feature_job or "")
        if not found:
            return 0, 0
        return int(found[1]) - 1, int(found[2])
