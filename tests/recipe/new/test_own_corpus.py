"""asrkit new, and the recipe that it writes."""

import itertools
import os
import random
import re
import shutil
import sys
from contextlib import suppress

import numpy as np
import pytest
import yaml

from asrkit.cli import main
from asrkit.core.fingerprint import fingerprint
from asrkit.core.flags import parse_settings
from asrkit.core.outputs import RECORD
from asrkit.data.data_dir import DataDir
from asrkit.recipe import decode_main, prepare_main
from asrkit.recipe.new import suggestions
from asrkit.recipe.new.main import _format_settings
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training import Ranks
from asrkit.training.dry_run import DryRunRanks
from asrkit.training.program import fit
from tests import corpus_forms as forms
from tests.corpus_forms import Said
from tests.damage import HARMLESS, damage
from tests.programs import SMALL_CONVNET, TORCHRUN, WORDS, error_counts, run, speak
from tests.recipe.prepare.test_prepare import rebuilt
from tests.variants import write

SMALL = [*SMALL_CONVNET, "--tensorboard", "false", "--fewest-batches", 20]


def corpus(count=60, letters="LOHIN", rate=16000, space=" "):
    draw, written = random.Random(0), str.maketrans("LOHIN", letters)
    texts = [" ".join(draw.choices(WORDS, k=draw.randint(2, 4))) for _ in range(count)]
    return [
        Said(
            f"p{n % 12}_{n}",
            f"p{n % 12}",
            text.translate(written).replace(" ", space),
            np.roll(speak(f" {text} ", rate), n),  # no two are copies
            rate,
        )
        for n, text in enumerate(texts)
    ]


def new(folder, path, *flags):
    main([str(word) for word in ("new", folder, "--from", path, *flags)])
    return folder


def prepare(folder, *flags):
    prepare_main(folder, argv=[str(word) for word in ("--num-jobs", 1, "--speed-perturb", "false", *flags)])


def settings(folder, *flags):
    places = {"data_dir": folder / "data", "exp_dir": folder / "exp"}
    return parse_settings(TrainConfig, list(map(str, flags)), places, folder / "conf" / "train.yaml")


def errors_after_training(folder, capsys, *flags):
    fit(build_task, settings(folder, *flags), (), Ranks())
    decode_main(folder, ["--epoch", "best"])
    return error_counts(capsys.readouterr().out)


@pytest.mark.slow
def test_the_three_commands_work_on_a_damaged_corpus_with_an_awkward_name(tmp_path):
    source = forms.sidecars(tmp_path / "it's $(my) #1: corpus", corpus(80))
    damage(sorted(source.rglob("*.wav"))[::4])
    folder = new(tmp_path / "my recipe", source)
    env = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}
    assert "left out: truncated audio (4)" in run(
        "my recipe/prepare.sh", "--num-jobs", 1, cwd=tmp_path, env=env
    )
    run(
        *TORCHRUN, "--standalone", folder / "train.py", *SMALL, "--num-epochs", 5, "--num-threads", 1, env=env
    )
    assert error_counts(run(folder / "decode.py", "--epoch", "best", env=env))[0] <= 2
    with pytest.raises(SystemExit, match="exists already"):
        new(folder, source)


@pytest.mark.parametrize(
    ("form", "said", "chosen"),
    [
        (forms.shar, corpus(letters="我你他好们", space=""), {"feature_storage": "none"}),
        (forms.kaldi, corpus(letters="कािन्", rate=8000), {"sampling_rate": 8000}),
    ],
    ids=["Chinese in shards", "Devanagari by telephone"],
)
def test_other_scripts_and_forms_learn(tmp_path, capsys, form, said, chosen):
    folder = new(tmp_path / "recipe", form(tmp_path / "corpus", said))
    assert chosen.items() <= yaml.safe_load((folder / "conf" / "prepare.yaml").read_text()).items()
    prepare(folder)
    errors, words = errors_after_training(folder, capsys, *SMALL, "--num-epochs", 8)
    texts = DataDir(folder / "data").texts(["test"])
    assert words == sum(len(text.split() if " " in text else text) for text in texts) and errors <= words // 5


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("hours", [0.01, 5, 40, 1000])
@pytest.mark.parametrize(("letters", "pace"), [(30, 18), (30, 30), (4000, 6)])
def test_the_choices_for_any_corpus_are_settings(tmp_path, gpu, hours, letters, pace):
    facts = suggestions.Facts(hours, letters, pace, 16000, False, gpu)
    tokens = suggestions.choose_tokens(facts, None)
    lines = _format_settings("", [[tokens], *suggestions.choose_training(facts, tokens.value, None)])
    speech = parse_settings(TrainConfig, [], {}, write(tmp_path / "train.yaml", "\n".join(lines))).speech
    assert speech.tokens == ("bpe_500" if hours > 20 and letters < 100 else "char")
    assert speech.objective.loss == ("ctc" if letters > 100 else "mmi")
    assert speech.tokens != "char" or 100 / getattr(speech.model.encoder, "subsampling", 4) > 1.2 * pace


