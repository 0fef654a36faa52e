"""Write the folders that later releases must still open, and what this release makes of them.

Stored files name the places of the data, the source and the packages, so all of those lie in one neutral
folder. For release N, with this folder copied into the checkout if that has an older one:

    git worktree add /tmp/release-N/source COMMIT
    cd /tmp/release-N/source && ASRKIT_EXTRAS=test . tools/env.sh
    python -m tests.releases.write /tmp/release-N/vN

Then move `vN` to `tests/releases/`, and delete the previous release's `manual.json`. Delete `/tmp/release-N` too, so
that no test can lean on it. Each release's commands are stored with its results, so this file may change.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import asrkit
from tests.releases import commands, corpus, interface

PREPARE = [
    "egs/librispeech/prepare.sh --stage 1 --corpus-dir corpus --lexicon corpus/lexicon.txt --data-dir data "
    "--lm-text corpus/text.txt --num-jobs 1 --num-mel-bins 40 --tokens phone,bpe_12 --g2p true --open-vocabulary"
]

# Without dropout and masks, a resumed run depends on what was stored, and not on the order of random draws.
_TRAIN = (
    "egs/librispeech/train.py --data-dir data --amp false --num-threads 1 --tensorboard false --valid-wer false "
    "--dropout 0 --augment false --max-duration 6 --num-epochs 60 --save-every-epochs 60"
)
_CONFORMER = "--attention-dim 16 --nhead 2 --num-encoder-layers 2 --feedforward-dim 16 --kernel-size 5"
_CONFORMER += " --spectral-channels 4"
_ZIPFORMER = (
    "--conf egs/librispeech/conf/zipformer_small.yaml --spectral-channels 4 --stack-strides 1,2 --stack-layers 1,1 "
    "--stack-dims 12,16 --stack-feedforward-dims 16,16 --stack-heads 2,2 --stack-kernel-sizes 5,5 "
    "--query-head-dim 4 --value-head-dim 4"
)
_TRANSDUCER = "--tokens bpe_12 --loss transducer --predictor-dim 8 --joiner-dim 16 --ctc-weight 0.2"
_STREAMING = "--streaming --train-chunks-ms 320"
RUNS = {
    "exp": f"{_TRAIN} --exp-dir exp {_CONFORMER}",
    "exp-zipformer": f"{_TRAIN} --exp-dir exp-zipformer {_ZIPFORMER}",
    "exp-streaming": f"{_TRAIN} --exp-dir exp-streaming {_CONFORMER} {_TRANSDUCER} {_STREAMING}",
}
# Late enough for the right words, and so early that the losses stand well above rounding.
_STOPPED_AT = {"exp": 138, "exp-zipformer": 138, "exp-streaming": 300}

_DECODE = "egs/librispeech/decode.py --data-dir data --exp-dir"
_SCALES = "--lm-scale 0.5 --word-penalty 0 --blank-penalty 0"
_RESCORING = f"{_SCALES} --lm inputs/text.txt --rescoring-scale 0.5 --rescoring-penalty 0"
DECODINGS = {
    "tuned": f"{_DECODE} exp",
    "whole-lattice-rescoring": f"{_DECODE} exp --method whole-lattice-rescoring {_RESCORING}",
    "zipformer": f"{_DECODE} exp-zipformer {_SCALES}",
    "transducer": f"{_DECODE} exp-streaming --method modified-beam-search",
    "streaming": f"{_DECODE} exp-streaming --chunk-ms 320 {_SCALES}",
}
EXPORTS = {
    "export": f"asrkit export exp export {_SCALES} --sherpa-onnx",
    "export-zipformer": f"asrkit export exp-zipformer export-zipformer {_SCALES} --max-size 0.45",
    "export-streaming": f"asrkit export exp-streaming export-streaming {_SCALES} --sherpa-onnx --torchscript false",
}
TRANSCRIPTIONS = [
    "exp",
    "export",
    "export --runtime onnx",
    "export --runtime onnx-int8",
    "export --lm inputs/text.txt",
    "export-zipformer",
    "export-streaming",
    "export-streaming --runtime onnx-int8",
    "export-streaming --chunk-ms 320",
    "export-streaming --chunk-ms 320 --runtime onnx",
]
SHERPA_ONNX = {
    "export": "python export/sherpa-onnx/transcribe.py inputs/16000.flac --int8",
    "export-streaming": "python export-streaming/sherpa-onnx/transcribe.py inputs/16000.flac --streaming",
}

_TRAIN_VARIANTS = [
    *(f"--model-type {name}" for name in ("transformer", "zipformer", "contextnet", "convnet", "tdnn_lstm")),
    *(f"--model-type {name}" for name in ("deepspeech2", "quartznet", "wavenet", "huggingface")),
    *(f"--loss {name}" for name in ("ctc", "transducer")),
]
_COMMANDS = ("demo", "new", "check", "transcribe", "align", "segment", "label", "score", "export")
PROGRAMS = [
    *(f"egs/{recipe}/prepare.sh" for recipe in ("librispeech", "mls", "vctk")),
    "prepare_main",
    *(f"egs/{recipe}/train.py" for recipe in ("librispeech", "lm", "svhn", "tagging")),
    *(f"egs/librispeech/train.py {variant}" for variant in _TRAIN_VARIANTS),
    "egs/librispeech/decode.py",
    "egs/svhn/evaluate.py",
    "egs/tagging/evaluate.py",
    *(f"asrkit {name}" for name in _COMMANDS),
]


def write_folders(folder):
    """Write `inputs/`, `data/`, the stopped runs and the exports."""
    corpus.write_inputs(folder / "inputs")
    corpus.write_corpus(folder / "corpus")
    for command in PREPARE:
        commands.run(command, folder)
    for name, command in RUNS.items():
        commands.run(f"{command} --max-steps {_STOPPED_AT[name]}", folder)
    for command in [DECODINGS["tuned"], *EXPORTS.values()]:
        commands.run(command, folder)

    # Logs and locks name the machine. The rest is left out to save room.
    for path in [folder / "corpus", *folder.glob("exp*/log")]:
        shutil.rmtree(path)
    reports = [path for path in folder.glob("exp*/decode/*/*") if not path.name.startswith("tuned-")]
    figures = [*folder.glob("exp*/epoch-*-info"), *folder.glob("exp*/curves.png")]
    for path in [*folder.rglob("*.lock"), *reports, *figures, *folder.glob("exp-*/best*")]:
        path.unlink()


def on_a_copy(folder, function, command, *arguments):
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch) / "copy")
        return function(command, copy, *arguments)


def results(folder):
    """Return every command with what it gives on the stored folders."""
    runs = {}
    for name, command in RUNS.items():
        progress = torch.load(folder / name / "last.pt", weights_only=True)["progress"]
        if not 0 < progress["position"] < progress["batches"] - 2:
            sys.exit(f"{name} stopped at the edge of an epoch: {progress}. Change _STOPPED_AT.")
        last_step = progress["step"] + progress["batches"] - progress["position"]
        figures = on_a_copy(folder, commands.finish_epoch, command, name, last_step)
        runs[name] = {"command": command, "figures": figures}
    return {
        "prepare": PREPARE,
        "exports": EXPORTS,
        "runs": runs,
        "decodings": {
            name: {"command": command, "lines": on_a_copy(folder, commands.decode, command)}
            for name, command in DECODINGS.items()
        },
        "transcriptions": {
            arguments: on_a_copy(folder, commands.transcribe, arguments) for arguments in TRANSCRIPTIONS
        },
        "sherpa-onnx": {
            name: {"command": command, "printed": on_a_copy(folder, commands.run, command)}
            for name, command in SHERPA_ONNX.items()
        },
    }


def manual(scratch):
    """Return the names and the flags that the manual shows. A variant of a script lists only the flags that it adds."""
    flags = {}
    for program in PROGRAMS:
        common = flags.get(program.split()[0], [])
        flags[program] = [
            flag for flag in interface.flags_in_the_manual(program, scratch) if flag not in common
        ]
    return {
        "names": interface.names_in_the_manual(),
        "flags": {key: own for key, own in flags.items() if own},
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
    with tempfile.TemporaryDirectory() as scratch:
        write_json(folder / "manual.json", manual(Path(scratch)))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
