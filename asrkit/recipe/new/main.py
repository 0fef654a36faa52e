"""asrkit new: write a recipe for a corpus."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from asrkit.core.atomic import PARTIAL, write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.locking import locked_folder
from asrkit.core.settings import flatten
from asrkit.corpus.checking.check import ImportConfig, check_corpus
from asrkit.corpus.checking.inventory import Inventory
from asrkit.corpus.checking.report import short_lines
from asrkit.data.data_dir import DataDir
from asrkit.inference.exported import is_open_export
from asrkit.inference.locating import DESCRIPTION, locate_model
from asrkit.inference.model import Model
from asrkit.lang.lexicon.pretrained import PRETRAINED
from asrkit.lang.lexicon.subwords import BpeModel
from asrkit.lang.lm.arpa import is_arpa
from asrkit.lang.text.normalization import RULES, Normalizer
from asrkit.recipe.new import fine_tuning, student, suggestions
from asrkit.recipe.new.fine_tuning import Machine
from asrkit.recipe.new.scripts import ROUNDS_SCRIPT, write_rounds, write_scripts
from asrkit.recipe.new.suggestions import Choice, Facts
from asrkit.recipe.new.trials import (
    OPEN_MODELS,
    Trial,
    choose_open_model,
    has_trainable_head,
    sample_tuning_set,
    try_model,
)
from asrkit.recipe.prepare.config import check_token_set
from asrkit.recipe.prepare.own_corpus import require_sets
from asrkit.recipe.train.adapting import load_initial_model

_PLAIN_WORD = re.compile(r"[\w./][\w./-]*")
_log = logging.getLogger(__name__)


class Inputs(NamedTuple):
    corpora: Sequence[Path]
    importing: ImportConfig
    lexicon: Path | None
    lm: Path | None
    tokens: str | None
    init_from: Path | None
    unlabelled: Path | None = None
    labelled: Path | None = None
    bpe_model: Path | None = None
    teacher: Path | None = None


def _yaml(value: Any) -> str:
    """Return a value as YAML, quoted only if it has to be. JSON's quoting is valid YAML.

    >>> _yaml(Path("/data/a.csv")), _yaml("no"), _yaml("007")
    ('/data/a.csv', '"no"', '"007"')
    """
    if isinstance(value, Path):
        value = str(value)
    if isinstance(value, str) and _PLAIN_WORD.fullmatch(value) and yaml.safe_load(value) == value:
        return value
    return json.dumps(value, ensure_ascii=False)


def _format_settings(title: str, paragraphs: Iterable[Sequence[Choice]]) -> list[str]:
    """Return the lines of a YAML file, in which each choice has its reason as a comment."""
    lines = [f"# {title}"]
    for choices in paragraphs:
        if choices:
            lines.append("")
        for choice in choices:
            comment = f"  # {choice.reason}" if choice.reason else ""
            lines.append(f"{choice.key}: {_yaml(choice.value)}{comment}")
    return lines


def _input_choices(inputs: Inputs) -> list[Choice]:
    """Return the settings that say which files are read, and how."""
    paths = [str(path.absolute()) for path in inputs.corpora]
    corpus = Choice("corpora", paths) if len(paths) > 1 else Choice("corpus", paths[0])
    choices = [corpus, Choice("normalization", RULES)]
    defaults = flatten(ImportConfig())
    for key, value in flatten(inputs.importing).items():
        if value != defaults[key]:
            choices.append(Choice(key, value))
    if inputs.labelled:
        choices.append(Choice("labelled", inputs.labelled.absolute()))
    if inputs.lexicon:
        choices.append(Choice("lexicon", inputs.lexicon.absolute()))
    if inputs.bpe_model:
        choices.append(Choice("bpe_model", inputs.bpe_model.absolute()))
    if inputs.lm:
        choices.append(Choice("lm_arpa" if is_arpa(inputs.lm) else "lm_text", inputs.lm.absolute()))
    return choices


def _base_model(inputs: Inputs, initial: Model | None) -> Path | None:
    """Return the export whose tokens, lexicon and LM are kept, or log why there is none."""
    if inputs.init_from is None or initial is None or not os.path.exists(initial.name):
        return None
    location = locate_model(inputs.init_from)
    if location and (location.kind == "huggingface" or is_open_export(location)):
        return None
    if not (inputs.init_from / DESCRIPTION).is_file():
        cause = "it is not an export"
    elif inputs.lexicon:
        cause = "--lexicon gives another lexicon"
    elif inputs.bpe_model:
        cause = "--bpe-model gives other tokens"
    elif inputs.tokens not in (None, initial.network.token_set):
        cause = f"its tokens are {initial.network.token_set}"
    else:
        _log.info(
            f"keeping the tokens, the lexicon and the LM of {inputs.init_from}. --tokens or --lexicon replace them"
        )
        return inputs.init_from
    _log.info(f"only the weights of {inputs.init_from} are kept, not its lexicon and LM: {cause}")
    return None


def _choose_head(inputs: Inputs, inventory: Inventory, initial: Model, trial: Trial | None) -> Inputs:
    """Return `inputs` with the model's own tokens, if it knows the language and the user asks for no others."""
    if inputs.tokens or inputs.lexicon:
        if trial:
            _log.info(f"starting from {trial.name}, with the tokens that the flags give")
        return inputs
    if trial is None and has_trainable_head(initial):
        trial = try_model(initial, sample_tuning_set(inventory), inventory.normalizer.language)
    if trial is None:
        return inputs
    rates = ", ".join(f"{measure} {trial.report.total(measure).rate:.1f}" for measure in ("WER", "CER"))
    _log.info(f"starting from {trial.name} (untrained: {rates}), under {trial.describe_head()}")
    return inputs._replace(tokens=PRETRAINED) if trial.keeps_head else inputs


