import os
import shutil

import pytest

from asrkit.core.errors import AsrkitError
from asrkit.core.outputs import RECORD, OutputFolder, check_output_file


def write(folder, name, text, **more):
    with OutputFolder(folder, "--output-dir", **more).writing(folder / name):
        (folder / name).write_text(text)


def test_a_named_file_is_replaced_unless_it_is_an_input_or_no_file(tmp_path):
    ref, other = tmp_path / "ref.txt", tmp_path / "other.txt"
    ref.touch()
    other.touch()
    (tmp_path / "link").symlink_to(ref)
    os.mkfifo(tmp_path / "pipe")
    check_output_file(other, "--html", [ref, tmp_path / "gone"])
    check_output_file(tmp_path / "new", "--html", [ref])
    for name, cause in [("ref.txt", "an input"), ("link", "an input"), (".", "a folder"), ("pipe", "a pipe")]:
        with pytest.raises(AsrkitError, match=f"--html .*{cause}"):
            check_output_file(tmp_path / name, "--html", [ref])


def test_asrkit_replaces_its_own_file_even_in_a_copy_of_the_folder(tmp_path):
    write(tmp_path / "out", "a.txt", "first")
    shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copy)
    write(tmp_path / "copy", "a.txt", "second")
    assert (tmp_path / "copy/a.txt").read_text() == "second"


def test_a_file_that_the_user_made_or_changed_or_gave_as_input_is_kept(tmp_path):
    (tmp_path / "made.txt").write_text("mine")
    write(tmp_path, "changed.txt", "mind")
    (tmp_path / "changed.txt").write_text("mine")
    write(tmp_path, "input.txt", "mine")
    for name, cause in [("made", "not recorded"), ("changed", "was changed"), ("input", "is an input")]:
        with pytest.raises(AsrkitError, match=f"{name}.txt .*{cause}.*another --output-dir"):
            write(tmp_path, f"{name}.txt", "guess", inputs=[tmp_path / "input.txt"])
        assert (tmp_path / f"{name}.txt").read_text() == "mine"


def test_a_folder_stands_for_every_file_within_it(tmp_path):
    with OutputFolder(tmp_path).writing(tmp_path / "lm"):
        (tmp_path / "lm").mkdir()
        (tmp_path / "lm/key.npy").touch()
    OutputFolder(tmp_path).check(tmp_path)
    (tmp_path / "lm/notes.txt").touch()
    with pytest.raises(AsrkitError, match=r"lm/notes\.txt"):
        OutputFolder(tmp_path).check(tmp_path)


def test_an_earlier_releases_file_is_replaced_once_and_guarded_from_then_on(tmp_path):
    (tmp_path / "a.txt").write_text("old")
    write(tmp_path, "a.txt", "new", by_earlier_release=lambda path: True)
    (tmp_path / "a.txt").write_text("mine")
    with pytest.raises(AsrkitError, match="was changed"):
        write(tmp_path, "a.txt", "newer", by_earlier_release=lambda path: True)


def test_the_next_run_replaces_what_a_killed_one_left(tmp_path):
    out, killed = tmp_path / "out", tmp_path / "killed"
    with OutputFolder(out).writing(out / "a.txt"):
        (out / "a.txt").write_text("hal")
        shutil.copytree(out, killed)
    with (killed / RECORD).open("a") as stream:
        stream.write('\n["a.txt", "12')
    write(killed, "a.txt", "whole")
    assert (killed / "a.txt").read_text() == "whole"
