import shutil
import sys

import lhotse
import numpy as np
import pytest

from asrkit.data.data_dir import DataDir
from tests.programs import RECIPE, run, started, wait_for


def rebuilt(capsys):
    lines = [
        line.strip()
        for line in capsys.readouterr().out.splitlines()
        if line.startswith(("  manif", "  feat", "  lang"))
    ]
    return [line.split(":")[0] for line in lines if not line.endswith("up to date")]


@pytest.mark.parametrize(
    ("storage", "copies"), [("numpy", "stored"), ("numpy", "derived"), ("lilcom", "derived")]
)
def test_plain_lhotse_loads_the_manifests_and_the_features_even_after_a_move(fresh, storage, copies):
    flags = ("--stop-stage", 2, "--speed-perturb", "--feature-storage", storage, "--speed-copies", copies)
    fresh.prepare(*flags)
    fresh.data = fresh.data.rename(fresh.folder / "moved")
    data = DataDir(fresh.data)
    ours = {utterance.id: utterance.load_features() for utterance in data.utterances(["train-clean-5"])}
    fresh.prepare(*flags)
    manifests = (
        lhotse.load_manifest(path("dev-clean")) for path in (data.recordings_path, data.supervisions_path)
    )
    lhotse.validate_recordings_and_supervisions(*manifests, read_data=True)
    cuts = lhotse.load_manifest(data.cuts_path("train-clean-5")).to_eager()
    assert len(ours) == 3 * 41 and len(data.utterances(["dev-clean"])) == 5
    assert len(cuts) == {"stored": 3 * 41, "derived": 41}[copies]
    lhotse.validate(cuts, read_data=True)
    assert len(ours["1-7-5_sp0.9"]) == pytest.approx(100 * cuts["1-7-5"].duration / 0.9, abs=1)
    for cut in cuts:
        np.testing.assert_array_equal(cut.load_features(), ours[cut.id])
    assert len([path for path in data.features_folder("train-clean-5").rglob("*") if path.is_file()]) == 2
    np.testing.assert_allclose(ours["1-7-5"], cuts["1-7-5"].compute_features(lhotse.Fbank()), atol=0.02)


def test_only_what_is_stale_is_rebuilt(fresh, capsys):
    fresh.prepare()
    assert "out of vocabulary in dev-clean-2: 0.00%" in (out := capsys.readouterr().out) and "(1 of " in out
    fresh.prepare()
    assert rebuilt(capsys) == []
    fresh.prepare("--p-order", 3, "--lm-order", 2)
    assert rebuilt(capsys) == ["lang_phone/P", "lang_phone/G", "lang_phone/LG"]
    with (fresh.folder / "my corpus" / "lexicon.txt").open("a") as stream:
        stream.write("OIL O I L\n")
    fresh.prepare()
    assert rebuilt(capsys) == ["lang_phone", "lang_phone/L", "lang_phone/P", "lang_phone/G", "lang_phone/LG"]
    (fresh.data / "lang_phone" / "normalization.yaml").write_text("case: lower")
    fresh.prepare()
    assert "oil O I L" in (fresh.data / "lang_phone" / "lexicon.txt").read_text()


def test_our_arpa_file_gives_the_same_graph_as_its_text(fresh):
    fresh.prepare()
    graph = fresh.data / "lang_phone" / "LG.npz"
    before = dict(np.load(graph))
    fresh.inputs[-2:] = ["--lm-arpa", fresh.data / "lang_phone" / "lm.arpa"]
    fresh.prepare()
    assert fresh.inputs[-1].exists()
    np.testing.assert_allclose(np.sort(np.load(graph)["cost"]), np.sort(before["cost"]), atol=2e-3)


@pytest.mark.slow
def test_a_kill_during_parallel_extraction_loses_nothing_and_leaves_no_worker(fresh, tmp_path):
    chapter = fresh.folder / "my corpus" / "LibriSpeech" / "train-clean-5" / "1" / "7"
    for index in range(100, 500):
        shutil.copy(chapter / "1-7-5.flac", chapter / f"1-7-{index}.flac")
    (chapter / "more.trans.txt").write_text("".join(f"1-7-{index} HI\n" for index in range(100, 500)))
    command = [RECIPE / "prepare.sh", *fresh.inputs, "--data-dir", "data", "--num-jobs", 2]
    command += ["--speed-copies", "stored"]
    shards, env = fresh.data / "features" / "train-clean-5", {"VIRTUAL_ENV": sys.prefix}
    with started(*command, cwd=tmp_path, env=env) as process:
        wait_for(lambda: list(shards.glob("[!.]*")), process)
    finished = {path: path.stat().st_mtime_ns for path in shards.glob("[!.]*/cuts.jsonl")}
    assert not DataDir(fresh.data).cuts_path("train-clean-5").exists()
    run(*command, cwd=tmp_path, env=env)
    assert all(path.stat().st_mtime_ns == time for path, time in finished.items()) and not list(
        fresh.data.rglob(".partial*")
    )
    utterances = DataDir(fresh.data).utterances(["train-clean-5"])
    assert len(utterances) == 3 * 441 and all(len(u.load_features()) == u.frames for u in utterances)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--corpus-dir", "/nowhere"], "/nowhere: there is no such folder"),
        (["--corpus-dir", RECIPE], "holds no part of LibriSpeech"),
        (["--lexicon", "/nowhere"], "no such file. Correct --lexicon"),
        (["--stage", 2], "corpus.json does not exist yet: stage 1 of prepare.sh makes it"),
        (["--tokens", "words"], "tokens must be phone, char, bpe_N"),
        (["--lm-prune", "0,2,1"], "never fall"),
    ],
)
def test_bad_input_gets_one_error(fresh, flags, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        fresh.prepare(*flags)


def test_later_stages_say_what_they_lack(fresh):
    fresh.prepare("--stop-stage", 1)
    with pytest.raises(SystemExit, match=r"stage 3 of prepare.sh makes it"):
        fresh.prepare("--stage", 4)
    fresh.prepare("--stage", 3, "--stop-stage", 3)
    with pytest.raises(SystemExit, match=r"G\.fst does not exist yet: stage 4"):
        fresh.prepare("--stage", 5)
    fresh.inputs[-1].write_text("bonjour le monde")
    with pytest.raises(
        SystemExit, match="no word of the text is in the lexicon, so the graph would be empty"
    ):
        fresh.prepare("--stage", 4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), r"2-7\.trans\.txt:4: the audio .*2-7-3\.flac is missing"),
        (lambda path: path.write_text("not audio"), r"2-7\.trans\.txt:4: .*2-7-3\.flac is not audio"),
        (
            lambda path: path.write_bytes(path.read_bytes()[:5000]),
            r"2-7\.trans\.txt:4: .*2-7-3\.flac holds no audio that can be decoded",
        ),
    ],
)
def test_bad_audio_is_named(fresh, damage, message):
    damage(fresh.folder / "my corpus" / "LibriSpeech" / "dev-clean" / "2" / "7" / "2-7-3.flac")
    with pytest.raises(SystemExit, match=message):
        fresh.prepare()
