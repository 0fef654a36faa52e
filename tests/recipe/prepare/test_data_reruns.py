"""A rerun of prepare.sh changes only what the user named, loses no file, and keeps held-out text from the LM."""

import pytest

from asrkit.cli import main
from asrkit.core.outputs import RECORD
from asrkit.data.data_dir import DataDir
from asrkit.inference.methods import lm_source
from asrkit.lang.lm.lm_files import lm_lines
from asrkit.recipe import prepare_main
from tests.recipe.prepare.test_honest_splits import record, table, write

TEST = "we hid a zebra in the old barn today"
TUNING = "a yak ate hay"
TRAINING = ["the quick brown fox", "jumps over a lazy dog", "go home"]


class Recipe:
    def __init__(self, folder, training=TRAINING):
        self.folder = folder
        numbers = iter(range(100))
        for name, texts in (("train", training), ("dev", [TUNING]), ("test", [TEST, "go home"])):
            rows = []
            for text, n in zip(texts, numbers):
                rows.append(
                    (
                        record(folder.parent / f"corpus/{n}.wav", n, False, [0.01 * (n + 1)] * 16000),
                        text,
                        name,
                    )
                )
            table(folder.parent / f"corpus/{name}.csv", rows)
        self.conf = write(folder / "conf/prepare.yaml", "corpus: ../../corpus\ntokens: char\nnum_jobs: 1\n")

    @property
    def lang(self):
        return self.folder / "data" / "lang_char"

    def prepare(self, *flags):
        prepare_main(self.folder, argv=[str(word) for word in ("--stop-stage", 4, *flags)])
        return set((self.lang / "lm.arpa").read_text().split())

    def make_earlier(self):
        """Remove what the last release did not write."""
        data = DataDir(self.folder / "data")
        for path in (data.settings_path, data.split_path, *data.folder.rglob(RECORD)):
            path.unlink()


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    monkeypatch.setattr("asrkit.corpus.checking.report.draw_histograms", lambda _, path: path.touch())  # slow


@pytest.fixture
def own(tmp_path):
    return Recipe(tmp_path / "recipe")


@pytest.mark.parametrize("given_by", ["flag", "conf", "an earlier release"])
def test_added_words_join_the_lm_that_was_given_before(own, tmp_path, given_by):
    text = write(tmp_path / "text.txt", "a red kite\n")
    other = write(tmp_path / "other.yaml", f"base: {own.conf}\nlm_text: text.txt\n")
    own.prepare(*(("--conf", other) if given_by == "conf" else ("--lm-text", text, "--lm-keeps-held-out")))
    if given_by == "an earlier release":
        own.make_earlier()
    assert {"KITE", "OTTER"} <= own.prepare("--add-words", write(own.folder / "words.txt", "otter\n"))
    own.folder = own.folder.rename(tmp_path / "moved")
    other.write_text(other.read_text().replace("/recipe/", "/moved/"))
    assert {"KITE", "OTTER"} <= own.prepare()
    assert own.prepare("--lm-text", "none") & {"KITE", "OTTER"} == {"OTTER"}


def test_a_kept_flag_yields_to_an_edit_or_an_alternative_and_a_refused_one_is_not_kept(own, tmp_path):
    own.prepare("--lm-text", write(tmp_path / "kite.txt", "a red kite\n"))
    arpa = write(tmp_path / "kite.arpa", (own.lang / "lm.arpa").read_text())
    with pytest.raises(SystemExit, match="add_text needs an LM that is estimated here"):
        own.prepare("--lm-arpa", arpa, "--add-text", tmp_path / "kite.txt")
    assert "KITE" in own.prepare()
    write(own.conf, own.conf.read_text() + f"lm_text: {write(tmp_path / 'owl.txt', 'an owl')}\n")
    assert own.prepare() & {"KITE", "OWL"} == {"OWL"}


