"""decode.py: from a checkpoint to a word error rate."""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from asrkit.core.atomic import write_json
from asrkit.core.checkpoint import load_averaged, load_checkpoint
from asrkit.core.errors import AsrkitError, reported_errors, some, suggestion
from asrkit.core.flags import parse_settings
from asrkit.core.machine import keep_freed_memory
from asrkit.core.progress import log_to_terminal, progress
from asrkit.core.settings import bounded, flatten
from asrkit.data.batching import BatchConfig
from asrkit.decoding import scoring
from asrkit.decoding.search import Scales, SearchConfig
from asrkit.decoding.tuning import tune_scales
from asrkit.models.encoders import load_plugin
from asrkit.recipe.data_dir import DataDir
from asrkit.recipe.methods import Decoder
from asrkit.recipe.trained_model import TrainedModel
from asrkit.training.experiment import Experiment

_MOST_TUNING_FRAMES = 100_000
"""A larger tuning set is thinned out evenly to about this many output frames, some 70 minutes."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DecodeConfig:
    """Decode the test sets with a trained model, and print a word error rate for each.

    The architecture, the features and the tokens come from the checkpoint. Scales that are not given
    are chosen on the tuning set.
    """

    epoch: str = "last"
    """A number, best (by validation loss) or last."""
    avg: int = bounded(1, 1)
    """Average the weights of this many epochs, ending with that one."""
    method: Literal["1best", "ctc-decoding"] = "1best"
    """1best searches H∘L∘G. ctc-decoding uses no word LM."""
    test_sets: tuple[str, ...] = ()
    """By default, all of the recipe's."""
    cer: bool = False
    """Also print the character error rate, which counts the spaces between words."""
    data_dir: Path = Path("data")
    """What prepare.sh made."""
    exp_dir: Path = Path("exp")
    """What train.py made. The results go to decode/ in there."""
    lm_scale: float | None = bounded(None, 0)
    """The factor on the LM's log probabilities."""
    blank_penalty: float | None = None
    """Taken from blank's log probability on every frame."""
    word_penalty: float | None = None
    """Taken from a path's score for every word."""
    max_duration: float = bounded(200.0, 0, above=True)
    """Seconds of audio in a batch."""
    batch_size: int | None = bounded(None, 1)
    """Utterances in a batch, in place of max_duration."""
    search: SearchConfig = field(default_factory=SearchConfig)


def _checkpoints(config: DecodeConfig) -> list[Path]:
    experiment, wanted = Experiment(config.exp_dir), config.epoch.lower()
    if wanted.isdecimal():
        last = experiment.trained_epoch(int(wanted))
    elif wanted == "best":
        last = experiment.best_path if experiment.best_path.is_file() else experiment.trained_epoch(0)
    elif wanted == "last":
        last = experiment.newest() or experiment.trained_epoch(0)
    else:
        raise AsrkitError(f'--epoch must be a number, best or last, not "{config.epoch}".')
    if config.avg == 1:
        return [last]
    stands = load_checkpoint(last)["progress"]
    epoch = stands["epoch"] - (stands["position"] == 0)
    if config.avg > epoch:
        raise AsrkitError(
            f"--avg {config.avg} reaches back before epoch 1. Ending at epoch {epoch}, it can be at most that."
        )
    return [*map(experiment.trained_epoch, range(epoch - config.avg + 1, epoch)), last]


