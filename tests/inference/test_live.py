"""Transducers and streams, from training to an export."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch

from asrkit.cli import main
from asrkit.core import AsrkitError
from asrkit.inference import Transcriber
from tests.programs import CONVNET, HEADS, TRANSDUCER, printed_wer, speak


@pytest.mark.parametrize("head", HEADS)
def test_one_model_decodes_whole_files_and_chunks(recipe, exports, capsys, head):
    exp, _ = exports(head)
    for flags in ([], ["--chunk-ms", 160]):
        recipe.decode(exp, *flags)
        printed = capsys.readouterr().out
        assert printed_wer(printed) < 10, flags
        if flags:
            median, late = map(
                int, re.search(r"word delay: median (\S+) ms, 90th percentile (\S+) ms", printed).groups()
            )
            # The first of three tones tells a word, which may then be shown 0.5 s before it ends.
            assert -550 < median <= late < flags[1] + 200


@pytest.mark.parametrize(
    "flags",
    [
        "greedy-search",
        "modified-beam-search",
        "modified-beam-search --lm-order 3",
        "whole-lattice-rescoring",
        "ctc-decoding",
    ],
)
def test_every_method_of_a_transducer_recognises(recipe, exports, capsys, flags):
    exp, _ = exports("transducer of characters")
    recipe.decode(exp, "--method", *flags.split())
    assert printed_wer(capsys.readouterr().out) < 15


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
@pytest.mark.parametrize("head", HEADS)
def test_a_stream_gives_the_same_words_and_times_however_the_audio_is_cut(exports, head, runtime):
    model = Transcriber(exports(head)[1], runtime=runtime, vad=False)
    samples = speak(" HI LO ION NO ", 22050)
    rng = np.random.default_rng(0)
    results = []
    for cuts in ([], np.sort(rng.integers(len(samples), size=40))):
        stream = model.stream(22050)
        partial = [stream.accept(part).text for part in np.split(samples, cuts)]
        results.append(stream.finish())
    assert results[0] == results[1] and results[0].text == "HI LO ION NO"
    assert "HI LO" in partial
    whole = model.transcribe(samples, 22050)
    assert whole.text == "HI LO ION NO"
    for result in (results[0], whole):
        assert [word.start for word in result.words] == pytest.approx([0.15, 0.6, 1.05, 1.65], abs=0.16)
    with pytest.raises(ValueError, match="has finished"):
        stream.accept(samples)


def test_words_settle_before_the_pause_that_ends_an_utterance_and_a_stream_then_holds_nothing_of_it(exports):
    stream = Transcriber(exports("mmi")[1]).stream(16000)
    sentence = " HI LO ION NO HI LO"
    for _ in range(3):
        stream.accept(speak(sentence))
        early = stream.take_settled()
        assert not any(part.ends_utterance for part in early) and any(part.words for part in early)
        stream.accept(speak(" ", pause=1.7))
        late = stream.take_settled()
        assert [part.ends_utterance for part in late].count(True) == 1 and late[-1].ends_utterance
        assert [word.text for part in early + late for word in part.words] == sentence.split()
        assert not stream.accept([]).words
    assert late[-1].words[-1].start == pytest.approx(3 * 2.85 + 2 * 1.7 - 0.3, abs=0.16)


def test_speech_without_a_pause_is_still_cut_into_utterances(exports):
    stream = Transcriber(exports("mmi")[1]).stream(16000, chunk_ms=1000)
    stream.accept(speak(" HI LO" * 50))
    assert any(part.ends_utterance for part in stream.take_settled())


def test_a_pipe_is_answered_while_it_is_open(exports, tmp_path, capsys):
    _, export = exports("transducer of phones")
    samples = (speak(" HI LO           NO ION ", 8000) * 2**15).astype("<i2")
    command = [
        sys.executable,
        "-c",
        "from asrkit.cli import main; main()",
        "transcribe",
        export,
        "-",
        "--chunk-ms",
        "320",
    ]
    with subprocess.Popen(
        [*command, "--sampling-rate", "8000"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdin.write(samples[:20000].tobytes())
        process.stdin.flush()
        assert process.stdout.readline() == b"HI LO\n"
        assert process.communicate(samples[20000:].tobytes())[0] == b"NO ION\n"
    assert process.returncode == 0

    soundfile.write(tmp_path / "a.wav", samples, 8000)
    main(["transcribe", str(export), str(tmp_path / "a.wav"), "--chunk-ms", "320", "--format", "json"])
    assert json.loads(capsys.readouterr().out)["text"] == "HI LO NO ION"


def test_what_cannot_stream_or_be_searched_is_refused_with_the_way_out(recipe, trained, exports, capsys):
    exp, export = exports("transducer of phones")
    with pytest.raises(AsrkitError, match=r"cannot stream\. Leave out --chunk-ms"):
        Transcriber(trained).stream(16000)
    with pytest.raises(AsrkitError, match="takes chunks of 40 to 10000 ms, not 20"):
        Transcriber(export).stream(16000, 20)
    with pytest.raises(AsrkitError, match="export again with --chunk-ms 640"):
        Transcriber(export, runtime="onnx").stream(16000, 640)
    for run, flags, cause in (
        (trained, ["--method", "greedy-search"], "is no transducer"),
        (exp, ["--method", "greedy-search"], "outputs phones"),
        (exp, ["--method", "nbest-rescoring", "--chunk-ms", 320], "a stream has no second pass"),
    ):
        with pytest.raises(SystemExit) as stop:
            recipe.decode(run, *flags)
        assert cause in capsys.readouterr().err + str(stop.value)


def test_a_model_of_whole_utterances_learns_to_stream(recipe, trained, tmp_path, capsys):
    recipe.train(tmp_path, "--init-from", trained, "--streaming", "--num-epochs", 3)
    recipe.decode(tmp_path, "--chunk-ms", 320)
    assert printed_wer(capsys.readouterr().out) < 10


def test_without_a_ctc_weight_the_ctc_layer_learns_and_leaves_the_encoder_alone(recipe):
    from asrkit.core.flags import parse_settings
    from asrkit.recipe.train.main import TrainConfig, build_task
    from asrkit.training import Ranks

    task = build_task(
        parse_settings(TrainConfig, recipe.train_flags("exp", *TRANSDUCER, base=CONVNET), {}), Ranks()
    )
    batch = task.train_batches(1)[0]
    output = task.acoustic.output.weight
    grads = []
    for _ in range(2):
        grads.append(
            torch.autograd.grad(
                task.loss(task.model, batch, 0).total, [task.acoustic.encoder.embed.weight, output]
            )
        )
        output.data *= 3
    assert torch.equal(grads[0][0], grads[1][0]) and not torch.equal(grads[0][1], grads[1][1])