def _choose_training(
    inputs: Inputs, facts: Facts, tokens: str, initial: Model | None, machine: Machine | None
) -> list[list[Choice]]:
    """Return the settings of train.py, in paragraphs. There is a `machine` if `initial` has an open encoder."""
    if inputs.teacher and not initial:
        return student.choose_training(facts, tokens)
    if not (initial and machine):
        return suggestions.choose_training(facts, tokens, initial)
    size = fine_tuning.EncoderSize.of(initial)
    plan = fine_tuning.plan_fine_tuning(facts, size, tokens == PRETRAINED, machine)
    _log.info(fine_tuning.describe_plan(plan, facts, size, machine))
    return fine_tuning.choose_training(plan, facts, tokens, initial)


def _write_settings(
    folder: Path,
    inputs: Inputs,
    facts: Facts,
    initial: Model | None,
    base: Path | None,
    machine: Machine | None,
) -> None:
    conf = folder / "conf"
    source = initial and (inputs.init_from if os.path.exists(initial.name) else initial.name)
    kept = []
    if inputs.tokens == PRETRAINED:
        tokens = Choice("tokens", PRETRAINED, "the initial model's, extended by any letters that it lacks")
        kept = [Choice("base_model", source)]
    elif base and initial:
        tokens = Choice("tokens", initial.network.token_set, "the initial model's")
        kept = [Choice("base_model", base, "its lexicon and LM are kept and extended")]
    elif inputs.tokens:
        tokens = Choice("tokens", inputs.tokens)
    else:
        tokens = suggestions.choose_tokens(facts, inputs.lexicon)
    words = [tokens, *kept, *suggestions.choose_vocabulary(facts, tokens.value)]
    preparing = [_input_choices(inputs), words, suggestions.choose_features(facts, initial)]
    if inputs.teacher:
        preparing.append(student.choose_labelling(inputs.teacher))
        write_lines(conf / "decode.yaml", _format_settings("The settings of decode.py.", student.DECODING))
    write_lines(conf / "prepare.yaml", _format_settings("The settings of prepare.sh.", preparing))

    start = [Choice("init_from", source)] if initial else []
    training = [[*start, tokens], *_choose_training(inputs, facts, tokens.value, initial, machine)]
    title = "The settings of train.py. `train.py --dry-run` shows the values that it chooses for the others."
    write_lines(conf / "train.yaml", _format_settings(title, training))


def _is_auto(init_from: Path | None) -> bool:
    """Return whether `--init-from` is the word auto, which the settings parser has made a path."""
    return init_from == Path("auto").absolute() and locate_model(init_from) is None


def _require_unused(folder: Path, inputs: Inputs) -> None:
    """Raise unless the folder is absent, or holds only the leftovers of a failed run."""
    if not folder.exists():
        return
    if folder.is_dir():
        names = [path.name for path in folder.iterdir()]
        kept = (".lock", student.LABELS) if inputs.teacher else (".lock",)
        if all(name in kept or name.startswith(PARTIAL) for name in names):
            return
    raise AsrkitError(f"{folder} exists already. Give a new folder.")


