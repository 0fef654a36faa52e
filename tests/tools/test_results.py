"""tools/results.sh: its downloads, its page, and the weights that it decodes with."""

import hashlib
import io
import re
import shutil
import sys
import tarfile
import urllib.parse
import zipfile

import pytest
import soundfile

from asrkit.core import AsrkitError
from asrkit.inference.neural_lms import load_neural_lm
from tests.local.test_download import archive, server  # noqa: F401
from tests.programs import ROOT, run
from tools.results import inputs
from tools.results.__main__ import main, split_page
from tools.results.inputs import Inputs, split_sentences
from tools.results.running import Output, Runner
from tools.results.tables import TABLES

PAGE = ROOT / "docs" / "results.md"
KEPT = ROOT / "egs" / "librispeech" / "results"


def test_a_novel_becomes_sentences_in_librispeechs_spelling():
    novel = "CHAPTER I\n\n“Mr. O’Hara isn't at the\nhôtel—yet!” said Mrs. Gray. 'No.' She was high-spirited."
    assert list(split_sentences(novel)) == [
        "CHAPTER I",
        "MISTER O'HARA ISN'T AT THE HOTEL YET",
        "SAID MISSUS GRAY",
        "SHE WAS HIGH SPIRITED",
    ]


@pytest.fixture
def mirror(server, monkeypatch):  # noqa: F811
    """A site with a small file in place of each download."""
    novels = f"100_english_novels-{inputs.NOVELS.rsplit('/', 1)[1].removesuffix('.tar.gz')}"
    rooms = io.BytesIO()
    with zipfile.ZipFile(rooms, "w") as files:
        for name in ("RVB2014_type1_rir_a.wav", "RVB2014_type1_noise_a.wav", "rir_list"):
            files.writestr(f"RIRS_NOISES/real_rirs_isotropic_noises/{name}", name)
    contents = {url: url.encode() for url in inputs.CHECKSUMS} | {inputs.ROOMS: rooms.getvalue()}
    contents[inputs.NOVELS] = archive(
        {
            f"{novels}/corpus/b.txt": b"The end.",
            f"{novels}/corpus/a.txt": b"It began. It rained.",
            f"{novels}/README.md": b"Not a novel.",
        }
    )
    for url, content in contents.items():
        server.files[urllib.parse.urlsplit(url).path] = content
        if inputs.CHECKSUMS[url]:
            monkeypatch.setitem(inputs.CHECKSUMS, url, hashlib.sha256(content).hexdigest())
    return server


def test_each_input_is_downloaded_once(mirror, tmp_path):
    for _ in range(2):
        Inputs(tmp_path, mirror.url).fetch_language()
        Inputs(tmp_path, mirror.url).fetch_scenes()
    assert len(mirror.asked) == len(inputs.CHECKSUMS)
    assert (tmp_path / "novels.txt").read_text() == "IT BEGAN\nIT RAINED\nTHE END\n"
    assert (tmp_path / "cmudict.dict").read_text() == inputs.CMUDICT
    assert [path.name for path in (tmp_path / "rooms").iterdir()] == ["RVB2014_type1_rir_a.wav"]
    assert {path.read_text() for path in (tmp_path / "music").iterdir()} == set(inputs.MUSIC)


def test_a_changed_download_is_refused_and_leaves_no_half_of_an_input(mirror, tmp_path):
    mirror.files[urllib.parse.urlsplit(inputs.MUSIC[1]).path] = b"another piece"
    with pytest.raises(AsrkitError, match="did not have the published checksum"):
        Inputs(tmp_path, mirror.url).fetch_scenes()
    assert not (tmp_path / "music").exists()