class _Evaluation:
    """Some sets with the network's outputs for them, which are computed once for all scales."""

    def __init__(self, names: Sequence[str], data: DataDir, decoder: Decoder, config: DecodeConfig) -> None:
        utterances, self.decoder = data.utterances(names), decoder
        batching = BatchConfig(None if config.batch_size else config.max_duration, config.batch_size)
        self.outputs: list[np.ndarray] = decoder.model.outputs(utterances, batching)
        self.references = {utterance.id: decoder.normalizer(utterance.text) for utterance in utterances}

    def thin_out(self, most_frames: int) -> None:
        every = -(-sum(map(len, self.outputs)) // most_frames)
        self.outputs, self.references = self.outputs[::every], dict(list(self.references.items())[::every])

    def hypotheses(self, scales: Scales) -> tuple[dict[str, list[str]], list[str]]:
        """Return the words by id, and the ids for which the search reached no final state."""
        found = dict(zip(self.references, self.decoder.search(self.outputs, scales)))
        return {key: each.words for key, each in found.items()}, [
            key for key, each in found.items() if not each.complete
        ]


def _choose_scales(config: DecodeConfig, data: DataDir, decoder: Decoder) -> Scales:
    given = {name: value for name in Scales._fields if (value := getattr(config, name)) is not None}
    scales, free = Scales(**given), [name for name in decoder.tunable if name not in given]
    if not free:
        return scales
    names = data.sets().tuning
    tuning = _Evaluation(names, data, decoder, config)
    tuning.thin_out(_MOST_TUNING_FRAMES)
    counts = {}
    with progress(None, "tuning", unit="searches") as bar:

        def errors_with(candidate: Scales) -> int:
            counts[candidate] = scoring.count_errors(tuning.references, tuning.hypotheses(candidate)[0])
            bar.update()
            return counts[candidate].errors

        scales = tune_scales(errors_with, scales, free)
    flags = " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in scales._asdict().items())
    _log.info(
        f"chose {flags} on {', '.join(names)} ({counts[scales].errors} errors in {counts[scales].words} words)"
    )
    return scales


def decode(config: DecodeConfig) -> None:
    paths, data = _checkpoints(config), DataDir(config.data_dir)
    sets = data.sets()
    for name in config.test_sets:
        if name not in sets.names:
            raise AsrkitError(
                f'{data.folder} has no set "{name}", only {", ".join(sets.names)}.{suggestion(name, sets.names)}'
            )
    model = TrainedModel(load_averaged(paths), str(paths[-1]))
    model.check_features(data.feature_config(), data.feature_settings_path)
    decoder = Decoder(model, data.lang_folder(model.token_set), config.method, config.search)
    scales = _choose_scales(config, data, decoder)
    folder = (
        config.exp_dir
        / "decode"
        / f"{paths[-1].stem}{f'-avg-{config.avg}' * (config.avg > 1)}-{config.method}"
    )
    write_json(folder / "settings.json", flatten(config) | scales._asdict())
    _log.info(f"writing transcripts and errors to {folder}")
    for name in config.test_sets or sets.test:
        if name not in sets.test:
            _log.warning(
                f"{name} is a {'tuning' if name in sets.tuning else 'training'} set, so its rate is optimistic"
            )
        test = _Evaluation([name], data, decoder, config)
        hypotheses, partial = test.hypotheses(scales)
        if partial:
            _log.warning(
                f"no path reached a final state for {some(partial)}; kept the best partial ones. Try a wider --beam."
            )
        scoring.write_transcripts(folder / f"ref-{name}.txt", test.references)
        scoring.write_transcripts(folder / f"hyp-{name}.txt", hypotheses)
        scoring.write_errors(folder / f"errors-{name}.txt", test.references, hypotheses, name)
        print(scoring.count_errors(test.references, hypotheses).line(name), flush=True)
        if config.cer:
            print(
                scoring.count_errors(*map(scoring.by_character, (test.references, hypotheses))).line(
                    name, "CER"
                )
            )


def decode_main(recipe_dir: Path, argv: Sequence[str] | None = None) -> None:
    """Run decode.py for the recipe in `recipe_dir`, whose `conf/decode.yaml` is the default `--conf`."""
    with reported_errors():
        log_to_terminal()
        keep_freed_memory()
        defaults = {"data_dir": recipe_dir / "data", "exp_dir": recipe_dir / "exp"}
        conf = recipe_dir / "conf" / "decode.yaml"
        argv = sys.argv[1:] if argv is None else argv
        decode(parse_settings(DecodeConfig, argv, defaults, conf if conf.exists() else None, load_plugin))
