"""The settings of train.py that are about speech: the data, the model, the loss and the augmentation."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from asrkit.core.chunk_sizes import LONGEST_CHUNK_MS
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.augmentation.conditions import ConditionConfig, NoiseConfig
from asrkit.data.augmentation.pauses import PauseConfig
from asrkit.data.augmentation.spec_augment import AugmentConfig
from asrkit.data.batching import BatchConfig
from asrkit.models.acoustic import ModelConfig
from asrkit.models.heads.attention_decoder import DecoderConfig
from asrkit.models.heads.registry import HeadConfig
from asrkit.recipe.prepare.config import check_token_set
from asrkit.recipe.train.acceleration import AccelerationConfig
from asrkit.recipe.train.adapting import AdaptConfig
from asrkit.recipe.train.alignment_model import AlignmentConfig
from asrkit.recipe.train.mixing import MixConfig
from asrkit.recipe.train.splicing import SpliceConfig
from asrkit.recipe.train.training_model import ConsistencyConfig


@dataclass(frozen=True)
class SpeechConfig:
    """The settings of the data, the model and the loss. The string under a nested part titles its group in --help."""

    data_dir: Path = Path("data")
    """The folder that prepare.sh made."""
    tokens: str = "phone"
    """The token set, which prepare.sh must have made: phone, char, bpe_N or pretrained."""
    on_the_fly_feats: bool = False
    """Compute features from the audio even where prepare.sh has stored them."""
    device_features: bool | None = None
    """When fbank or MFCC features are computed from audio, mix the noise, compute the features and augment them on
    the training device, not in the loader's workers. If unset, it is on for a GPU and off for a CPU."""
    valid_wer: bool = True
    """Also decode the validation set after each epoch, and report its WER and CER."""
    torchscript: bool = False
    """Train the acoustic model as TorchScript."""
    torchscript_epoch: int | None = bounded(None, 1)
    """From this epoch on, also save the acoustic model as epoch-N-script.pt, for torch.jit.load."""
    size_by_hours: bool = False
    """If an epoch has 900 hours or more, speed-perturbed copies included, give a new Conformer or Transformer
    attention_dim 512 and nhead 8, unless you set another attention_dim."""
    regularization: float | None = bounded(None, 0, 1)
    """The strength, from 0 to 1, at which the plan sets weight decay, frequency masks, splicing, consistency, rooms and
    noise, except those that you set. If unset, it follows from the hours, the parameters and the epochs."""
    acceleration: AccelerationConfig = field(default_factory=AccelerationConfig)
    """Speed and memory."""
    model: ModelConfig = field(default_factory=ModelConfig)
    """Model."""
    decoder: DecoderConfig = field(default_factory=DecoderConfig)
    """Loss."""
    objective: HeadConfig = field(default_factory=HeadConfig)
    """Loss."""
    alignment: AlignmentConfig = field(default_factory=AlignmentConfig)
    """Loss."""
    batching: BatchConfig = field(default_factory=BatchConfig)
    """Batches."""
    augmentation: AugmentConfig = field(default_factory=AugmentConfig)
    """Augmentation."""
    noise: NoiseConfig = field(default_factory=NoiseConfig)
    """Augmentation."""
    pauses: PauseConfig = field(default_factory=PauseConfig)
    """Augmentation."""
    conditions: ConditionConfig = field(default_factory=ConditionConfig)
    """Augmentation."""
    adaptation: AdaptConfig = field(default_factory=AdaptConfig)
    """Starting from another model."""
    splicing: SpliceConfig = field(default_factory=SpliceConfig)
    """Augmentation."""
    consistency: ConsistencyConfig = field(default_factory=ConsistencyConfig)
    """Loss."""
    train_chunks_ms: tuple[int, ...] = bounded((160, 320, 320, 640, 0), 0, LONGEST_CHUNK_MS)
    """Each batch draws one of these chunk sizes, in milliseconds. 0 is the whole utterance."""
    mix: MixConfig = field(default_factory=MixConfig)
    """Batches."""

    def __post_init__(self) -> None:
        check_token_set(self.tokens)
        if self.model.streaming and not self.train_chunks_ms:
            raise AsrkitError("streaming needs train_chunks_ms, such as 320,640,0.")
        if self.torchscript:
            for name in ("compile", "cuda_graphs", "gradient_checkpointing"):
                if getattr(self.acceleration, name):
                    raise AsrkitError(f"torchscript and {name} cannot be combined. Keep one.")
