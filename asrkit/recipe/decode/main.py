"""decode.py: its settings, and the steps from a tuned pipeline to word error rates and reports."""

from __future__ import annotations

import dataclasses
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from asrkit.core.atomic import write_lines
from asrkit.core.devices import choose_device
from asrkit.core.errors import AsrkitError, reported_errors, some, suggestion
from asrkit.core.exp_folder import checkpoint_digest
from asrkit.core.fingerprint import fingerprint
from asrkit.core.flags import parse_settings
from asrkit.core.machine import keep_freed_memory, set_num_threads
from asrkit.core.plugins import load_plugin
from asrkit.core.progress import log_to_terminal
from asrkit.core.settings import bounded, flatten
from asrkit.data.data_dir import DataDir
from asrkit.data.utterances import Utterance
from asrkit.decoding.biasing.phrases import with_phrases
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import DecodeResult
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.decoding.timed.calibration import Calibration
from asrkit.inference.methods import MethodConfig
from asrkit.inference.model import Model
from asrkit.inference.model_parts import Capability
from asrkit.inference.prepared_sets import graph_checksum
from asrkit.inference.transcriber import Transcriber, read_grammar
from asrkit.inference.tuning import CalibrationWords
from asrkit.lang.grammars.grammar import read_list_source
from asrkit.recipe.decode.conditions import ConditionTest, ConditionTestConfig
from asrkit.recipe.decode.initial_model import MixedRun, comparison_lines, mix_with_initial, score_run
from asrkit.recipe.decode.live import decode_live
from asrkit.recipe.decode.open_model import score_normalized, transcribe_utterances
from asrkit.recipe.decode.results import check_results, results_folder, write_clips, write_lattices
from asrkit.recipe.decode.speaker_adaptation import SpeakerAdaptationConfig, SpeakerAdapter
from asrkit.scoring.error_rates import Transcripts, read_transcripts, write_transcripts
from asrkit.scoring.pages import page_lines
from asrkit.scoring.report import Report, draw_bars, table_lines
from asrkit.scoring.runs import differing_settings

_TRANSCRIBER_SETTINGS = ("lm", "lm_scale", "word_penalty", "blank_penalty", "phrase_scale", "beam")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointConfig:
    """Which checkpoint is decoded, and how. decode.py and asrkit export share these settings."""

    epoch: str = "last"
    """A number, last, or best by the validation figure that training watched."""
    avg: int = bounded(1, 1)
    """Average the weights of this many epochs, ending with --epoch."""
    trained_share: float | None = bounded(None, 0, 1)
    """For a run with --init-from: mix this share of the trained weights with the initial ones. By default, the
    smallest that does about as well as any on the tuning set. 0 is the initial model."""
    data_dir: Path | None = None
    """The folder that prepare.sh made. By default, the one that the run was trained on."""
    exp_dir: Path = Path("exp")
    """The folder that train.py made. The results go to its subfolder decode/."""
    decoding: MethodConfig = field(default_factory=MethodConfig)
    """The decoding method."""
    num_threads: int | None = bounded(None, 1, 4096)
    """For the network and the search. By default, one for each core."""

    def set_threads(self) -> None:
        if self.num_threads:
            set_num_threads(self.num_threads)


