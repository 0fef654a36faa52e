"""Adapting an export to a corpus, with and without transcripts."""

import re

from asrkit.data.data_dir import DataDir
from asrkit.inference import Transcriber
from asrkit.lang.lm.ngram import load_lm
from asrkit.recipe.new.scripts import write_rounds
from tests.inference.test_transcribe import asrkit, recorded
from tests.programs import run
from tests.recipe.prepare.test_honest_splits import write


def test_rounds_keep_the_models_words_and_never_tune_on_its_labels(recipe, exports, tmp_path):
    base = exports("mmi")[1]
    for index in range(30):
        text = " ".join("HI" if bit == "1" else "LO" for bit in f"{index + 2:b}")
        recorded(tmp_path / "corpus" / f"{index}.wav", f" {text} ")
        write(tmp_path / "corpus" / f"{index}.txt", text)
    for index in range(6):
        recorded(tmp_path / "my $audio" / f"{index}.wav", " NO ION " + "HI " * index)
    folder = tmp_path / "recipe"
    flags = ["--init-from", base, "--unlabelled", tmp_path / "my $audio"]
    asrkit("new", folder, "--from", tmp_path / "corpus", *flags)

    command = [folder / "rounds.sh", "--num-epochs", 1, "--amp", "false"]
    output = run(*command, env={"ROUNDS": "1", "KEEP": "1"})
    assert "chose --lm-weight" in output and "before training" in output
    data = DataDir(folder / "data")
    assert data.sets().train == ["train", "labelled"] and len(data.texts(["labelled"])) == 6
    assert not any("ION" in text for text in data.texts([*data.sets().tuning, *data.sets().test]))

    adapted = folder / "exp" / "round-1" / "export"
    assert (adapted / "tokens.txt").read_text() == (base / "tokens.txt").read_text()
    before, after = (load_lm(each / "lm.npz") for each in (base, adapted))
    assert after.score(["HI", "LO", "HI"]) > before.score(["HI", "LO", "HI"])
    assert Transcriber(adapted).transcribe(tmp_path / "my $audio" / "1.wav").text == "NO ION HI"
    assert "Stage 1 is done" in run(*command, env={"ROUNDS": "1", "KEEP": "1"})
    assert data.sets().train == ["train", "labelled"]


def test_rounds_do_again_what_is_stale_and_lose_nothing(tmp_path):
    """The script runs as written, with a Python that only logs its calls and writes an export's folder."""
    calls = tmp_path / "calls"
    python = write(
        tmp_path / "python",
        f'#!/bin/sh\necho "$@" >> {calls}\nif [ "$3" = export ]; then mkdir -p "$5"; echo $$ > "$5/model.pt"; fi\n',
    )
    folder = tmp_path / "recipe"
    for name in ("conf/train.yaml", "data/lang_char/G.fst", "data/features/settings.json", "../audio/1.wav"):
        write(folder / name, "1")
    stamp = write(folder / "data/.stamps/manifests.train", "1")
    for script in (python, write(folder / "prepare.sh", "#!/bin/sh\n")):
        script.chmod(0o755)
    write_rounds(folder, tmp_path / "audio", None, str(python), ["train"])

    def trained(*flags, keep="0.7"):
        calls.write_text("")
        run(folder / "rounds.sh", *flags, env={"ROUNDS": "1", "KEEP": keep, "PYTHON": str(python)})
        return re.findall(r"train.py --exp-dir exp/round-(\d)", calls.read_text())

    assert trained() == ["0", "1"] and trained() == []
    assert trained(keep="0.3") == ["1"]
    write(tmp_path / "audio" / "2.wav", "2")
    assert trained(keep="0.3") == ["1"]
    assert trained("--num-epochs", 5, keep="0.3") == ["0", "1"]
    stamp.write_text("2")
    assert trained("--num-epochs", 5, keep="0.3") == ["0", "1"]
    assert len(list(folder.glob("exp/**/model.pt"))) == 8
