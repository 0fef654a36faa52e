#!/usr/bin/env python3
"""Parakeet's WER, speed and memory in asrkit, beside transformers, sherpa-onnx and onnx-asr.

Each system runs in a process of its own, on one clip, on all clips, and on the clips joined into one recording. The
peers take no long audio, so they get it cut where the clips were joined, into parts of up to 30 s. All systems read
the files within the measured time. The start is the time from launching Python to the first clip's words.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

_RATE = 16000
_PART_SECONDS = 30
_BATCH = 8
"""The peers get this many clips of similar length at once."""
_TASKS = ("clip", "clips", "joined")

Recognize = Callable[[Sequence[np.ndarray]], list[str]]


def _read(path: str | Path, start: int = 0, stop: int | None = None) -> np.ndarray:
    samples, rate = soundfile.read(path, dtype="float32", start=start, stop=stop)
    return samples if rate == _RATE else soxr.resample(samples, rate, _RATE)


def _transformers(job: dict[str, Any]) -> Recognize:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "Using the model-agnostic default")
    processor = transformers.AutoProcessor.from_pretrained(job["model"])
    (architecture,) = transformers.AutoConfig.from_pretrained(job["model"]).architectures
    model = getattr(transformers, architecture).from_pretrained(job["model"], dtype=job["dtype"]).eval()

    def recognize(batch: Sequence[np.ndarray]) -> list[str]:
        inputs = processor(list(batch), sampling_rate=_RATE, return_tensors="pt").to(model.dtype)
        with torch.inference_mode():
            output = model.generate(**inputs, return_dict_in_generate=True)
        return processor.batch_decode(output.sequences, skip_special_tokens=True)

    return recognize


def _sherpa_onnx(job: dict[str, Any]) -> Recognize:
    import sherpa_onnx

    folder = Path(job["export"])
    recognizer = sherpa_onnx.OfflineRecognizer.from_transducer(
        *(str(folder / f"{part}.int8.onnx") for part in ("encoder", "decoder", "joiner")),
        str(folder / "tokens.txt"),
        num_threads=job["threads"],
        model_type="nemo_transducer",
        feature_dim=128,
    )

    def recognize(batch: Sequence[np.ndarray]) -> list[str]:
        streams = [recognizer.create_stream() for _ in batch]
        for stream, samples in zip(streams, batch):
            stream.accept_waveform(_RATE, samples)
        recognizer.decode_streams(streams)
        return [stream.result.text for stream in streams]

    return recognize


def _onnx_asr(job: dict[str, Any]) -> Recognize:
    import onnx_asr
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    model = onnx_asr.load_model(
        "nemo-conformer-tdt", job["onnx_asr"], quantization="int8", sess_options=options
    )
    return lambda batch: model.recognize(list(batch))


_PEERS = {"transformers": _transformers, "sherpa-onnx": _sherpa_onnx, "onnx-asr": _onnx_asr}


def _load(job: dict[str, Any]) -> Callable[[list[Any], bool], list[str]]:
    """Return a function from the (path, start, stop) of clips, or of the parts of one recording, to their texts."""
    if job["system"] == "asrkit":
        from asrkit.data.audio.stream import AudioSource
        from asrkit.inference import Transcriber
        from asrkit.inference.windows import submit_speakers

        transcriber = Transcriber(job["model"], language=job["language"])

        def transcribe(parts: list[Any], is_joined: bool) -> list[str]:
            submit = transcriber.start_batch()
            paths = [Path(part[0]) for part in parts[: 1 if is_joined else None]]
            return [
                pending().text for pending in [submit_speakers(AudioSource.of_file(p), submit) for p in paths]
            ]

        return transcribe
    recognize = _PEERS[job["system"]](job)

    def transcribe_by_peer(parts: list[Any], is_joined: bool) -> list[str]:
        audio = [_read(*part) for part in parts]
        order = sorted(range(len(audio)), key=lambda index: len(audio[index]))
        size = 1 if is_joined else _BATCH
        texts: dict[int, str] = {}
        for first in range(0, len(order), size):
            batch = order[first : first + size]
            texts.update(zip(batch, recognize([audio[index] for index in batch])))
        ordered = [texts[index] for index in range(len(audio))]
        return [" ".join(ordered)] if is_joined else ordered

    return transcribe_by_peer


def _work(job: dict[str, Any]) -> None:
    """Print one line of JSON for the start, and one for each task."""
    transcribe = _load(job)

    def run(task: str, parts: list[Any], wall: float, cpu: float) -> None:
        texts = transcribe(parts, task == "joined")
        wall, cpu = time.time() - wall, time.process_time() - cpu
        peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        print(
            json.dumps(
                {"task": task, "texts": texts, "wall": wall, "cpu": cpu, "megabytes": int(peak) // 1024}
            )
        )

    run("start", job["start"], job["launched"], 0)
    for task, parts in job["tasks"].items():
        run(task, parts, time.time(), time.process_time())


def _join(paths: Sequence[Path], joined: Path) -> list[Any]:
    """Write the clips as one recording, and return its parts for the peers."""
    cuts = [0]
    with soundfile.SoundFile(joined, "w", _RATE, 1) as file:
        for samples in map(_read, paths):
            if file.tell() > cuts[-1] and file.tell() + len(samples) - cuts[-1] > _PART_SECONDS * _RATE:
                cuts.append(file.tell())
            file.write(samples)
        cuts.append(file.tell())
    return [(str(joined), start, stop) for start, stop in itertools.pairwise(cuts)]


def _arrange_for_onnx_asr(export: Path, folder: Path) -> str:
    """Write the folder that onnx-asr reads. It takes sherpa-onnx's decoder and joiner as one graph."""
    import onnx

    folder.mkdir()
    decoder, joiner = (onnx.load(export / f"{part}.int8.onnx") for part in ("decoder", "joiner"))
    joiner = onnx.compose.add_prefix(joiner, "joiner/", rename_inputs=False, rename_outputs=False)
    merged = onnx.compose.merge_models(decoder, joiner, [("decoder_outputs", "decoder_outputs")])
    onnx.save(merged, folder / "decoder_joint-model.int8.onnx")
    (folder / "encoder-model.int8.onnx").symlink_to(export.resolve() / "encoder.int8.onnx")
    (folder / "vocab.txt").symlink_to(export.resolve() / "tokens.txt")
    (folder / "config.json").write_text(json.dumps({"features_size": 128, "subsampling_factor": 8}))
    return str(folder)


