from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import pytest

from asrkit.core import AsrkitError
from asrkit.core.flags import parse_settings
from asrkit.core.resuming import StoredSettings, read_stored_file, storing
from asrkit.core.settings import bounded, flatten, positional, repeated, restore_settings, variant
from tests.variants import every_way_of_saving, write


@dataclass(frozen=True)
class Round:
    radius: float = 1.0


@dataclass(frozen=True)
class Square:
    side: float = 2.0
    label: str = ""


@dataclass(frozen=True)
class Inner:
    num_epochs: int = bounded(3, 1)
    """How long to go on."""
    rate: float = 0.1
    kind: str = "round"
    shape: Any = variant("kind", {"round": Round, "square": Square})


@dataclass(frozen=True)
class Outer:
    """Does things."""

    amp: bool | None = None
    loss: Literal["ctc", "mmi"] = "mmi"
    folder: Path | None = None
    names: tuple[str, ...] = ()
    inner: Inner = field(default_factory=Inner)


def parse(*argv, **defaults):
    return flatten(parse_settings(Outer, [str(word) for word in argv], defaults))


def test_flags_beat_the_file_which_beats_the_defaults(tmp_path):
    conf = write(tmp_path / "a.yaml", "num_epochs: 5\nrate: 1e-3\n")
    found = parse("--num-epochs", 7, "--conf", conf, rate=0.5, loss="ctc")
    assert (found["num_epochs"], found["rate"], found["loss"]) == (7, 0.001, "ctc")


def test_none_empties_an_optional_list():
    assert parse("--names", "none", names=("a",))["names"] == []


def test_a_name_that_begins_with_a_tilde_and_names_no_user_is_a_plain_name():
    assert parse("--folder", "~$lexicon.txt")["folder"] == str(Path.cwd() / "~$lexicon.txt")


def test_flags_may_be_spelt_in_any_usual_way():
    assert parse("--num_epochs", 4) == parse("--num-epochs=4") != parse()
    assert [parse(*words)["amp"] for words in (["--amp"], ["--amp", "False"], ["--amp", "--rate", "-1"])] == [
        True,
        False,
        True,
    ]
    assert parse("--names", "a,b", "--loss", "CTC").items() >= {"names": ["a", "b"], "loss": "ctc"}.items()


@every_way_of_saving
def test_a_file_gives_the_same_settings_however_it_was_saved(tmp_path, saved):
    conf = write(tmp_path / "a.yaml", saved("# note\nnum-epochs: 5 # more\nnames: [no, café]\n"))
    assert parse("--conf", conf) == parse("--num-epochs", 5, "--names", "no,café")


def test_a_path_starts_from_where_it_was_written(tmp_path, monkeypatch):
    (tmp_path / "conf").mkdir()
    monkeypatch.chdir(tmp_path)
    assert parse("--folder", "x")["folder"] == str(tmp_path / "x")
    write(tmp_path / "conf" / "a.yaml", "folder: x")
    assert parse("--conf", "conf/a.yaml")["folder"] == str(tmp_path / "conf" / "x")


def test_stored_settings_come_back():
    settings = parse_settings(Outer, ["--kind", "square", "--side", "4", "--names", "a"], {})
    assert settings.inner.shape == Square(4.0)
    assert restore_settings(Outer, flatten(settings), "stored") == settings


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--num-epoch", 3], '--num-epoch: unknown setting "num_epoch". Did you mean num_epochs?'),
        (["--num-epochs", 0], "--num-epochs: num_epochs must be at least 1"),
        (["--num-epochs", 1.5], "must be a whole number"),
        (["--rate", "nan"], "must be a number"),
        (["--folder"], "--folder needs a value"),
        (["--loss", "rnnt"], "one of ctc, mmi"),
        (["--side", 1], "side does nothing with kind round. Add --kind square, or leave it out"),
        (["--kind", "oval"], "one of round, square"),
        (["3"], 'unexpected argument "3"'),
        (["--conf", "nowhere.yaml"], "nowhere.yaml: No such file"),
    ],
)
def test_bad_flags_are_explained(argv, message):
    with pytest.raises(AsrkitError, match=message):
        parse(*argv)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rate: 1\nnum_epoch: 2", "a.yaml:2: unknown setting"),
        ("rate: 1\nrate: 2", "a.yaml:2: rate is also set at .*a.yaml:1"),
        ("rate: 0,5", 'a.yaml:1: rate must be a number, not "0,5"'),
        ("rate: 1\n  loss: ctc", "a.yaml:2: "),
        ("rate=1", "a.yaml:1: write each setting as"),
        ("rate: !!python/object/apply:os.getpid []", "a.yaml:1: rate must be a number"),
        ("rate: &a [*a]", "a.yaml:1: settings do not nest"),
        ("inner:\n  rate: 1", "a.yaml:2: settings do not nest"),
    ],
)
def test_a_bad_file_is_explained_by_line(tmp_path, text, message):
    with pytest.raises(AsrkitError, match=message):
        parse("--conf", write(tmp_path / "a.yaml", text))


