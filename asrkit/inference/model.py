"""`Model`: a trained model, wherever it is stored and whatever runs it."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrkit.core.errors import AsrkitError
from asrkit.data.features import FeatureConfig
from asrkit.decoding.biasing.phrases import DEFAULT_PHRASE_SCALE
from asrkit.decoding.pipeline import Pipeline, build_search
from asrkit.inference.exported import ONNX_FILES, is_open_export, load_export
from asrkit.inference.locating import (
    ModelLocation,
    OneLanguageError,
    choose_checkpoint,
    locate_model,
    open_family,
)
from asrkit.inference.model_parts import Capability, Language, Network
from asrkit.inference.scorers import ScorerContext, build_scorers
from asrkit.lang.lexicon.tokenizer import Tokenizer

if TYPE_CHECKING:
    from asrkit.inference.methods import MethodConfig
    from asrkit.inference.prepared_sets import PreparedSets

_REFUSALS: dict[Capability, str] = {
    "transcription": "cannot transcribe. Give another model.",
    "frame scores": "has no frame scores for asrkit's search, so it takes no LM, scale, beam, phrases or grammar. "
    "Leave those out, or give another model.",
    "alignment": "has no CTC layer, which alignment and grammars need. Give another model.",
    "streaming": "cannot stream. Leave out --chunk-ms, or train a convnet, Zipformer or Conformer with --streaming.",
    "training": "cannot be trained further. Give another model.",
}


@dataclass(frozen=True, eq=False)
class Model:
    """A network with its features and tokens, and a language: the lexicon, graph, LMs and decoding settings.

    What a model can do is listed in `capabilities`. A command calls `require` for those that it needs, and never
    asks what kind of model it has. `Transcriber` runs a model on recordings.
    """

    network: Network
    language: Language

    @classmethod
    def load(
        cls,
        name: str | os.PathLike[str],
        *,
        epoch: int | str | None = None,
        avg: int = 1,
        data_dir: Path | None = None,
        exp_dir: Path | None = None,
        decoding: MethodConfig | None = None,
        runtime: str = "torch",
        language: str | None = None,
        device: Any = None,
        needs: Sequence[Capability] = (),
    ) -> Model:
        """Return the model in an export, an exp/ folder or a checkpoint, or a Hugging Face model by name or folder.

        Args:
            epoch: for an exp/ folder: a number, "best" or "last", the default.
            avg: for an exp/ folder: average the weights of this many epochs, ending with `epoch`.
            data_dir: for an exp/ folder or a checkpoint: the data that it was trained on, if that has moved.
            exp_dir: for an exp/ folder or a checkpoint: the folder in whose decode/ results and caches go. By default
                the run's own, or the user's cache folder if the checkpoint was copied out of its run.
            decoding: for an exp/ folder or a checkpoint: the method, its scorers and any fixed scales.
            runtime: "torch", or for an export "onnx" or "onnx-int8", which import no torch.
            language: for a Hugging Face model with a vocabulary for each language, such as "spa".
            device: where torch runs an asrkit model. By default a GPU, if there is one.
            needs: capabilities. A model that lacks one is refused, if possible before its weights are read.
        """
        location = _locate(
            name if isinstance(name, str | Path) else Path(name), expects_run=decoding is not None
        )
        kind = location.kind
        if runtime != "torch" and not (kind == "export" and runtime in ONNX_FILES):
            raise AsrkitError(
                f"runtime must be torch, or for an export {' or '.join(ONNX_FILES)}, not {runtime}."
            )
        chooses_epoch = epoch is not None and (kind, epoch) != ("checkpoint", "last")
        if kind != "run" and (chooses_epoch or avg != 1):
            raise AsrkitError(f"epoch and avg apply to an exp/ folder, and {name} is none. Leave them out.")
        if kind not in ("run", "checkpoint") and (data_dir or decoding):
            raise AsrkitError(
                f"prepared data applies to an exp/ folder or a checkpoint, and {name} is neither. Give one of those."
            )
        is_open = is_open_export(location)
        if language and not (kind == "huggingface" or is_open):
            raise OneLanguageError(
                f"language applies to a Hugging Face model, and {name} is none. Leave it out."
            )

        loaded: Language
        if is_open:
            from asrkit.inference.open_exports import load_open_export  # it imports the families

            loaded = load_open_export(location.path, runtime, language)
        elif kind == "export":
            loaded = load_export(location.path, runtime, device)
        elif kind == "huggingface":
            loaded = Language(open_family(location, language))
        else:
            from asrkit.inference.methods import load_run  # importing torch takes seconds

            path = location.path
            if kind == "run":
                exp_dir = exp_dir or path
                path = choose_checkpoint(path, "last" if epoch is None else str(epoch))
            loaded = load_run(path, avg, data_dir, exp_dir, decoding, device)
        model = cls(loaded.network, loaded)
        model.require(*needs)
        model.network.load_weights()
        if "training" not in needs:
            model.network.prepare_inference()
        model.require(*needs)  # only the weights show whether an output layer was trained
        return model

    @property
    def name(self) -> str:
        return self.network.name

    @property
    def features(self) -> FeatureConfig:
        return self.network.features

    @property
    def tokens(self) -> Sequence[str]:
        return self.network.tokens

    @property
    def tokenizer(self) -> Tokenizer:
        return self.language.tokenizer

    @property
    def capabilities(self) -> frozenset[Capability]:
        """Some of "transcription", "frame scores", "alignment", "streaming" and "training"."""
        return self.network.capabilities

    def require(self, *capabilities: Capability) -> None:
        """Raise an `AsrkitError` that says why, if the model lacks one of `capabilities`."""
        for capability in capabilities:
            if capability not in self.capabilities:
                raise AsrkitError(
                    self.network.reasons.get(capability) or f"{self.name} {_REFUSALS[capability]}"
                )

    def weights_checksum(self) -> str:
        """Return a digest of a sample of the weights, for a model with the capability "training"."""
        from asrkit.core.checkpoint import sample_checksum  # it imports torch

        return sample_checksum(self.network.weights)

    def build_pipeline(self) -> Pipeline:
        """Return the graph, the search and the scorers, with the scales that are stored or were given."""
        self.require("frame scores")
        language = self.language
        config = language.decoding
        context = ScorerContext(
            self, language.graph, language.folder, language.load_larger_lm, language.load_neural_lm
        )
        return language.make_pipeline(
            graph=language.graph,
            config=config.search,
            given_scales=config.scales,
            scorers=build_scorers(config.scorers, context),
            num_paths=config.num_paths,
            prefix_beam=config.prefix_beam,
            token_lm=self.network.token_lm if config.prefix_beam else None,
            search=build_search(config.head_search, self.network.head_weights()),
            fitted_calibration=config.calibration,
        )

    @cached_property
    def prepared_sets(self) -> PreparedSets:
        """The data that the model was trained on. Only an exp/ folder or a checkpoint has it."""
        from asrkit.inference.prepared_sets import PreparedSets

        return PreparedSets(self.language)

    def tune(self, pipeline: Pipeline) -> Pipeline:
        """Return `pipeline` with every scale that was not given chosen on the tuning set, if the model has one.

        The first call decodes that set many times. The result is cached under exp/decode/.
        """
        return self.prepared_sets.tune(pipeline) if self.language.is_tunable else pipeline

    def tune_phrase_scale(self, pipeline: Pipeline) -> Pipeline:
        """Return a tuned `pipeline` with the bonus for listed phrases too, which is chosen and cached likewise."""
        if "phrase_scale" in pipeline.given_scales:
            return pipeline
        scale = (
            self.prepared_sets.tune_phrase_scale(pipeline)
            if self.language.is_tunable
            else DEFAULT_PHRASE_SCALE
        )
        return pipeline.with_scales({"phrase_scale": scale})


def _locate(name: str | Path, expects_run: bool) -> ModelLocation:
    location = locate_model(name)
    if expects_run and Path(name).suffix != ".pt" and not (location and location.path.exists()):
        # Choosing its checkpoint then says that it has none.
        return ModelLocation("run", Path(name), str(name))
    if location is None:
        advice = "check the path"
    elif (
        location.kind == "checkpoint"
        and location.path.suffix != ".pt"
        and not zipfile.is_zipfile(location.path)
    ):
        advice = "asrkit reads no other toolkit's files, so give one of those"
    else:
        return location
    raise AsrkitError(
        f"{name} is no export, no checkpoint, no exp/ folder with a trained epoch and no Hugging Face model: {advice}."
    )