@dataclass(frozen=True)
class DecodeConfig(CheckpointConfig):
    """Decode the test sets with a trained model, and print a word error rate for each.

    The architecture, the features and the tokens come from the checkpoint. Scales that are not given
    are chosen on the tuning set.
    """

    HELP_GROUPS: ClassVar[dict[str, tuple[str, ...]]] = {
        "Most runs need only these": (
            *("exp_dir", "data_dir", "epoch", "avg", "checkpoint", "model", "test_sets", "method"),
            *("lm", "lm_scale", "beam", "phrases", "cer", "num_threads"),
        )
    }
    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {
        "--phrases": ("phrase_scale",),
        "--model": ("language",),
        "--model none": (
            *("epoch", "avg", "checkpoint", "trained_share"),
            *("write_lattices", "conditions", "confidences", "adapt_to_speakers"),
            *(key for key in flatten(MethodConfig()) if key not in _TRANSCRIBER_SETTINGS),
        ),
    }

    checkpoint: Path | None = None
    """Decode this file, in place of a checkpoint of --exp-dir. The results still go to --exp-dir."""
    model: Path | None = None
    """In place of the run in --exp-dir: an open model's name or folder, or an export. It is scored as asrkit score
    --normalize scores, nothing is tuned, and the results go to exp/open-models/."""
    language: str | None = None
    """The language that --model is held to, and in which numbers are read, such as de."""
    test_sets: tuple[str, ...] = ()
    """The sets to decode. By default, all of the recipe's test sets."""
    cer: bool = False
    """Also print a line for the character error rate, which counts the spaces between words."""
    write_lattices: bool = False
    """Write each utterance's lattice in OpenFst's text form."""
    robustness: ConditionTestConfig = field(default_factory=ConditionTestConfig)
    """Testing in rooms and noise."""
    phrases: Path | None = None
    """Words and phrases to favour, one a line. The lexicon need not have them."""
    confidences: bool = False
    """Calibrate confidences on the tuning set, print their calibration error, and show them in the report."""
    compare_with: Path | None = None
    """A folder of other results to compare these with. By default, those of train.py's --init-from, if any."""
    adaptation: SpeakerAdaptationConfig = field(default_factory=SpeakerAdaptationConfig)
    """Speaker adaptation."""

    def __post_init__(self) -> None:
        if self.adaptation.adapt_to_speakers and (self.decoding.chunk_ms or self.robustness.conditions):
            raise AsrkitError(
                "--adapt-to-speakers cannot be combined with --chunk-ms or --conditions, which measure the "
                "unadapted model. Leave one out."
            )
        if self.confidences and (self.decoding.chunk_ms or self.decoding.prefix_beam):
            raise AsrkitError("confidences need a lattice, which a stream and a prefix search do not make.")
        if self.phrases and self.robustness.conditions:
            raise AsrkitError(
                "--conditions measures the model without phrases. Leave out one of the two flags."
            )
        if self.write_lattices and self.decoding.chunk_ms:
            raise AsrkitError("a stream makes no lattice. Leave out --write-lattices or --chunk-ms.")
        if self.write_lattices and self.decoding.prefix_beam:
            raise AsrkitError(
                "a prefix search makes no lattice. Leave out --write-lattices or --prefix-beam."
            )


@contextmanager
def decode_settings(recipe_dir: Path, argv: Sequence[str] | None = None) -> Iterator[DecodeConfig]:
    """Yield the settings from the recipe's conf/decode.yaml and the flags, in a block that is run as a program.

    Logging goes to the terminal, and an `AsrkitError` ends the program with one line.
    """
    with reported_errors():
        log_to_terminal()
        keep_freed_memory()
        defaults = {"data_dir": recipe_dir / "data", "exp_dir": recipe_dir / "exp"}
        conf = recipe_dir / "conf" / "decode.yaml"
        argv = sys.argv[1:] if argv is None else argv
        config = parse_settings(DecodeConfig, argv, defaults, conf if conf.exists() else None, load_plugin)
        config.set_threads()
        choose_device()  # a GPU that torch cannot use is an error here, and only a warning in `Model.load`
        yield config


class DecodedSet(NamedTuple):
    name: str
    utterances: Sequence[Utterance]
    hyps: dict[str, list[str]]
    """Each utterance's words, by its id."""
    notes: list[str]
    """Lines to print after the WER."""
    results: Mapping[str, DecodeResult] = {}
    confidences: Mapping[str, float] = {}


