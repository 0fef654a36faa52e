"""CTC models from the Hugging Face hub, or from a folder in its layout."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import torch

from asrkit.core.errors import AsrkitError
from asrkit.data.features import resample
from asrkit.decoding.foreign import TokenTable
from asrkit.models.huggingface import import_transformers

_SHORTEST = 0.1
"""Seconds; less is padded, since convolutions need some input."""


def is_hub_name(name: str, path: Path) -> bool:
    """Tell OWNER/NAME from a mistyped file. `path` is where it would lie if it were one."""
    return (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and path.suffix != ".pt" and not path.parent.exists()
    )


class PretrainedModel:
    def __init__(self, name: str) -> None:
        transformers = import_transformers(
            f"{name} is no export or exp/ folder. If it names a Hugging Face model"
        )
        try:
            model, report = transformers.AutoModelForCTC.from_pretrained(
                name, trust_remote_code=False, weights_only=True, output_loading_info=True
            )
            self._extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if any("head" in key for key in report["missing_keys"]):
                raise ValueError("it has no trained output layer")
        except (OSError, ValueError, TypeError) as error:
            raise AsrkitError(
                f"{name} is neither an export, nor an exp/ folder, nor a CTC model that Hugging Face's library can "
                f"load: {str(error).strip().splitlines()[0]}"
            ) from None
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._model, self.sampling_rate = model.float().to(self._device).eval(), self._extractor.sampling_rate
        short, long = (
            self(np.zeros(round(s * self.sampling_rate), np.float32), self.sampling_rate)
            for s in (0.32, 0.96)
        )
        self.frame_seconds = 0.64 / (len(long) - len(short))
        names = {index: token for token, index in tokenizer.get_vocab().items()}
        tokens = [names.get(column, f"<{column}>") for column in range(short.shape[1])]
        separator = getattr(tokenizer, "word_delimiter_token", None)
        self.table = TokenTable(
            tokens, model.config.pad_token_id, str(separator) if str(separator) in tokens else None
        )

    @torch.inference_mode()
    def __call__(self, samples: np.ndarray, rate: int) -> np.ndarray:
        """Return [frames, tokens] log probabilities, in the model's own order."""
        samples = resample(samples, rate, self.sampling_rate)
        samples = np.pad(samples, (0, max(0, round(_SHORTEST * self.sampling_rate) - len(samples))))
        inputs = self._extractor(samples, sampling_rate=self.sampling_rate, return_tensors="pt").to(
            self._device
        )
        return self._model(**inputs).logits[0].log_softmax(1).cpu().numpy()