def _write_recipe(folder: Path, inputs: Inputs, initial: Model | None) -> None:
    work = DataDir(folder / "data").conversions
    corpora = [path.absolute() for path in inputs.corpora]
    base = _base_model(inputs, initial)
    # An open model's export keeps its LM too, and so the rules by which that is written.
    rules = inputs.init_from and inputs.init_from / RULES
    has_rules = base or (has_trainable_head(initial) and rules and rules.is_file())
    normalizer = Normalizer.load(rules) if rules and has_rules else None
    teacher = student.open_teacher(inputs.teacher, folder.parent, inputs.importing.language)
    inventory = check_corpus(
        corpora, inputs.importing, work, normalizer, inputs.lexicon, inputs.lm, teacher=teacher
    )
    if teacher and not normalizer:
        inventory.normalizer = teacher.extend_rules(inventory.normalizer)
    _log.info("\n".join(short_lines(inventory)))
    require_sets(inventory, inputs.corpora)
    if inputs.bpe_model:
        inventory.normalizer = dataclasses.replace(inventory.normalizer, case=BpeModel(inputs.bpe_model).case)
    facts = Facts.of(inventory)
    is_auto = _is_auto(inputs.init_from)
    machine = Machine.measure(folder) if is_auto or (initial and initial.network.config.is_open) else None
    trial = None
    if is_auto and machine:
        trial = choose_open_model(inventory, facts, machine)
        inputs = inputs._replace(init_from=Path(trial.name).absolute())
        initial = load_initial_model(Path(trial.name).absolute())
    if initial:
        inputs = _choose_head(inputs, inventory, initial, trial)
    if inputs.tokens == PRETRAINED and not has_trainable_head(initial):
        raise AsrkitError(
            f"--tokens {PRETRAINED} needs an --init-from whose own head can be trained, such as {OPEN_MODELS[0]}."
        )
    _write_settings(folder, inputs, facts, initial, base, machine)
    inventory.normalizer.save(folder / "conf" / RULES)
    write_scripts(folder)
    if inputs.unlabelled:
        write_rounds(folder, inputs.unlabelled, inputs.labelled, sys.executable, inventory.sets("train"))


def _next_commands(folder: Path, inputs: Inputs) -> str:
    def script(name: str) -> str:
        return shlex.quote(os.path.join(folder, name))

    if inputs.unlabelled:
        return script(ROUNDS_SCRIPT)
    commands = f"{script('prepare.sh')} && torchrun {script('train.py')} && {script('decode.py')}"
    if inputs.teacher:
        commands += f"\n  asrkit export {script('exp')} {script('export')} --sherpa-onnx"
    return commands


def new_recipe(folder: Path, inputs: Inputs) -> None:
    """Check the corpus and write a recipe for it. Nothing appears in `folder` until all of it is ready."""
    _require_unused(folder, inputs)
    if inputs.tokens:
        check_token_set(inputs.tokens)
    if inputs.bpe_model:
        if inputs.tokens in ("char", "phone") or inputs.lexicon:
            raise AsrkitError(
                "--bpe-model gives the tokens and spells the words. Leave out --tokens and --lexicon."
            )
        inputs = inputs._replace(tokens=BpeModel(inputs.bpe_model).require_token_set(inputs.tokens or ""))
    for given in (inputs.unlabelled, inputs.labelled):
        if given and not given.is_dir():
            raise AsrkitError(f"{given}: there is no such folder.")
    has_own_lexicon = inputs.init_from and (inputs.init_from / DESCRIPTION).is_file()
    if inputs.tokens == "phone" and not (inputs.lexicon or has_own_lexicon):
        raise AsrkitError("phones need pronunciations. Give --lexicon, or choose --tokens char.")
    initial = None
    if inputs.init_from:
        init_from = inputs.init_from.absolute()
        inputs = inputs._replace(init_from=init_from)
        initial = None if _is_auto(init_from) else load_initial_model(init_from)
    if inputs.teacher and inputs.unlabelled:
        raise AsrkitError(
            "--teacher labels all untranscribed audio. Give --unlabelled's folder as another --from."
        )
    if inputs.teacher and inputs.init_from and not (initial and "streaming" in initial.capabilities):
        raise AsrkitError(
            "--teacher trains a streaming model, so --init-from must be one. To fine-tune another model on "
            "untranscribed audio, give that audio as --unlabelled."
        )

    with locked_folder(folder):
        _require_unused(folder, inputs)  # another command may have filled it meanwhile
        for leftover in folder.glob(f"{PARTIAL}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        # Hidden, so that a recipe within its corpus is not read as part of it.
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder) as name:
            partial = Path(name)
            _write_recipe(partial, inputs, initial)
            for path in list(partial.iterdir()):
                path.rename(folder / path.name)
    if not (inputs.init_from or inputs.teacher):
        _log.info(
            "this trains from scratch. With --init-from auto it fine-tunes an open model, which is usually far better"
        )
    _log.info(f"wrote {folder}, with its settings in conf/. Next:\n  {_next_commands(folder, inputs)}")
