"""`asrkit segment` and `asrkit label`: their arguments, and what they call."""

from __future__ import annotations

import os
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from asrkit.cli.models import add_model_arguments, load_plugins, load_transcriber
from asrkit.cli.options import flag, positive
from asrkit.core.errors import AsrkitError


def _add_output_dir(command: ArgumentParser) -> None:
    output = "where the manifests and the report go"
    command.add_argument("--output-dir", "--output_dir", help=output, type=Path, metavar="DIR", required=True)


def add_segment_arguments(command: ArgumentParser) -> None:
    add_model_arguments(command)
    command.add_argument("audio", metavar="AUDIO", type=Path, help="a recording, or a folder of them")
    text = "its text or subtitles, or a folder with one of the same name for each"
    command.add_argument("text", metavar="TEXT", type=Path, help=text)
    _add_output_dir(command)
    flag(command, "text-language", "in which numbers are read; default: en", default="en", metavar="CODE")
    command.set_defaults(run=segment)


def add_label_arguments(command: ArgumentParser) -> None:
    add_model_arguments(command)
    command.add_argument("audio", metavar="AUDIO", nargs="+", type=Path, help="files, or folders of them")
    _add_output_dir(command)
    keep = "the most confident share of the speech that is kept; default: 0.7"
    flag(command, "keep", keep, type=positive, default=0.7, metavar="SHARE")
    flag(
        command, "lm", "an ARPA file or plain text, in place of the model's own LM", type=Path, metavar="FILE"
    )
    job = "transcribe only the K-th of N shares, from 1; under torchrun or srun, the rank's"
    flag(command, "job", job, metavar="K/N")
    command.set_defaults(run=label)


def _facts(args: Namespace, *more: str) -> dict[str, object]:
    return {name: getattr(args, name) for name in ("model", "epoch", "avg", "runtime", "language", *more)}


def _job(given: str | None) -> tuple[int, int]:
    """Return this process's rank, from 0, and the number of ranks."""
    if given is None:
        for rank, size in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
            if rank in os.environ and size in os.environ and "SLURM_PTY_PORT" not in os.environ:
                return int(os.environ[rank]), int(os.environ[size])
        return 0, 1
    found = re.fullmatch(r"(\d+)/(\d+)", given)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise AsrkitError(f'--job must be K/N, from 1/N to N/N, not "{given}".')
    return int(found[1]) - 1, int(found[2])


def segment(args: Namespace) -> None:
    from asrkit.inference.labelling import segment as segmenting
    from asrkit.inference.loading.opening import open_source
    from asrkit.inference.recognizer import Recognizer

    load_plugins(args)
    source = open_source(args.model, None, args.epoch, args.avg, args.data_dir, args.runtime, args.language)
    facts = _facts(args, "text_language")
    segmenting.segment(Recognizer(source), args.audio, args.text, args.output_dir, args.text_language, facts)


def label(args: Namespace) -> None:
    from asrkit.inference.labelling import label as labelling

    if args.keep > 1:
        raise AsrkitError(f"--keep is a share, such as 0.5, and {args.keep:g} is above 1.")
    job = _job(args.job)
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID")
    if local_rank and job[1] > 1:
        from asrkit.core.compute.devices import take_gpu

        take_gpu(int(local_rank))
    transcriber = load_transcriber(args, lm=args.lm)
    labelling.label(transcriber, args.audio, args.output_dir, args.keep, job, _facts(args, "lm"))
