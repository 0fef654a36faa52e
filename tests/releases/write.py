"""Write the folders and the results that later releases must still open and reproduce.

Stored files name the places of the data, the source and the packages, so all of those lie in one neutral
folder. For release N, with this folder copied into the checkout if that lacks it:

    git worktree add /tmp/release-N/source COMMIT
    cd /tmp/release-N/source && . tools/env.sh
    python -m tests.releases.write /tmp/release-N/vN

Then move `vN` to `tests/releases/`, and delete `/tmp/release-N`, so that no test can lean on it. Each
release's commands are stored with its results. This file may therefore change; a stored release never does.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import asrkit
from tests.releases import commands, corpus, flags, names

_PREPARE = (
    "egs/librispeech/prepare.sh --stage 1 --corpus-dir corpus --lexicon corpus/lexicon.txt --data-dir data "
    "--lm-text corpus/text.txt --num-jobs 1 --num-mel-bins 40 --speed-perturb false"
)
PREPARE = [_PREPARE, f"{_PREPARE} --tokens char --p-order 3"]

_COMMON = "--data-dir data --amp false --num-threads 1 --log-interval 1 --tensorboard false"
_TRANSFORMER = "--attention-dim 8 --nhead 2 --num-encoder-layers 1 --feedforward-dim 16 --frontend-channels 2"
_DECODER = (
    "--att-rate 0.3 --num-decoder-layers 1 --decoder-nhead 2 --decoder-feedforward-dim 16 "
    "--decoder-dropout 0.1 --label-smoothing 0.1"
)
_EXPLICIT = (
    f"train_main {_COMMON} --seed 42 --num-epochs 2 --max-duration 3 --accum-grad 1 "
    "--optimizer adamw --schedule linear --learning-rate 0.01 --warm-step 2 --betas 0.9,0.98 --eps 1e-6 "
    "--weight-decay 0.05 --grad-clip 5 "
    "--augment true --time-stretch 0.1 --frequency-stretch 0.1 --spectral-drift 0.5 --time-warp-frames 5 "
    "--frequency-masks 2 --frequency-mask-bins 6 --time-masks-per-second 2 --time-mask-frames 8"
)
_CONVNET = (
    "--model-type convnet --width 16 --num-encoder-layers 2 --feedforward-dim 32 --kernel-size 3 "
    "--subsampling 3 --dropout 0.1 --spectral-channels 4 --context-every 2"
)
_MMI = "--tokens phone --loss mmi --den-scale 1 --ctc-weight 0 --ctc-warmup-steps 0"
_CTC = "--tokens phone --loss ctc --den-scale 1 --ctc-weight 0 --ctc-warmup-steps 0"
_ENCODERS = {
    "conformer": f"--model-type conformer {_TRANSFORMER} --kernel-size 5 --dropout 0.1 {_MMI}",
    "espnet-vgg": (
        f"--model-type conformer {_TRANSFORMER} --kernel-size 5 --dropout 0.1 --is-espnet-structure "
        f"--vgg-frontend {_MMI}"
    ),
    "transformer": f"--model-type transformer {_TRANSFORMER} --dropout 0.1 {_MMI}",
    "contextnet": (
        "--model-type contextnet --width-factor 0.03 --stage-blocks 1,1,0,1,1 --block-layers 1 --subsampling 4 "
        f"--dropout 0.1 {_MMI}"
    ),
    "tdnn_lstm": (
        f"--model-type tdnn_lstm --width 8 --num-tdnn-layers 2 --num-lstm-layers 1 --subsampling 4 --dropout 0.1 {_MMI}"
    ),
    "deepspeech2": (
        "--model-type deepspeech2 --conv-channels 2 --num-conv-blocks 1 --rnn-type gru --width 8 "
        f"--num-rnn-layers 1 --subsampling 2 --dropout 0.1 {_CTC}"
    ),
    "quartznet": (
        "--model-type quartznet --num-blocks 5 --block-layers 1 --width 8 --kernel-scale 0.1 --subsampling 2 "
        f"--dropout 0.1 {_CTC}"
    ),
    "wavenet": (
        "--model-type wavenet --width 8 --num-stacks 1 --dilations 1,2 --kernel-size 3 --subsampling 3 "
        f"--dropout 0.1 {_CTC}"
    ),
}

# Each run's command, and the step at which it is stopped, in the middle of an epoch.
RUNS = {
    "exp": (
        f"egs/librispeech/train.py --conf egs/librispeech/conf/small.yaml {_COMMON} --exp-dir exp "
        "--width 20 --num-encoder-layers 3 --feedforward-dim 32 --spectral-channels 4 "
        "--max-duration 6 --num-epochs 200 --keep-last 1",
        402,
    ),
    "exp-defaults": (
        f"egs/librispeech/train.py {_COMMON} --exp-dir exp-defaults {_TRANSFORMER} --max-duration 3",
        4,
    ),
    "exp-attention": (
        f"{_EXPLICIT} --exp-dir exp-attention --model-type transformer {_TRANSFORMER} --dropout 0.1 "
        f"{_DECODER} --tokens char --loss mmi --learn-p --den-scale 1 --ctc-weight 0.2 --ctc-warmup-steps 0",
        4,
    ),
    # Every other encoder, so that the names and the shapes of its weights are stored too.
    **{
        f"exp-{name}": (f"{_EXPLICIT} --exp-dir exp-{name} {_ENCODERS[name]}", 4)
        for name in ("espnet-vgg", "contextnet", "tdnn_lstm", "deepspeech2", "quartznet", "wavenet")
    },
}
_RESUMED_STEPS = 5

CURVES = {
    "mmi-bigram": f"{_CONVNET} {_MMI}",
    "mmi-trigram": f"{_CONVNET} {_MMI.replace('phone', 'char')}",
    "mmi-learnt-p": f"{_CONVNET} {_MMI} --learn-p",
    "mmi-after-ctc": f"{_CONVNET} --tokens phone --loss mmi --den-scale 0.9 --ctc-weight 0.3 --ctc-warmup-steps 2",
    "mmi-attention": f"{_CONVNET} {_MMI} {_DECODER}",
    "ctc": f"{_CONVNET} {_CTC}",
    "ctc-attention": f"{_CONVNET} {_CTC} {_DECODER}",
    **{name: _ENCODERS[name] for name in ("conformer", "transformer", "contextnet")},
}
_CURVE_STEPS = 5

_DECODE = "egs/librispeech/decode.py --data-dir data --exp-dir exp"
_SCALES = "--lm-scale 0.5 --word-penalty 0 --blank-penalty 0"
_RESCORING = f"{_SCALES} --lm inputs/text.txt --rescoring-scale 0.5 --rescoring-penalty 0"
DECODINGS = {
    "tuned": _DECODE,
    "best-epoch": f"{_DECODE} --epoch best {_SCALES}",
    "nbest": f"{_DECODE} --method nbest {_SCALES} --rescoring-scale 0.5 --rescoring-penalty 0",
    "nbest-rescoring": f"{_DECODE} --method nbest-rescoring {_RESCORING}",
    "whole-lattice-rescoring": f"{_DECODE} --method whole-lattice-rescoring {_RESCORING}",
}
EXPORT = f"asrkit export exp export --method whole-lattice-rescoring {_RESCORING}"
TRANSCRIBERS = {
    "exp": {"model": "exp"},
    "export": {"model": "export"},
    "export-onnx": {"model": "export", "runtime": "onnx"},
    "export-onnx-int8": {"model": "export", "runtime": "onnx-int8"},
    "export-other-lm": {"model": "export", "lm": "data/lang_phone/lm.arpa"},
}

_RECIPES = ["librispeech", "an4", "mls", "vctk", "yesno"]
_MODEL_TYPES = "conformer transformer contextnet convnet tdnn_lstm deepspeech2 quartznet wavenet huggingface"
_STRATEGIES = "ddp compress asp easgd easgd_0 fp16 bf16 powersgd"
SETTINGS_PROGRAMS = [
    *(f"egs/librispeech/train.py --model-type {name}" for name in _MODEL_TYPES.split()),
    *(f"egs/{recipe}/train.py" for recipe in [*_RECIPES[1:], "svhn", "tagging"]),
    *(f"egs/{recipe}/{script}" for recipe in _RECIPES for script in ("prepare.sh", "decode.py")),
    "prepare_main",
]
ARGPARSE_PROGRAMS = [
    *(f"asrkit {name}" for name in ("demo", "new", "check", "transcribe", "align", "score")),
    "egs/svhn/evaluate.py",
    "egs/tagging/evaluate.py",
]


def write_folders(folder):
    """Write `inputs/`, `data/`, the stopped runs and the export."""
    corpus.write_inputs(folder / "inputs")
    corpus.write_corpus(folder / "corpus")
    for command in PREPARE:
        commands.run(command, folder)
    for command, steps in RUNS.values():
        commands.train_and_stop(command, folder, steps)
    commands.run(DECODINGS["tuned"], folder)
    commands.run(EXPORT, folder)

    # Logs and locks name the machine. The rest is left out to save room.
    shutil.rmtree(folder / "corpus")
    for name in RUNS:
        shutil.rmtree(folder / name / "log")
        (folder / name / ".lock").unlink()
    reports = [path for path in folder.glob("exp/decode/*/*") if path.name != "tuned.json"]
    infos = sorted(folder.glob("exp/epoch-*-info"), key=lambda path: int(path.name.split("-")[1]))
    for path in [*reports, *infos[:-2], folder / "exp" / "curves.png"]:
        path.unlink(missing_ok=True)


def on_a_copy(folder, function, command, *arguments):
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch) / "copy")
        return function(command, copy, *arguments)


def results(folder):
    """Return every command with what it gives on the stored folders."""
    runs = {}
    for name, (command, _) in RUNS.items():
        runs[name] = {
            "command": command,
            "figures": on_a_copy(folder, commands.train, command, _RESUMED_STEPS),
        }
    curves = {}
    for name, options in CURVES.items():
        command = f"{_EXPLICIT} --exp-dir exp-new {options}"
        curves[name] = {
            "command": command,
            "figures": on_a_copy(folder, commands.train, command, _CURVE_STEPS),
        }
    decodings = {}
    for name, command in DECODINGS.items():
        decodings[name] = {"command": command, "lines": on_a_copy(folder, commands.decode, command)}
    transcribers = {}
    for name, options in TRANSCRIBERS.items():
        transcribers[name] = {"options": options, "lines": on_a_copy(folder, commands.transcribe, options)}
    return {
        "prepare": PREPARE,
        "export": EXPORT,
        "runs": runs,
        "curves": curves,
        "decodings": decodings,
        "transcribers": transcribers,
    }


def all_flags(scratch):
    flags.write_named_files(scratch)
    seen_choices = set()
    accepted = {
        program: flags.accepted_lines(program, scratch, seen_choices) for program in SETTINGS_PROGRAMS
    }
    accepted["egs/svhn/train.py"] += [f"--sync={name}" for name in _STRATEGIES.split()]
    return {
        "accepted": accepted,
        "listed": {"asrkit export": flags.listed_flags("asrkit export", scratch)},
        "arguments": {program: flags.parser_arguments(program, scratch) for program in ARGPARSE_PROGRAMS},
    }


def write_json(path, contents):
    path.write_text(json.dumps(contents, indent=1) + "\n", encoding="utf-8")


def main(folder):
    for module in (asrkit, torch):
        if not Path(module.__file__).is_relative_to(folder.parent):
            sys.exit(f"{module.__file__} lies outside {folder.parent}, and the export would name that place.")
    folder.mkdir()
    write_folders(folder)
    write_json(folder / "results.json", results(folder))
    write_json(folder / "names.json", names.describe_public_names())
    with tempfile.TemporaryDirectory() as scratch:
        write_json(folder / "flags.json", all_flags(Path(scratch)))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
