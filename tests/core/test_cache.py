import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from asrkit.core.cache import cached
from asrkit.core.fingerprint import fingerprint
from asrkit.core.upgrade import upgrade_tuned_scales


@pytest.fixture(autouse=True)
def user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "asrkit"


def writer(text):
    return lambda path: path.write_text(text)


def test_different_inputs_have_different_fingerprints(tmp_path):
    def file(text):
        (tmp_path / text).write_text(text)
        return tmp_path / text

    lookalikes = [
        ((1, 23), (12, 3)),
        ((0.5, 1), (0.51,)),
        ((file("ab"), file("c")), (file("a"), file("bc"))),
        ((file("null"),), (None,)),
        ((np.zeros((2, 3)),), (np.zeros((3, 2)),)),
        ((np.zeros(2, np.int32),), (np.zeros(2, np.float32),)),
    ]
    for first, second in lookalikes:
        assert fingerprint(*first) != fingerprint(*second)
        assert fingerprint(**dict(zip("ab", first))) != fingerprint(**dict(zip("ab", second)))
    assert fingerprint(add_text=file("word")) != fingerprint(add_words=file("word"))
    before = fingerprint(tmp_path)
    (tmp_path / "ab").write_text("other")
    assert fingerprint(tmp_path) != before


def test_a_result_is_built_once_for_each_content_of_its_inputs(tmp_path):
    source = tmp_path / "text"
    path = tmp_path / "cache" / "lm.txt"
    found = []
    for number, content in enumerate("aaba"):
        source.write_text(content)
        found.append(cached(path, {"text": source}, writer(str(number))).read_text())
    assert found == ["0", "0", "2", "0"]


def test_a_failed_build_leaves_no_result(tmp_path):
    def fail(path):
        path.write_text("half")
        raise OSError("the input is missing")

    with pytest.raises(OSError, match="input is missing"):
        cached(tmp_path / "a", {"order": 1}, fail)
    assert cached(tmp_path / "a", {"order": 1}, writer("whole")).read_text() == "whole"


def test_of_several_callers_only_one_builds(tmp_path):
    builds = []

    def build(path):
        builds.append(path)
        time.sleep(0.1)
        path.mkdir()

    with ThreadPoolExecutor(3) as pool:
        results = set(pool.map(lambda _: cached(tmp_path / "a", {"order": 1}, build), range(3)))
    assert len(builds) == len(results) == 1


def test_a_new_file_replaces_only_its_own_older_versions(tmp_path):
    other = cached(tmp_path / "train-2.index", {"order": 1}, writer(""))
    cached(tmp_path / "train.index", {"order": 1}, writer(""))
    newest = cached(tmp_path / "train.index", {"order": 2}, writer(""), keep_older=False)
    assert set(tmp_path.glob("*.index")) == {other, newest}


def test_a_folder_that_cannot_be_written_does_not_stop_the_caller(tmp_path, user_cache, monkeypatch):
    blocked = tmp_path / "data"
    blocked.touch()  # unlike a permission, a file in the way stops root too
    assert cached(blocked / "a", {"order": 1}, writer("first")).parent == user_cache
    assert cached(blocked / "a", {"order": 1}, writer("second")).read_text() == "first"
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocked))
    assert cached(blocked / "a", {"order": 1}, writer("third")).read_text() == "third"


def test_scales_that_a_release_tuned_are_not_tuned_again(tmp_path):
    version = "ca4be48e385a1312"  # what the release computed for these inputs
    (tmp_path / "tuned.json").write_text(json.dumps({version: {"lm": 1}, f"phrases {version}": {"bonus": 2}}))
    upgrade_tuned_scales(tmp_path)
    inputs = {"system": "abc", "given": {}}
    assert json.loads(cached(tmp_path / "tuned.json", inputs, writer("0")).read_text()) == {"lm": 1}
    assert json.loads(cached(tmp_path / "tuned-phrases.json", inputs, writer("0")).read_text()) == {
        "bonus": 2
    }