def test_help_shows_each_setting_with_its_value_and_its_meaning(capsys):
    with pytest.raises(SystemExit):
        parse("--num-epochs", 9, "-h")
    assert "--num-epochs  [9]\n        How long to go on." in capsys.readouterr().out


def test_a_file_inherits_from_its_base_but_not_from_itself(tmp_path):
    write(tmp_path / "base.yaml", "num_epochs: 5\nrate: 2")
    assert parse("--conf", write(tmp_path / "a.yaml", "rate: 3\nbase: base.yaml")) == parse(
        "--num-epochs", 5, "--rate", 3
    )
    write(tmp_path / "base.yaml", "base: a.yaml")
    with pytest.raises(
        AsrkitError, match=r"base\.yaml:1: the base .*a\.yaml does not exist, or is based on this file"
    ):
        parse("--conf", tmp_path / "a.yaml")


def test_a_path_may_have_windows_separators(tmp_path):
    @dataclass(frozen=True)
    class Places:
        lexicon: Path = Path()

    (tmp_path / "my files" / "a").mkdir(parents=True)
    conf = write(tmp_path / "conf.yaml", "lexicon: my files\\a\n")
    assert parse_settings(Places, [], {}, conf).lexicon == tmp_path / "my files" / "a"


def test_every_plugin_is_loaded():
    loaded = []
    parse_settings(Inner, ["--plugin", "/a.py", "--rate", "1", "--plugin=/b.py"], {}, None, loaded.append)
    assert loaded == [Path("/a.py"), Path("/b.py")]


@pytest.mark.parametrize("place", ["rate: {}", "? {}\n: 1", "base: {}"])
@pytest.mark.parametrize("kind", ["aliases", "brackets", "mappings"])
def test_yaml_that_would_exhaust_memory_or_the_stack_is_refused_with_its_line(tmp_path, place, kind):
    levels = [f"&a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    bomb = {
        "aliases": f"[&a0 [x], {', '.join(levels)}]",
        "brackets": "[" * 3000 + "]" * 3000,
        "mappings": "{a: " * 3000 + "}" * 3000,
    }
    (tmp_path / "conf.yaml").write_text("num_epochs: 1\n" + place.format(bomb[kind]))
    with pytest.raises(AsrkitError, match=r"conf\.yaml:2: settings do not nest"):
        parse_settings(Inner, ["--conf", str(tmp_path / "conf.yaml")], {})


@dataclass(frozen=True)
class Search:
    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {
        "--method beam": ("width",),
        "--lm": ("lm_scale", "cache"),
    }
    HELP_GROUPS: ClassVar[dict[str, tuple[str, ...]]] = {"First": ("method",)}

    width: int = 4
    method: Literal["greedy", "beam"] = "greedy"
    lm: Path | None = None
    lm_scale: float = 1.0
    cache: bool = False


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--width 8", "--width: width does nothing with method greedy. Add --method beam, or"),
        ("--width 4", "width does nothing"),
        ("--width 8 --method beam --method greedy", "width does nothing"),
        ("--lm-scale 2", "lm_scale does nothing without lm. Add --lm, or"),
    ],
)
def test_a_flag_without_the_one_that_it_needs_is_refused(flags, message):
    with pytest.raises(AsrkitError, match=message):
        parse_settings(Search, flags.split())


def test_a_files_setting_is_refused_unless_a_flag_has_overridden_its_condition(tmp_path):
    conf = str(write(tmp_path / "a.yaml", "revision: 2\nmethod: beam\nwidth: 8\n"))
    assert (
        parse_settings(Search, ["--conf", conf, "--method", "greedy", "--cache", "false"]).method == "greedy"
    )
    write(tmp_path / "a.yaml", "method: greedy\nwidth: 8\n")
    with pytest.raises(AsrkitError, match=r"a\.yaml:2: width does nothing"):
        parse_settings(Search, ["--conf", conf])


@dataclass(frozen=True)
class Command:
    source: str = positional("SOURCE")
    files: tuple[Path, ...] = positional("FILE")
    from_: tuple[Path, ...] = repeated()
    quiet: bool = False
    count: int = 1


def command(words):
    return parse_settings(Command, words.split(), command="tool")