def _check_set_names(data: DataDir, asked: Sequence[str]) -> None:
    names = data.sets().names
    for name in asked:
        if name not in names:
            raise AsrkitError(
                f'{data.folder} has no set "{name}", only {", ".join(names)}.{suggestion(name, names)}'
            )


def _report_names(name: str) -> list[str]:
    return [
        *(f"{kind}-{name}.txt" for kind in ("ref", "hyp", "errors", "summary")),
        f"report-{name}.html",
        f"audio-{name}",
    ]


def _write_report(
    folder: Path,
    data: DataDir,
    report: Report,
    transcripts: Sequence[Transcripts],
    notes: Sequence[str],
    facts: Mapping[str, Any],
    baseline: Report | None,
    confidences: Mapping[str, float] = {},
) -> None:
    """Write the files of `_report_names`. `transcripts` are the references and the hypotheses."""
    name = report.name
    clips = write_clips(data, report, folder / f"audio-{name}")
    for kind, each in zip(("ref", "hyp"), transcripts):
        write_transcripts(folder / f"{kind}-{name}.txt", each)
    write_lines(folder / f"errors-{name}.txt", report.error_lines())
    write_lines(folder / f"summary-{name}.txt", [*report.summary(), *notes])
    report.system = str(folder)
    # The results of --compare-with are named after their folder.
    differences = differing_settings(folder, Path(baseline.name)) if baseline else []
    page = page_lines(folder, report, baseline, facts, clips, confidences, differences)
    write_lines(folder / f"report-{name}.html", page)


def _read_other_results(folder: Path, name: str, ids: Iterable[str]) -> Transcripts:
    path = folder / f"hyp-{name}.txt"
    hyps = read_transcripts(path)
    if hyps.keys() != set(ids):
        raise AsrkitError(f"{path} has other utterances than {name}. Correct --compare-with.")
    return hyps


def _compare(report: Report, baseline: Report | None, with_rate: bool) -> list[str]:
    """Return the lines that set `report` beside a baseline, which begin with the baseline's rate if `with_rate`."""
    if baseline is None:
        return []
    baseline.by_teacher = report.by_teacher
    rate = [f"{baseline.name}: {report.label()} {baseline.total().rate:.2f}"] if with_rate else []
    return [*rate, baseline.comparison(report, (baseline.name, "this decode"))]


def _result_lines(report: Report, cer: bool, notes: Sequence[str]) -> list[str]:
    return [report.line("WER"), *([report.line("CER")] if cer else []), *notes]


