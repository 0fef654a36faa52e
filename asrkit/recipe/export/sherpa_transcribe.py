"""Print `id word word ...` for each audio file. It needs: pip install sherpa-onnx soundfile"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import sherpa_onnx
import soundfile

HERE = Path(__file__).resolve().parent


def load_recognizer(settings: dict[str, Any], streaming: bool, int8: bool) -> Any:
    def model(name: str) -> str:
        in_float = HERE / f"{name}.onnx"  # a folder that was made small lacks it
        return str(in_float if in_float.exists() and not int8 else HERE / f"{name}.int8.onnx")

    if "constructor" in settings:  # an open model, or one that was fine-tuned from it
        build = getattr(sherpa_onnx.OfflineRecognizer, settings["constructor"])
        graphs = {name: model(name) for name in settings["graphs"]}
        recognizer = build(tokens=str(HERE / "tokens.txt"), **graphs, **settings["options"])
        if (HERE / "HLG.fst").exists():  # this constructor has no argument for a graph
            search = recognizer.config.ctc_fst_decoder_config
            search.graph, search.max_active = str(HERE / "HLG.fst"), max(100, settings["max_active"])
            recognizer.recognizer = type(recognizer.recognizer)(recognizer.config)
        return recognizer

    common: dict[str, Any] = {
        "tokens": str(HERE / "tokens.txt"),
        "sample_rate": settings["sample_rate"],
        "feature_dim": settings["feature_dim"],
    }
    if (HERE / "joiner.int8.onnx").exists():
        common["decoder"] = model("decoder")
        common["joiner"] = model("joiner")
        common["decoding_method"] = "greedy_search" if settings["max_active"] == 1 else "modified_beam_search"
        if streaming:
            return sherpa_onnx.OnlineRecognizer.from_transducer(encoder=model("streaming-encoder"), **common)
        return sherpa_onnx.OfflineRecognizer.from_transducer(encoder=model("encoder"), **common)

    if (HERE / "HLG.fst").exists():
        common["ctc_graph"] = str(HERE / "HLG.fst")
        common["ctc_max_active"] = max(100, settings["max_active"])
    if streaming:
        return sherpa_onnx.OnlineRecognizer.from_zipformer2_ctc(model=model("streaming-model"), **common)
    return sherpa_onnx.OfflineRecognizer.from_zipformer_ctc(model=model("model"), **common)


def recognize(recognizer: Any, samples: np.ndarray, rate: int, chunk_frames: int) -> Any:
    """Return sherpa-onnx's result for one file. If `chunk_frames` is not 0, decode it as a stream."""
    stream = recognizer.create_stream()
    stream.accept_waveform(rate, samples)
    if not chunk_frames:
        recognizer.decode_stream(stream)
        return stream.result

    # Only whole chunks are decoded, so faint noise fills the last one.
    stream.accept_waveform(rate, np.random.default_rng(0).normal(0, 1e-3, (chunk_frames + 2) * rate // 100))
    stream.input_finished()
    while recognizer.is_ready(stream):
        recognizer.decode_stream(stream)
    return recognizer.get_result_all(stream)


@functools.cache
def word_table() -> dict[int, str]:
    table = HERE / "words.txt"  # a search through HLG returns word ids
    fields = table.read_text(encoding="utf-8").split() if table.exists() else []
    return dict(zip(map(int, fields[1::2]), fields[::2]))


def read_words(result: Any) -> list[str]:
    return [word_table()[index] for index in result.words] if word_table() else result.text.split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", nargs="+", type=Path)
    parser.add_argument("--streaming", action="store_true", help="recognise a chunk at a time")
    parser.add_argument("--int8", action="store_true", help="use the 8-bit models")
    args = parser.parse_args()
    settings = json.loads((HERE / "settings.json").read_bytes())
    if args.streaming and not settings["chunk_frames"]:
        parser.error("this model was trained on whole utterances, and cannot stream")

    recognizer = load_recognizer(settings, args.streaming, args.int8)
    for path in args.audio:
        try:
            samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        except soundfile.SoundFileError as error:
            parser.error(str(error))
        result = recognize(
            recognizer, samples.mean(1), rate, settings["chunk_frames"] if args.streaming else 0
        )
        print(path.stem, *read_words(result), flush=True)


if __name__ == "__main__":
    main()
