"""The tables of docs/results.md. Each function runs its commands, and yields them and their figures as Markdown."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tools.results.running import Output, Runner

_PREPARE = (
    "egs/librispeech/prepare.sh --size mini --download-dir inputs --speed-copies stored"
    " --lexicon inputs/cmudict.dict --lm-text inputs/novels.txt"
)
_DATA = f"{_PREPARE} --data-dir data"
_VOCABULARY_DATA = f"{_PREPARE} --data-dir data-vocab --add-words inputs/librispeech-vocab.txt"
_ONE_CORE = "--world-size 1 --num-threads 1"
_KEPT = "egs/librispeech/results/mini_small.pt"
_KEPT_LM = "egs/librispeech/results/novels_lm.pt"
_TRAIN_LM = (
    "egs/lm/train.py --text inputs/novels.txt --lang-dir data/lang_phone --width 192 --batch-size 64"
    " --data-dir lm-data --exp-dir lm"
)
_KEPT_RUN = ("small", "--num-epochs 2")
_SHORT_RUNS = (
    _KEPT_RUN,
    ("small", "--num-epochs 2 --loss ctc"),
    ("small_transducer", "--num-epochs 2"),
    ("conformer_mmi_small", "--num-epochs 2"),
)


def _code(*commands: str) -> list[str]:
    return ["```bash", *commands, "```", ""]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _find(pattern: str, output: Output) -> re.Match[str]:
    match = re.search(pattern, output.text)
    assert match, f"no {pattern} in:\n{output.text}"
    return match


def _rates(decoded: Output) -> tuple[str, str]:
    """Return the WER with its interval, and the CER."""
    match = _find(r": WER ([\d.]+) \(95% interval ([\d.]+) to ([\d.]+).*?CER ([\d.]+)", decoded)
    return f"{match[1]} ({match[2]} to {match[3]})", match[4]


def _cost(trained: Output) -> tuple[str, str]:
    """Return the model's size, and the CPU minutes of its training."""
    parameters = int(_find(r"([\d,]+) parameters", trained)[1].replace(",", ""))
    return f"{parameters / 1e6:.2f} M", f"{trained.cpu_seconds / 60:.1f}"


def _processor() -> str:
    """Return the CPU's name. A virtual machine's is vague, so its family and model follow."""
    fields = dict(re.findall(r"(?m)^(.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
    numbers = ", ".join(f"{key} {fields[key]}" for key in ("cpu family", "model") if key in fields)
    return f"{fields.get('model name', 'an unnamed CPU')} ({numbers})"


def _exp_dir(name: str, flags: str) -> str:
    return re.sub(r"\W+", "-", f"{name} {flags}")


def _short_run(name: str, flags: str, exp: str) -> tuple[str, str]:
    """Return the commands that train and decode."""
    folders = f"--data-dir data --exp-dir {exp}"
    conf = f"egs/librispeech/conf/{name}.yaml"
    return (
        f"egs/librispeech/train.py --conf {conf} {flags} {_ONE_CORE} --valid-wer false {folders}",
        f"egs/librispeech/decode.py {folders}",
    )


def _set_up(run: Runner, train: bool) -> tuple[list[str], str]:
    """Prepare the data and, with `train`, make the kept model anew. Return those commands, and one that decodes."""
    commands, checkpoint = [_DATA], _KEPT
    if train:
        exp = _exp_dir(*_KEPT_RUN)
        commands.append(_short_run(*_KEPT_RUN, exp)[0])
        checkpoint = f"{exp}/last.pt"
    run.inputs.fetch_language()
    for command in commands:
        run(command)
    return commands, f"egs/librispeech/decode.py --checkpoint {checkpoint} --exp-dir kept"


def decoding(run: Runner, train: bool) -> Iterator[str]:
    commands, decode = _set_up(run, train)
    commands += [_VOCABULARY_DATA, _TRAIN_LM] if train else [_VOCABULARY_DATA]
    for command in commands:
        run(command)
    yield from _code(*commands, f"{decode} --data-dir DATA FLAGS")
    yield _row("FLAGS, each row adding to those above", "WER on `data`", "CER", "WER on `data-vocab`")
    yield "|---|--:|--:|--:|"
    flags = ""
    neural_lm = f"--neural-lm {'lm' if train else _KEPT_LM}"
    for added in ("", "--method whole-lattice-rescoring", neural_lm, "--adapt-to-speakers"):
        flags = f"{flags} {added}".strip()
        rates = _rates(run(f"{decode} --data-dir data {flags}"))
        with_vocabulary, _ = _rates(run(f"{decode} --data-dir data-vocab {flags}"))
        yield _row(f"`{added}`" if added else "none: the trigram", *rates, with_vocabulary.split()[0])


def conditions(run: Runner, train: bool) -> Iterator[str]:
    _, decode = _set_up(run, train)
    run.inputs.fetch_scenes()
    command = (
        f"{decode} --data-dir data"
        " --conditions --rooms-dir inputs/rooms --music-dir inputs/music --condition-utterances 220"
    )
    yield from _code(command)
    yield from (line for line in run(command).text.splitlines() if line.startswith("|"))
    rooms = sorted(path.stem for path in (run.inputs.folder / "rooms").iterdir())
    yield from ("", f"The {len(rooms)} room responses are `{rooms[0]}` to `{rooms[-1]}`.")


def encoders(run: Runner, train: bool) -> Iterator[str]:
    _set_up(run, train)
    yield from _code(*_short_run("NAME", "FLAGS", "EXP"))
    yield _row("NAME", "FLAGS", "Parameters", "CPU minutes", "WER", "CER")
    yield "|---|---|--:|--:|--:|--:|"
    for name, flags in _SHORT_RUNS:
        trained, decoded = map(run, _short_run(name, flags, _exp_dir(name, flags)))
        yield _row(f"`{name}`", f"`{flags}`", *_cost(trained), *_rates(decoded))
    yield from ("", f"The minutes are for training on one core of {_processor()}.")


def other_corpora(run: Runner, train: bool) -> Iterator[str]:
    def commands(name: str) -> tuple[str, str, str]:
        folders = f"--data-dir data-{name} --exp-dir {name}"
        return (
            f"egs/{name}/prepare.sh --download-dir inputs --data-dir data-{name}",
            f"egs/{name}/train.py {_ONE_CORE} {folders}",
            f"egs/{name}/decode.py {folders}",
        )

    yield from _code(*commands("NAME"))
    yield _row("NAME", "Parameters", "CPU minutes", "Test words", "WER", "CER")
    yield "|---|--:|--:|--:|--:|--:|"
    for name in ("an4", "yesno"):
        _, trained, decoded = map(run, commands(name))
        yield _row(f"`{name}`", *_cost(trained), _find(r"%WER .* / (\d+)", decoded)[1], *_rates(decoded))
    yield from ("", f"The minutes are for training on one core of {_processor()}.")


class Table(NamedTuple):
    write: Callable[[Runner, bool], Iterator[str]]
    needs_training: bool


TABLES = {
    "decoding": Table(decoding, False),
    "conditions": Table(conditions, False),
    "encoders": Table(encoders, True),
    "other-corpora": Table(other_corpora, True),
}