class DecodeJob:
    """The steps of decode.py. Creating it checks the test sets and the output folder, before any slow work."""

    def __init__(self, model: Model, config: DecodeConfig) -> None:
        if config.model:
            raise AsrkitError(
                "this decode.py does not take --model. Call recipe.decode_open_model(config) in it."
            )
        self.model = model
        self.config = config
        self._data = data = model.prepared_sets
        self._checkpoint = {
            "checkpoint": model.name,
            "checkpoint_digest": checkpoint_digest(Path(model.name)),
        }
        self._mix = MixedRun(model, 1.0, None)
        self._calibration: Calibration | None = None
        self.test_sets = config.test_sets or data.sets.test
        suffix = "-adapted" if config.adaptation.adapt_to_speakers else ""
        self.folder = data.folder.with_name(data.folder.name + suffix)

        if data.language.has_own_pieces and (config.confidences or config.adaptation.adapt_to_speakers):
            raise AsrkitError(
                f"{model.name} keeps an open model's pieces, with which --confidences and --adapt-to-speakers do not "
                "work. Leave them out."
            )
        data.check_not_trained_on()
        _check_set_names(data.data, self.test_sets)
        for name in self.test_sets:
            check_results(self.folder, self._result_names(name))
        self._condition_tests = {
            name: ConditionTest(config.robustness, data.data, name)
            for name in self.test_sets
            if config.robustness.conditions
        }
        _log.info(f"writing transcripts and reports to {self.folder}")

    def mix_with_initial(self) -> Model:
        """Mix a fine-tuned model with its initial one, as `asrkit export` does, and return the result."""
        self._mix = mix_with_initial(self.model, self.config.trained_share)
        self.model = self._mix.choose_method()
        self._data = self.model.prepared_sets
        return self.model

    def add_phrases(self, pipeline: Pipeline) -> Pipeline:
        """Return a tuned `pipeline` biased towards `--phrases`, if there are any."""
        phrases = self.config.phrases
        grammar = (
            read_grammar(read_list_source(phrases, "phrases"), self.model.tokenizer) if phrases else None
        )
        if grammar is None:
            return pipeline
        return with_phrases(self.model.tune_phrase_scale(pipeline), grammar, self.model.tokenizer)

    def decode(self, name: str, pipeline: Pipeline) -> DecodedSet:
        """Run the network and the search on the set `name`."""
        data = self._data
        if name not in data.sets.test:
            role = "tuning" if name in data.sets.tuning else "training"
            _log.warning(f"{name} is a {role} set, so its error rate is optimistic")
        if any(scorer.needs_ref for scorer in pipeline.scorers):
            reads = f"{data.language.method_name} reads the references"
            if self.config.adaptation.adapt_to_speakers:
                raise AsrkitError(
                    f"{reads}, which --adapt-to-speakers would then learn. Choose another method."
                )
            _log.info(f"{reads}, so its error rate is a bound on rescoring, not a result")

        utterances = data.utterances([name])
        if chunk_ms := self.config.decoding.chunk_ms:
            hyps, delays = decode_live(data, pipeline, utterances, chunk_ms)
            decoded = DecodedSet(name, utterances, hyps, [delays])
        else:
            decoded = self._decode_whole(name, utterances, pipeline)
        if pipeline.graph.context_graph:  # a listed phrase may come out as the user wrote it
            return decoded._replace(
                hyps={key: data.normalize(" ".join(words)) for key, words in decoded.hyps.items()}
            )
        return decoded

    def _decode_whole(self, name: str, utterances: Sequence[Utterance], pipeline: Pipeline) -> DecodedSet:
        config = self.config
        with_lattice = config.write_lattices or config.confidences
        if config.adaptation.adapt_to_speakers:
            first_pass = [result.words for result in self._data.decode(utterances, pipeline)]
            outputs = SpeakerAdapter(config.adaptation, self._data, pipeline).compute_outputs(
                utterances, first_pass
            )
            results = pipeline.decode_all(outputs, with_lattice)
        elif with_lattice:
            outputs = self._data.compute_outputs(utterances, pipeline)
            results = pipeline.decode_all(outputs, with_lattice)
        else:
            results = self._data.decode(utterances, pipeline)
        ids = [utterance.id for utterance in utterances]
        if unfinished := [key for key, result in zip(ids, results) if not result.complete]:
            _log.warning(
                f"no path reached a final state for {some(unfinished)}; kept the best partial ones. Try a wider --beam."
            )
        hyps = {key: result.words for key, result in zip(ids, results)}
        decoded = DecodedSet(name, utterances, hyps, [], dict(zip(ids, results)))
        if not config.confidences:
            return decoded

        if self._calibration is None:
            without_phrases = dataclasses.replace(
                pipeline, graph=dataclasses.replace(pipeline.graph, context_graph=None)
            )
            self._calibration = self._data.calibrate(without_phrases).calibration
        words = CalibrationWords.of(
            results, outputs, pipeline, self.model.tokenizer, self.model.network.frame_seconds
        )
        confidences = {
            ids[index]: mean for index, mean in words.utterance_confidences(self._calibration).items()
        }
        return decoded._replace(notes=[words.describe(self._calibration)], confidences=confidences)

    def score(self, decoded: DecodedSet, pipeline: Pipeline) -> list[str]:
        """Count the errors, write the transcripts and the reports, and return the %WER line and any notes."""
        name = decoded.name
        refs = {utterance.id: self._data.normalize(utterance.text) for utterance in decoded.utterances}
        report = Report(
            name,
            refs,
            decoded.hyps,
            {each.id: each.speaker for each in decoded.utterances},
            by_teacher=self._data.data.has_teacher_labels([name]),
        )
        notes = list(decoded.notes)
        speakers = {utterance.speaker for utterance in decoded.utterances} - {""}
        if speakers and (shared := speakers & self._data.training_speakers):
            notes.append(
                f"{name}: training has {len(shared):,} of its {len(speakers):,} speaker(s), so new voices will do worse"
            )
        baseline, table = self._compare_with_initial(decoded, pipeline)
        notes += table
        if other := self.config.compare_with:
            baseline = Report(str(other), refs, _read_other_results(other, name, refs), {})
        notes += _compare(report, baseline, with_rate=bool(other))

        folder = self.folder
        settings = self._describe_settings(pipeline)
        with results_folder(folder, settings, self._result_names(name)):
            facts = {"model": self.model.name, **settings}
            transcripts = [refs, decoded.hyps]
            _write_report(
                folder, self._data.data, report, transcripts, notes, facts, baseline, decoded.confidences
            )
            if self.config.write_lattices:
                write_lattices(folder / f"lattices-{name}", decoded.results, pipeline)

        if self.model.tokenizer.normalizer.unspaced == "split":
            _log.info(f"each character counts as a word, so the {report.label()} is the character error rate")
        _log.info(f"{name}: {', '.join(report.rates())}")
        return _result_lines(report, self.config.cer, notes)

    def _compare_with_initial(
        self, decoded: DecodedSet, pipeline: Pipeline
    ) -> tuple[Report | None, list[str]]:
        """Return the initial model's errors, and the table of WERs before and after training."""
        config = self.config
        mix = self._mix
        is_helped = config.phrases or config.adaptation.adapt_to_speakers
        if not mix.initial or is_helped or any(scorer.needs_ref for scorer in pipeline.scorers):
            return None, []
        after = score_run(mix.model, decoded.name, decoded.utterances)
        is_initial = mix.initial.can_mix and not mix.share
        before = after if is_initial else mix.initial.score([decoded.name])
        title = f"{decoded.name}, {self._data.data.rate_name([decoded.name])}"
        baseline = None if is_initial else before.get(lm=pipeline.has_lm)
        return baseline, list(comparison_lines(title, before, after))

    def test_conditions(self, name: str, pipeline: Pipeline) -> list[str]:
        """Decode the set again in each room, noise and channel of `--conditions`. Write and return the table."""
        test = self._condition_tests[name]
        reports = test.run(self._data, pipeline)
        title = f"{name}, {len(test.utterances):,} utterances"
        lines = [title, "", *table_lines(reports)]
        with results_folder(self.folder, self._describe_settings(pipeline), self._result_names(name)):
            write_lines(self.folder / f"conditions-{name}.md", lines)
            draw_bars(self.folder / f"conditions-{name}.png", title, reports)
        return lines

    def _result_names(self, name: str) -> list[str]:
        """Return the files and folders that are written for a set."""
        names = _report_names(name)
        if self.config.write_lattices:
            names.append(f"lattices-{name}")
        if self.config.robustness.conditions:
            names += [f"conditions-{name}.md", f"conditions-{name}.png"]
        return names

    def _describe_settings(self, pipeline: Pipeline) -> dict[str, Any]:
        """Return the contents of settings.json. Its "version" is a digest of everything that decides the words."""
        scales = pipeline.scales
        inputs = {
            "system": self._data.fingerprint(pipeline),
            "scales": {name: float(scales[name]) for name in sorted(scales)},
        }
        if phrases := pipeline.graph.context_graph:
            inputs["phrases"] = graph_checksum(phrases.arcs, phrases.words)
        if self.config.adaptation.adapt_to_speakers:
            inputs["adaptation"] = flatten(self.config.adaptation)
        method = self._data.language.method_name
        own = {key: value for key, value in flatten(self.config).items() if key not in ("model", "language")}
        if self._mix.initial:
            own["trained_share"] = self._mix.share
        return own | scales | self._checkpoint | {"method": method, "version": fingerprint(**inputs)}