@pytest.mark.parametrize("source", ["transcripts", "--lm-text", "--add-text"])
def test_no_lm_learns_a_tuning_or_test_sentence(tmp_path, source):
    lines = [*TRAINING, TEST.capitalize() + "!", TUNING, f"Yes, {TEST}. No."]
    own = Recipe(tmp_path / "recipe", lines[:-1] if source == "transcripts" else TRAINING)
    flags = [] if source == "transcripts" else [source, write(tmp_path / "text.txt", "\n".join(lines))]

    def bigrams():
        arpa = (own.lang / "lm.arpa").read_text()
        return [each for each in ("A ZEBRA", "A YAK", "GO HOME", "BROWN FOX") if each in arpa]

    own.prepare(*flags)
    assert bigrams() == ["GO HOME", "BROWN FOX"]
    for copy in own.lang.glob("lm_*[st].txt"):
        if "left_out" not in copy.name:
            copy.unlink()
    own.prepare()
    assert bigrams() == ["GO HOME", "BROWN FOX"]
    assert list(lm_lines(lm_source(DataDir(own.lang.parent), own.lang, None))) == TRAINING


def test_a_folder_whose_first_run_was_refused_is_not_taken_for_an_earlier_releases(tmp_path):
    own = Recipe(tmp_path / "recipe", [*TRAINING, TEST])
    with pytest.raises(SystemExit, match="phones need pronunciations"):
        own.prepare("--tokens", "phone")
    own.prepare()
    assert "A ZEBRA" not in (own.lang / "lm.arpa").read_text()


def test_a_rerun_says_that_it_reads_an_earlier_conf_in_place_of_the_recipes(own, tmp_path, capsys):
    other = write(tmp_path / "other.yaml", f"base: {own.conf}\n")
    prepare_main(own.folder, argv=["--stop-stage", "0", "--conf", str(other)])
    assert not capsys.readouterr().out
    prepare_main(own.folder, argv=["--stop-stage", "0"])
    assert f"--conf={other}" in capsys.readouterr().out


def test_a_closed_set_of_commands_stays_in_the_lm(tmp_path):
    own = Recipe(tmp_path / "recipe", [TEST, TUNING, *TRAINING] * 3)
    own.prepare()
    assert "A ZEBRA" in (own.lang / "lm.arpa").read_text()


def test_an_upgrade_changes_neither_the_lm_nor_the_training_set(tmp_path):
    own = Recipe(tmp_path / "recipe", [*TRAINING, TEST, "[noise]"])
    rules = write(tmp_path / "rules.yaml", "marks: remove\n")
    write(own.conf, own.conf.read_text() + f"normalization: {rules}\n")
    own.prepare("--lm-keeps-held-out", "--empty-texts", "drop")
    own.make_earlier()
    files = [own.lang / "G.fst", DataDir(own.lang.parent).cuts_path("train")]
    times = [path.stat().st_mtime_ns for path in files]
    own.prepare()
    own.prepare()
    assert "A ZEBRA" in (own.lang / "lm.arpa").read_text()
    assert [path.stat().st_mtime_ns for path in files] == times


@pytest.mark.parametrize(
    "name",
    [
        "lang_char/tokens.txt",
        "lang_char/bpe.model",
        "lang_char/lm.arpa",
        "manifests/supervisions_train.jsonl.gz",
        "features/cuts_test.jsonl.gz",
        "check/report.txt",
    ],
)
def test_a_file_that_was_brought_along_is_not_replaced(own, name):
    path = write(own.folder / "data" / name, "mine")
    for _ in range(2):
        with pytest.raises(SystemExit, match=f"{name} is not recorded as written by asrkit"):
            own.prepare()
    assert path.read_text() == "mine"


def test_the_rules_may_be_edited_and_other_edits_are_kept(own):
    notes = write(own.folder / "data/features/train/notes.txt", "mine")
    own.prepare()
    write(own.lang / "normalization.yaml", "case: lower\n")
    assert "fox" in own.prepare() and notes.read_text() == "mine"
    edited = write(own.lang / "lm.arpa", "mine")
    with pytest.raises(SystemExit, match=r"lm\.arpa was changed after asrkit wrote it"):
        own.prepare("--lm-order", 2)
    assert edited.read_text() == "mine"


def test_check_keeps_a_users_report(own, tmp_path):
    report = write(tmp_path / "out" / "report.txt", "mine")
    with pytest.raises(SystemExit, match="would be lost"):
        main(["check", str(tmp_path / "corpus"), "--output-dir", str(report.parent)])
    assert report.read_text() == "mine"