def _score(refs: Sequence[str], hyps: Sequence[str], language: str, work: Path) -> str:
    for name, texts in (("ref", refs), ("hyp", hyps)):
        (work / name).write_text("".join(f"u{index} {text}\n" for index, text in enumerate(texts)), "utf-8")
    command = ["asrkit", "score", f"{work}/ref", f"{work}/hyp", "--normalize", "--language", language]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path, help="a folder with a file for each id, at any depth")
    parser.add_argument("texts", type=Path, nargs="+", help="lines of ID WORDS, or of ID|WORDS")
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3")
    parser.add_argument(
        "--systems", nargs="+", default=["asrkit", "transformers"], choices=["asrkit", *_PEERS]
    )
    parser.add_argument("--tasks", nargs="+", default=_TASKS, choices=_TASKS)
    parser.add_argument("--clips", type=int, default=500, help="this many, evenly spaced")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--language", help="to hold asrkit to")
    parser.add_argument("--text-language", default="en", help="for scoring")
    parser.add_argument("--dtype", default="bfloat16", help="for transformers")
    parser.add_argument("--export", help="the sherpa-onnx/ folder of the model's export, for the ONNX peers")
    args = parser.parse_args()
    if not args.export and {"sherpa-onnx", "onnx-asr"} & set(args.systems):
        parser.error("sherpa-onnx and onnx-asr need --export")

    files = {path.stem: path for path in args.audio.rglob("*") if path.suffix.lower() in (".flac", ".wav")}
    lines = sorted(line for path in args.texts for line in path.read_text("utf-8").splitlines())
    listed = [re.split(r"[|\s]", line, maxsplit=1) for line in lines]
    chosen = [listed[i] for i in np.linspace(0, len(listed) - 1, min(args.clips, len(listed)), dtype=int)]
    paths, refs = [files[key] for key, _ in chosen], [text for _, text in chosen]
    durations = [soundfile.info(path).duration for path in paths]
    typical = int(np.argmin(np.abs(np.array(durations) - np.mean(durations))))
    print(f"{len(paths)} clips, {sum(durations):.0f} s; the single clip has {durations[typical]:.1f} s")
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        clips = [[str(path)] for path in paths]
        parts = {"clip": [clips[typical]], "clips": clips, "joined": _join(paths, work / "joined.wav")}
        common = {name: getattr(args, name) for name in ("model", "language", "dtype", "export")}
        common |= {"start": clips[:1], "tasks": {task: parts[task] for task in args.tasks}}
        if "onnx-asr" in args.systems:
            common["onnx_asr"] = _arrange_for_onnx_asr(Path(args.export), work / "onnx-asr")
        for threads, system in itertools.product(args.threads, args.systems):
            job = common | {"system": system, "threads": threads, "launched": time.time()}
            output = subprocess.check_output(
                [sys.executable, __file__, "--work"],
                input=json.dumps(job),
                text=True,
                env=os.environ | {"OMP_NUM_THREADS": str(threads)},
            )
            for result in map(json.loads, output.splitlines()):
                task = result["task"]
                seconds = {"start": 1, "clip": durations[typical]}.get(task, sum(durations))
                line = f"{system:12} {threads} threads  {task:6} {'seconds' if task == 'start' else 'RTF':7}"
                line += f" wall {result['wall'] / seconds:.4f}  CPU {result['cpu'] / seconds:.4f}"
                line += f"  peak {result['megabytes']} MB"
                if task in ("clips", "joined"):
                    own_refs = refs if task == "clips" else [" ".join(refs)]
                    line += "  " + _score(own_refs, result["texts"], args.text_language, work)
                print(line, flush=True)


if __name__ == "__main__":
    _work(json.load(sys.stdin)) if sys.argv[1:] == ["--work"] else main()