@pytest.fixture
def prepared(tmp_path):
    source = forms.sidecars(tmp_path / "corpus", corpus(36))
    HARMLESS["streamed WAV of size 0"][1](source / "p0" / "p0_0.wav")
    prepare(folder := new(tmp_path / "recipe", source))
    return folder


def test_more_ranks_get_smaller_batches_and_as_many_updates(prepared):
    config = settings(prepared, "--fewest-batches", 4, "--min-step-duration", 100)
    alone, four = (build_task(config, DryRunRanks(0, size)) for size in (1, 4))
    assert alone.batches.batching.max_duration == pytest.approx(4 * four.batches.batching.max_duration)
    assert 4 <= len(alone.train_batches(1)) <= len(four.train_batches(1)) <= 8


def test_after_a_move_or_an_edit_only_what_is_stale_is_rebuilt(prepared, capsys):
    capsys.readouterr()
    prepare(prepared)
    assert rebuilt(capsys) == []
    folder = prepared.rename(prepared.with_name("moved"))
    task = build_task(settings(folder, "--on-the-fly-feats"), Ranks())
    for each in DataDir(folder / "data").utterances(["train", "tuning", "test"], with_audio=True):
        np.testing.assert_allclose(task.loader(each), each.load_features(), atol=1e-4)
    shards = {path: path.stat().st_mtime_ns for path in folder.glob("data/features/*/*/cuts.jsonl")}
    prepare(folder)
    assert not any("lang" in step for step in rebuilt(capsys))
    assert shards and all(path.stat().st_mtime_ns == time for path, time in shards.items())
    rules = folder / "conf" / "normalization.yaml"
    rules.write_text(rules.read_text().replace("substitutions: []", 'substitutions: ["ion -> oil"]'))
    prepare(folder)
    assert (
        all("lang" in step for step in rebuilt(capsys))
        and "OIL" in (folder / "data/lang_char/words.txt").read_text()
    )


def test_separate_jobs_give_the_features_of_one_run(prepared, capsys, monkeypatch):
    monkeypatch.setattr("asrkit.data.extraction._SHARD_SIZE", 8)
    data, stage = DataDir(prepared / "data"), ("--stage", 2, "--stop-stage", 2)
    whole = {each.id: each.load_features() for each in data.utterances(["train"])}
    shutil.rmtree(data.folder / "features")
    for job in ("3/3", "1/3"):
        prepare(prepared, *stage, "--feature-job", job)
    made = {path: path.stat().st_mtime_ns for path in data.folder.glob("features/train/*")}
    assert len(made) == 3 and not data.cuts_path("train").exists()
    prepare(prepared, *stage)
    assert all(path.stat().st_mtime_ns == time for path, time in made.items())
    np.testing.assert_equal({each.id: each.load_features() for each in data.utterances(["train"])}, whole)
    with pytest.raises(SystemExit, match="feature_job must be K/N"):
        prepare(prepared, *stage, "--feature-job", "0/3")


def test_swapped_transcripts_fit_worst(recipe, trained, tmp_path, capsys):
    said = corpus(24)
    said[3], said[8] = said[3]._replace(text=said[8].text), said[8]._replace(text=said[3].text)
    main(["check", str(forms.nemo(tmp_path, said)), "--model", str(trained), "--worst", "2"])
    assert set(re.findall(r"\d  (p\d+_\d+)  ", capsys.readouterr().out)) == {said[3].id, said[8].id}


def test_a_stop_at_any_write_loses_nothing(prepared, monkeypatch):
    def stored():
        return {
            p: fingerprint(p)
            for p in prepared.glob("data/**/*")
            if p.is_file() and "cuts_" not in p.name and p.name != RECORD
        }

    clean, replace = stored(), os.replace
    shutil.rmtree(prepared / "data")
    monkeypatch.setattr("asrkit.corpus.checking.report.draw_histograms", lambda _, path: path.touch())
    for allowed in itertools.count(1):
        left = itertools.count(allowed, -1)
        monkeypatch.setattr(
            os, "replace", lambda *paths, left=left: replace(*paths) if next(left) else sys.exit(9)
        )
        with suppress(SystemExit):
            prepare(prepared)
            break
    assert allowed > 8 and {path.name for path, version in stored().items() ^ clean.items()} == {
        "histograms.png"
    }
