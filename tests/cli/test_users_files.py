"""Every command, aimed at a folder that holds a user's files, changes none of them.

Each command first writes a folder of its own. Seeded choices of those files then become the user's: alone in a new
folder, as if made by hand, or edited where they lie.
"""

import random
import shutil
from contextlib import suppress

import pytest

from asrkit.core.errors import AsrkitError
from tests.failing_writes import files_in
from tests.inference.test_labelling import PAUSE, SENTENCES
from tests.inference.test_one_pipeline import ONLY_TORCH, SCALES
from tests.inference.test_transcribe import asrkit, recorded
from tests.variants import write

MINE = b"\n# the user's own\n"
TRIALS = 4


@pytest.fixture(scope="module")
def commands(recipe, trained, exports, tmp_path_factory):
    """Each takes the folder to write."""
    model = exports("mmi")[1]
    pairs = tmp_path_factory.mktemp("pairs")
    for name, sentence in zip("abc", SENTENCES):
        recorded(pairs / f"{name}.wav", PAUSE + sentence + PAUSE)
        write(pairs / f"{name}.txt", sentence)

    def decode(out):
        out.mkdir(exist_ok=True)
        (out / "last.pt").symlink_to(trained / "last.pt")
        try:
            recipe.decode(out, *SCALES, "--test-sets", "dev-clean", "--write-lattices")
        finally:
            (out / "last.pt").unlink()

    return {
        "transcribe": lambda out: asrkit("transcribe", model, pairs, "--output-dir", out),
        "align": lambda out: asrkit("align", model, pairs, "--format", "srt", "--output-dir", out),
        "segment": lambda out: asrkit("segment", model, pairs, pairs, "--output-dir", out),
        "label": lambda out: asrkit("label", model, pairs, "--output-dir", out),
        "check": lambda out: asrkit("check", pairs, "--output-dir", out),
        "new": lambda out: asrkit("new", out, "--from", pairs),
        "export": lambda out: asrkit("export", trained, out, *SCALES, *ONLY_TORCH),
        "prepare.sh": lambda out: recipe.prepare("--data-dir", out, "--tokens", "bpe_12"),
        "train.py": lambda out: recipe.train(
            out, "--num-epochs", 1, "--max-duration", 60, "--num-workers", 0
        ),
        "decode.py": decode,
    }


def is_guarded(name):
    """Hidden files and the shards of features are asrkit's working files, which have no record. Logs only grow."""
    parts = name.split("/")
    if parts[0] == "log":
        return False
    return not any(part.startswith(".") for part in parts) and not (parts[0] == "features" and len(parts) > 2)


@pytest.mark.parametrize(
    "name",
    [
        "transcribe",
        "align",
        "segment",
        "label",
        "check",
        "new",
        "export",
        "prepare.sh",
        "train.py",
        "decode.py",
    ],
)
def test_no_file_of_the_users_changes(commands, tmp_path, name):
    command, out = commands[name], tmp_path / "out"
    command(out)
    written = shutil.copytree(out, tmp_path / "written")
    contents = {file: content for file, content in files_in(written).items() if is_guarded(file)}
    assert contents
    draw = random.Random(name)
    for trial in range(TRIALS):
        shutil.rmtree(out)
        chosen = draw.sample(sorted(contents), draw.randint(1, min(3, len(contents))))
        if trial % 2:
            shutil.copytree(written, out)
        mine = {file: contents[file] + MINE if trial % 2 else MINE for file in chosen} | {"notes.txt": MINE}
        for file, content in mine.items():
            (out / file).parent.mkdir(parents=True, exist_ok=True)
            (out / file).write_bytes(content)
        with suppress(SystemExit, AsrkitError):
            command(out)
        after = files_in(out)
        assert not [file for file in mine if after.get(file) != mine[file]], f"trial {trial}"


@pytest.mark.parametrize("flag", ["--output", "--html"])
def test_an_input_is_never_the_output(exports, tmp_path, flag):
    audio, text = recorded(tmp_path / "a.wav", " HI "), write(tmp_path / "a.txt", "a HI\n")
    model = exports("mmi")[1]
    commands = [["transcribe", model, audio, "--phrases", text], ["align", model, audio, text]]
    (tmp_path / "link").symlink_to(tmp_path)
    for command in commands if flag == "--output" else [["score", text, text]]:
        with pytest.raises(SystemExit, match="an input"):
            asrkit(*command, flag, tmp_path / "link" / "a.txt")
        assert text.read_text() == "a HI\n"
