#!/usr/bin/env python3
"""The WER of an export in asrkit, in the real sherpa-onnx and in plain transformers, on evenly spaced utterances.

    asrkit export MODEL OUT --sherpa-onnx --hugging-face
    tools/benchmarks/using/bench_open_export.py OUT DATA_DIR dev-clean-2

All are scored as `asrkit score --normalize` scores. sherpa-onnx runs through the export's own script.
"""

from __future__ import annotations

import argparse
import json
import runpy
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asrkit.data.audio.resampling import resample
from asrkit.data.data_dir import DataDir
from asrkit.data.utterances import Utterance
from asrkit.inference import Transcriber
from asrkit.recipe.decode.open_model import score_normalized, transcribe_utterances

FORMS = ("asrkit", "onnx", "onnx-int8", "sherpa-onnx", "sherpa-onnx-int8", "transformers")
RATE = 16000


def transcribe(form: str, export: Path, utterances: Sequence[Utterance]) -> list[str]:
    audio = (resample(samples, rate, RATE) for samples, rate in map(Utterance.load_audio, utterances))
    if form.startswith("transformers"):
        import transformers

        dtype = form.partition("-")[2] or "float32"
        pipeline: Any = transformers.pipeline(
            "automatic-speech-recognition", str(export / "hugging-face"), dtype=dtype
        )
        language = json.loads((export / "export.json").read_bytes()).get("open_model", {}).get("language")
        is_whisper = pipeline.model.config.model_type == "whisper"
        options = {"generate_kwargs": {"language": language, "num_beams": 1}} if is_whisper else {}
        return [pipeline(samples, **options)["text"] for samples in audio]
    if form.startswith("sherpa-onnx"):
        folder = export / "sherpa-onnx"
        script = runpy.run_path(str(folder / "transcribe.py"))
        settings = json.loads((folder / "settings.json").read_bytes())
        recognizer = script["load_recognizer"](settings, False, form.endswith("int8"))
        return [
            " ".join(script["read_words"](script["recognize"](recognizer, each, RATE, 0))) for each in audio
        ]
    runtime = "torch" if form == "asrkit" else form
    return transcribe_utterances(Transcriber(export, runtime=runtime, vad=False), utterances)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("export", type=Path)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("set")
    parser.add_argument("--every", type=int, default=1, help="take one utterance in this many")
    parser.add_argument("--forms", nargs="+", choices=[*FORMS, "transformers-bfloat16"], default=FORMS)
    args = parser.parse_args()
    utterances = DataDir(args.data_dir).utterances([args.set], with_audio=True)[:: args.every]
    for form in args.forms:
        start = time.process_time()
        report = score_normalized(args.set, utterances, transcribe(form, args.export, utterances), None)
        print(f"{form}: {report.line()}; {time.process_time() - start:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