def test_a_command_runs_until_it_has_succeeded_once(tmp_path):
    script = tmp_path / "count.py"
    script.write_text(
        "with open('runs', 'a') as runs: runs.write('x'); print(runs.tell()); exit(runs.tell() < 2)"
    )
    runner = Runner(tmp_path, Inputs(tmp_path))
    with pytest.raises(AsrkitError, match=r"has failed, and .*\.txt says why"):
        runner(f"{sys.executable} inputs/count.py")
    assert [runner(f"{sys.executable} inputs/count.py").text for _ in range(2)] == ["2\n", "2\n"]


@pytest.mark.parametrize("name", TABLES)
def test_the_page_has_the_commands_and_rows_that_the_script_writes(name, mirror, tmp_path):
    class Silent(Runner):
        def __call__(self, command):
            return Output("1 parameters: WER 1 (95% interval 1 to 1), CER 1\n%WER 1 [ 1 / 1", 1)

    written = "\n".join(TABLES[name].write(Silent(tmp_path, Inputs(tmp_path, mirror.url)), False))
    _, table, _ = split_page(PAGE, name)
    commands, rows = written.split("```\n")
    assert table.startswith(commands)
    first_cells = r"(?m)^\| (.*?) \|"
    assert name == "conditions" or re.findall(first_cells, table) == re.findall(first_cells, rows)


def test_a_table_that_needs_training_is_not_written_without_the_flag(capsys):
    with pytest.raises(SystemExit):
        main(["--only", "encoders"])
    assert "encoders needs --train" in capsys.readouterr().err


def test_the_kept_lm_prefers_english():
    right, wrong = load_neural_lm(KEPT / "novels_lm.pt").log_probs(
        [words.split() for words in ("SHE OPENED THE DOOR AND WENT IN", "SHE OPENED THE DOOR IN WENT AND")]
    )
    assert right > wrong + 5


def few_utterances(shared, folder):
    """Write the first chapter's first six utterances of each part, and return the words of their transcripts."""
    words = set()
    for path in sorted(shared.glob("data/mini_librispeech.*")):
        with tarfile.open(path) as tar:
            chapters = {
                name.split("/")[1]: name
                for name in sorted(tar.getnames())[::-1]
                if name.endswith(".trans.txt")
            }
            for name in chapters.values():
                lines = tar.extractfile(name).read().decode().splitlines()[:6]
                (folder / name).parent.mkdir(parents=True)
                (folder / name).write_text("\n".join(lines))
                for key, *said in map(str.split, lines):
                    audio = f"{name.rsplit('/', 1)[0]}/{key}.flac"
                    samples, rate = soundfile.read(io.BytesIO(tar.extractfile(f"{audio}.opus").read()))
                    soundfile.write(folder / audio, samples.clip(-1, 1), rate)
                    words.update(said)
    return words


@pytest.mark.slow
def test_the_kept_model_hears_real_speech_and_its_table_is_written(shared, unpacked, tmp_path):
    folder = shutil.copytree(unpacked("scenes"), tmp_path / "inputs")
    words = sorted(few_utterances(shared, folder))
    entries = (unpacked("lm_text") / "cmudict.dict").read_text().splitlines()
    kept = [line for index, line in enumerate(entries) if index % 50 == 0 or line.split()[0].upper() in words]
    (folder / "cmudict.dict").write_text("\n".join(kept))
    for name in ("novels.txt", "librispeech-vocab.txt"):  # no word order is known
        (folder / name).write_text("\n".join(words))
    page = shutil.copy(PAGE, tmp_path / "page.md")

    folders = ["--inputs", folder, "--work-dir", tmp_path / "work", "--page", page]
    run(ROOT / "tools" / "results.sh", "--only", "conditions", "--opus", *folders)

    before, table, after = split_page(page, "conditions")
    assert (before, after) == split_page(PAGE, "conditions")[::2]
    rates = {name: float(rate) for name, rate in re.findall(r"(?m)^\| (\w.*?) +\| +([\d.]+) \|", table)}
    assert rates["clean"] < 50  # the small model, with an LM that knows no word order
    assert rates["babble at 10 dB"] > rates["clean"]
    assert table.endswith("This speech went through Opus.")