def decode_open_model(config: DecodeConfig) -> None:
    """Transcribe and score each test set with `config.model`. The transcripts are kept as they were written."""
    assert config.model and config.data_dir
    data = DataDir(config.data_dir)
    test_sets = config.test_sets or data.sets().test
    _check_set_names(data, test_sets)
    folder = config.exp_dir / "open-models" / config.model.name
    check_results(folder, [file for name in test_sets for file in _report_names(name)])
    given = {key: value for key, value in flatten(config.decoding).items() if key in _TRANSCRIBER_SETTINGS}
    if given["beam"] == SearchConfig.beam:
        given["beam"] = None
    is_searched = config.phrases or any(value is not None for value in given.values())
    needs: list[Capability] = ["frame scores"] if is_searched else []
    model = Model.load(config.model, language=config.language, needs=["transcription", *needs])
    transcriber = Transcriber(model, vad=False, **given)
    settings = given | {
        "model": model.name,
        "language": config.language,
        "phrases": config.phrases and str(config.phrases),
    }
    files = sorted(config.model.iterdir()) if config.model.is_dir() else []
    changed = {path.name: path.stat().st_mtime_ns for path in files}
    settings["version"] = fingerprint(
        settings=settings, files=changed, lm=config.decoding.lm, phrases=config.phrases
    )
    _log.info(f"writing transcripts and reports to {folder}")

    for name in test_sets:
        utterances = data.utterances([name], with_audio=True)
        refs = {each.id: each.text.split() for each in utterances}
        baseline = None
        if other := config.compare_with:
            hyps = _read_other_results(other, name, refs)
            baseline = score_normalized(
                str(other), utterances, [" ".join(hyps[key]) for key in refs], config.language
            )
        texts = transcribe_utterances(transcriber, utterances, config.phrases)
        report = score_normalized(name, utterances, texts, config.language)
        report.by_teacher = data.has_teacher_labels([name])
        notes = [
            f"{name}: scored as with --normalize. An open model may have heard this speech, so its results stand apart "
            "from those of models trained from scratch"
        ]
        notes += _compare(report, baseline, with_rate=True)
        with results_folder(folder, settings, _report_names(name)):
            transcripts = [refs, dict(zip(refs, map(str.split, texts)))]
            _write_report(folder, data, report, transcripts, notes, settings, baseline)
        print(*_result_lines(report, config.cer, notes), sep="\n", flush=True)


def decode(config: DecodeConfig) -> None:
    """Decode and score each test set. egs/librispeech/decode.py writes these steps out, with comments."""
    if config.model:
        decode_open_model(config)
        return
    model = Model.load(
        config.checkpoint or config.exp_dir,
        epoch=config.epoch,
        avg=config.avg,
        data_dir=config.data_dir,
        exp_dir=config.exp_dir,
        decoding=config.decoding,
    )
    job = DecodeJob(model, config)
    model = job.mix_with_initial()
    pipeline = job.add_phrases(model.tune(model.build_pipeline()))
    for name in job.test_sets:
        print(*job.score(job.decode(name, pipeline), pipeline), sep="\n", flush=True)
        if config.robustness.conditions:
            print(*job.test_conditions(name, pipeline), sep="\n", flush=True)


def decode_main(recipe_dir: Path, argv: Sequence[str] | None = None) -> None:
    """Run decode.py for the recipe in `recipe_dir`, whose `conf/decode.yaml` is the default `--conf`."""
    with decode_settings(recipe_dir, argv) as config:
        decode(config)
