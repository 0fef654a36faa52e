"""CTC models from the Hugging Face hub, or from a folder in its layout."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asrkit.core.errors import AsrkitError
from asrkit.data.features import resample
from asrkit.decoding.foreign import TokenTable
from asrkit.models.encoders.huggingface import import_transformers

_SHORTEST = 0.1
"""Seconds; less is padded, since convolutions need some input."""


def is_hub_name(name: str, path: Path) -> bool:
    """Tell OWNER/NAME from a mistyped file. `path` is where it would lie if it were one."""
    return (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and path.suffix != ".pt" and not path.parent.exists()
    )


def load_pretrained(name: str, not_found: str) -> tuple[Any, Any, Any]:
    """Return the model, its feature extractor and its tokenizer, which is None if the output layer is untrained.

    `not_found` says what else `name` could have been, and is not.
    """
    hf = import_transformers(f"{not_found}. If it names a Hugging Face model")
    safely = {"trust_remote_code": False}
    try:
        model, report = hf.AutoModelForCTC.from_pretrained(
            name, weights_only=True, output_loading_info=True, dtype=torch.float32, **safely
        )
        extractor = hf.AutoFeatureExtractor.from_pretrained(name, **safely)
        has_head = not any("head" in key for key in report["missing_keys"])
        return model, extractor, hf.AutoTokenizer.from_pretrained(name, **safely) if has_head else None
    except (OSError, ValueError, TypeError) as error:
        raise AsrkitError(
            f"{not_found}, and Hugging Face's library cannot load it: {str(error).strip().splitlines()[0]}"
        ) from None


class PretrainedModel:
    def __init__(self, name: str) -> None:
        model, self._extractor, tokenizer = load_pretrained(name, f"{name} is no export or exp/ folder")
        if tokenizer is None:
            raise AsrkitError(f"{name} has no trained output layer. Fine-tune it with train.py --init-from.")
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._model, self.sampling_rate = model.to(self._device).eval(), self._extractor.sampling_rate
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
