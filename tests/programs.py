"""Running the recipes as users do, on a tiny synthetic corpus in LibriSpeech's layout."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import soundfile

ROOT = Path(__file__).resolve().parents[1]
RECIPE = ROOT / "egs" / "librispeech"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
# The tones differ only in pitch, and with the spectral front end some seeds take long to learn them.
SMALL_CONVNET = ["--width", 48, "--feedforward-dim", 96, "--num-encoder-layers", 2, "--spectral-channels", 0]
SMALL_CONVNET += ["--learning-rate", 0.01, "--amp", "false"]
TINY = ["--conf", ROOT / "tests" / "tiny.yaml", "--model-type", "convnet", *SMALL_CONVNET]
SMALL_CONVNET += ["--ctc-warmup-steps", 3]
TINY += ["--kernel-size", 3, "--max-duration", 6, "--warm-step", 5]
CONVNET = ["--conf", RECIPE / "conf" / "two_cores.yaml", "--model-type", "convnet", "--width", 48]
CONVNET += ["--feedforward-dim", 96, "--num-encoder-layers", 2, "--kernel-size", 3, "--context-every", 1]
CONVNET += ["--spectral-channels", 0]
CONVNET += ["--max-duration", 6, "--warm-step", 5, "--learning-rate", 0.01, "--augment", "false"]
CONVNET += ["--amp", "false", "--num-epochs", 10]
TRANSDUCER = ["--loss", "transducer", "--predictor-dim", 16, "--joiner-dim", 32, "--num-epochs", 20]
HEADS = {
    "mmi": ["--ctc-warmup-steps", 3],
    "transducer of phones": [*TRANSDUCER, "--ctc-weight", 0.2],
    "transducer of characters": [*TRANSDUCER, "--tokens", "char"],
}
TONES = {"L": 300, "O": 700, "H": 1300, "I": 2100, "N": 3200}
WORDS = ["LO", "HI", "NO", "ION"]


def speak(text, rate=16000, pause=0.15):
    """Return tones for the letters of `text`, each 0.15 s long, and a pause for each space."""
    parts = [
        np.sin(2 * np.pi * TONES.get(c, 0) * np.arange(round(rate * (0.15 if c in TONES else pause))) / rate)
        for c in text
    ]
    samples = np.concatenate(parts)
    return (
        0.3 * samples + np.random.default_rng(0).normal(0, 0.01 * (rate / 16000) ** 0.5, len(samples))
    ).astype(np.float32)


def make_corpus(folder):
    """Each letter is a tone. One training utterance is too short for its text, and one has an unknown word."""
    draw, rng = random.Random(0), np.random.default_rng(0)
    for part, speaker, count in (("train-clean-5", 1, 41), ("dev-clean", 2, 5), ("dev-clean-2", 3, 18)):
        chapter = folder / "LibriSpeech" / part / str(speaker) / "7"
        chapter.mkdir(parents=True)
        lines = []
        for index in range(count):
            words = draw.choices(WORDS, k=draw.randint(1, 4)) + ["OIL"] * ((speaker, index) == (1, 1))
            pitches = [TONES.get(letter, 0) for letter in f" {' '.join(words)} "]
            samples = np.concatenate(
                [np.sin(2 * np.pi * f * np.arange(draw.randint(2000, 2800)) / 16000) for f in pitches]
            )
            samples = samples[:640] if (speaker, index) == (1, 0) else samples
            soundfile.write(
                chapter / f"{speaker}-7-{index}.flac",
                0.3 * samples + rng.normal(0, 0.01, len(samples)),
                16000,
            )
            lines.append(f"{speaker}-7-{index} {' '.join(words)}\n")
        (chapter / f"{speaker}-7.trans.txt").write_text("".join(lines))
    (folder / "lexicon.txt").write_text(
        "".join(f"{word} {' '.join(word)}\n" for word in WORDS) + "NO N O O\n"
    )
    (folder / "text.txt").write_text(
        "".join(f"{' '.join(draw.choices(WORDS, k=3)).lower()}.\n" for _ in range(50))
    )
    return ["--corpus-dir", folder, "--lexicon", folder / "lexicon.txt", "--lm-text", folder / "text.txt"]


def marked(marker):
    """Return the live processes that have `marker` in their environment."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            found += [int(path.parent.name)] if marker.encode() in path.read_bytes() else []
    return found


@contextmanager
def started(*command, cwd=None, env=None):
    """Yield a running program. When it has ended, none of its descendants may be left."""
    marker = f"asrkit-test-{os.getpid()}-{time.time_ns()}"
    process = subprocess.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | {"TEST_MARKER": marker, "CUDA_VISIBLE_DEVICES": ""} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        deadline = time.monotonic() + 20
        while (left := marked(marker)) and time.monotonic() < deadline:
            time.sleep(0.1)
        for pid in left:
            os.kill(pid, signal.SIGKILL)
        process.stdout.close()
    assert not left


def run(*command, succeeds=True, **options):
    with started(*command, **options) as process:
        output, _ = process.communicate(timeout=900)
    assert (process.returncode == 0) == succeeds, output
    return output


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)


def printed_wer(output):
    """Return the rate of the first %WER line."""
    return float(output.partition("%WER")[2].split()[0])


def error_counts(output):
    """Return the errors and the words of the last %WER line."""
    fields = output[output.rindex("%WER") :].split()
    return int(fields[3]), int(fields[5].rstrip(","))