def test_arguments_are_taken_as_typed_wherever_they_stand_among_the_flags():
    expected = Command(True, -2, source="none", files=(Path("a"), Path("-")))
    for words in (
        "--quiet none a --count -2 -",
        "none a - --quiet yes --count=-2",
        "--count -2 --quiet -- none a -",
    ):
        assert command(words) == expected
    assert command("s f --from /a,b --from /c").from_ == (Path("/a,b"), Path("/c"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("s", "FILE is missing"),
        ("s f --count 1 --count 2", "--count takes one value, and was given 1 and 2"),
        ("s f --from", "--from needs a value"),
        ("s f --plugin a.py", "takes no --plugin"),
    ],
)
def test_a_wrong_command_is_explained(words, message):
    with pytest.raises(AsrkitError, match=message):
        command(words)


@dataclass(frozen=True)
class Job(StoredSettings):
    FOLDER = "folder"
    OF_ONE_START = frozenset({"folder", "jobs"})
    ALTERNATIVES = (("text", "arpa"),)

    folder: Path = Path("out")
    jobs: int = 1
    order: int = 3
    beam: int = 10
    text: Path | None = None
    arpa: Path | None = None

    @classmethod
    def read_stored(cls, folder, given):
        return read_stored_file(folder / "settings.yml")


def start(recipe, flags="", **defaults):
    conf = recipe / "job.yaml"
    job = parse_settings(
        Job, flags.split(), {"folder": recipe / "out", **defaults}, conf if conf.exists() else None
    )
    with storing(job, job.folder / "settings.yml"):
        return job


def test_a_later_start_changes_only_what_it_names(tmp_path):
    start(tmp_path, "--order 4 --jobs 8 --text /t", beam=5)
    assert start(tmp_path, beam=6) == Job(tmp_path / "out", 1, 4, 5, Path("/t"))
    assert start(tmp_path, "--arpa /a --beam 7") == Job(tmp_path / "out", 1, 4, 7, None, Path("/a"))


def test_an_earlier_flag_wins_over_the_file_until_that_line_is_edited(tmp_path):
    def values_after(text, flags=""):
        write(tmp_path / "job.yaml", text)
        job = start(tmp_path, flags)
        return job.order, job.beam

    assert values_after("order: 2\nbeam: 1", "--order 4") == (4, 1)
    assert values_after("order: 2\nbeam: 2") == (4, 2)
    assert values_after("order: 5") == (5, 10)


def test_a_named_file_is_read_again_and_its_values_outlive_it(tmp_path):
    write(tmp_path / "job.yaml", "order: 1")
    start(tmp_path, f"--conf {write(tmp_path / 'mine.yaml', 'order: 2')}")
    assert start(tmp_path).order == 2
    write(tmp_path / "mine.yaml", "order: 4")
    assert start(tmp_path).order == 4
    (tmp_path / "mine.yaml").unlink()
    assert start(tmp_path).order == 4
    assert start(tmp_path, "--conf none").order == 1


def test_deleting_the_only_line_of_a_named_file_applies(tmp_path):
    start(tmp_path, f"--conf {write(tmp_path / 'mine.yaml', 'order: 2')}")
    write(tmp_path / "mine.yaml", "# order: 2")
    assert start(tmp_path).order == 3


def test_a_stored_path_keeps_its_unicode_form(tmp_path):
    start(tmp_path, "--text /Mu\N{COMBINING DIAERESIS}ller")
    assert start(tmp_path).text == Path("/Mu\N{COMBINING DIAERESIS}ller")


def test_stored_paths_follow_a_recipe_that_is_moved(tmp_path):
    (tmp_path / "old").mkdir()
    start(tmp_path / "old", f"--text {write(tmp_path / 'old' / 'text', '')}")
    assert start((tmp_path / "old").rename(tmp_path / "new")).text == tmp_path / "new" / "text"


def test_the_settings_of_a_refused_start_are_not_kept(tmp_path):
    start(tmp_path, "--order 4")
    refused = parse_settings(Job, ["--order", "9"], {"folder": tmp_path / "out"})
    with pytest.raises(AsrkitError), storing(refused, refused.folder / "settings.yml"):
        raise AsrkitError("too high")
    assert start(tmp_path).order == 4


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "order: [",
            "order: [[1]]",
            "order: 2020-13-45",
            "order: 4\n7: 1",
            "origin: 3",
            "origin: {what: 1}",
        ),
        *("origin: {flags: null}", "origin: {flags: [[a]]}", "origin: {conf: 3}", "origin: {conf_values: a}"),
    ],
)
def test_damaged_stored_settings_are_named(tmp_path, text):
    start(tmp_path)
    write(tmp_path / "out" / "settings.yml", text)
    with pytest.raises(AsrkitError, match=r"settings\.yml is damaged"):
        start(tmp_path)
