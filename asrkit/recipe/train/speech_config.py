"""The settings of training that concern speech."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from asrkit.core.chunk_sizes import LONGEST_CHUNK_MS
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import Given, bounded, build_settings, flatten, restore_settings
from asrkit.data.batches.augmentation import AugmentConfig
from asrkit.data.batches.batching import BatchConfig
from asrkit.data.batches.noise import NoiseConfig
from asrkit.data.batches.pauses import PauseConfig
from asrkit.data.conditions.simulator import ConditionConfig
from asrkit.models.acoustic import ModelConfig
from asrkit.models.heads.attention_decoder import DecoderConfig
from asrkit.models.heads.registry import HeadConfig
from asrkit.recipe.prepare.config import check_token_set
from asrkit.recipe.train.acceleration.choices import AccelerationConfig
from asrkit.recipe.train.adapting import AdaptConfig
from asrkit.recipe.train.alignment_model import AlignmentConfig
from asrkit.recipe.train.consistency import ConsistencyConfig
from asrkit.recipe.train.defaults import REVISION, with_defaults
from asrkit.recipe.train.distillation.teacher import TeacherConfig
from asrkit.recipe.train.mixing import MixConfig
from asrkit.recipe.train.planning.requirements import check_requirements
from asrkit.recipe.train.splicing import SpliceConfig
from asrkit.training import RunConfig


@dataclass(frozen=True)
class SpeechConfig:
    data_dir: Path = Path("data")
    """What prepare.sh made."""
    tokens: str = "phone"
    """The token set, which prepare.sh must have made: phone, char or bpe_N."""
    on_the_fly_feats: bool = False
    """Compute features from the audio even where prepare.sh has stored them."""
    device_features: bool | None = None
    """Where fbank or MFCC features come from audio, mix the noise, compute them and augment them a batch at a
    time on the device that trains, not in the loader's workers. By default on a GPU, and not on the CPU."""
    valid_wer: bool = True
    """Also recognise the validation set after each epoch, for its WER and CER."""
    torchscript: bool = False
    """Train the acoustic model as TorchScript."""
    torchscript_epoch: int | None = bounded(None, 1)
    """From this epoch on, also save the acoustic model as epoch-N-script.pt, for torch.jit.load."""
    size_by_hours: bool = False
    """Where an epoch has 900 hours, speed copies included, give a new Conformer or Transformer attention_dim 512 and
    nhead 8, unless either is set."""
    acceleration: AccelerationConfig = field(default_factory=AccelerationConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    decoder: DecoderConfig = field(default_factory=DecoderConfig)
    objective: HeadConfig = field(default_factory=HeadConfig)
    alignment: AlignmentConfig = field(default_factory=AlignmentConfig)
    batching: BatchConfig = field(default_factory=BatchConfig)
    augmentation: AugmentConfig = field(default_factory=AugmentConfig)
    noise: NoiseConfig = field(default_factory=NoiseConfig)
    pauses: PauseConfig = field(default_factory=PauseConfig)
    conditions: ConditionConfig = field(default_factory=ConditionConfig)
    adaptation: AdaptConfig = field(default_factory=AdaptConfig)
    distillation: TeacherConfig = field(default_factory=TeacherConfig)
    splicing: SpliceConfig = field(default_factory=SpliceConfig)
    consistency: ConsistencyConfig = field(default_factory=ConsistencyConfig)
    train_chunks_ms: tuple[int, ...] = bounded((160, 320, 320, 640, 0), 0, LONGEST_CHUNK_MS)
    """With streaming, each batch draws one of these sizes of chunk. 0 is the whole utterance."""
    mix: MixConfig = field(default_factory=MixConfig)

    def __post_init__(self) -> None:
        check_token_set(self.tokens)
        if self.distillation.teacher and self.augmentation.augment and self.augmentation.time_warp_frames:
            raise AsrkitError("time warping moves frames away from the teacher's. Give --time-warp-frames 0.")
        if self.distillation.teacher and self.augmentation.augment and self.pauses.pause_prob:
            raise AsrkitError("pauses move frames away from the teacher's. Give --pause-prob 0.")
        if self.model.streaming and not self.train_chunks_ms:
            raise AsrkitError("streaming needs train_chunks_ms, such as 320,640,0.")
        if self.torchscript:
            for name in ("compile", "cuda_graphs", "gradient_checkpointing"):
                if getattr(self.acceleration, name):
                    raise AsrkitError(f"torchscript and {name} cannot be combined. Keep one.")


@dataclass(frozen=True)
class TrainConfig(RunConfig):
    """Train an acoustic model. Run it with torchrun or with python; the same command continues the run."""

    speech: SpeechConfig = field(default_factory=SpeechConfig)
    defaults_revision: int = bounded(REVISION, 1, REVISION)
    """A record of the defaults under which the run began. It keeps their model, batches and schedule."""
    kept_flags: tuple[str, ...] = ()
    """A record of the settings that were given as flags. They hold in later starts until they are given anew."""
    hours: float | None = bounded(None, 0, 100_000, above=True)
    """For --dry-run: plan for so many hours of speech, in utterances like LibriSpeech's, and read no data."""
    hours_get_copies: bool = False
    """Add speed copies to those hours. The default is speed_perturb in the recipe's conf/prepare.yaml."""

    def __post_init__(self) -> None:
        if self.hours and not self.planning.dry_run:
            raise AsrkitError("--hours is for --dry-run. A run trains on all that prepare.sh has made.")

    @staticmethod
    def completed(given: Mapping[str, Given]) -> dict[str, Given]:
        completed = with_defaults(given)
        if "defaults_revision" not in given:  # a run's hparams.yml has every setting
            config = build_settings(TrainConfig, completed)
            settings = flatten(config) | {"schedule": config.trainer.optimization.course}
            check_requirements(settings, flatten(restore_settings(TrainConfig, {}, "")), given)
        return completed
