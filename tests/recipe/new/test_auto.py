"""asrkit new with an open model: the trials, the choice of the head, and the plan for a machine."""

import re

import pytest
import soundfile
import yaml

from asrkit.inference import Transcriber
from asrkit.recipe.new.fine_tuning import EncoderSize, Machine, estimate_cost, plan_fine_tuning
from asrkit.recipe.new.suggestions import Facts
from tests.inference import test_downloads
from tests.inference.test_downloads import client, hub  # noqa: F401
from tests.inference.test_parakeet import sound, write_model
from tests.recipe.new.test_own_corpus import new, settings
from tests.variants import write


@pytest.fixture(scope="module")
def parakeet(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("parakeet"), "ctc", cyrillic_bias=-100)
    return folder


def corpus_known_in(folder, parakeet, known):
    """Return a corpus whose transcripts are the model's own words in the splits `known`, and others elsewhere."""
    transcriber = Transcriber(parakeet, vad=False)
    rows = ["audio,text,split"]
    folder.mkdir()
    for index, split in enumerate(["train"] * 8 + ["dev"] * 4 + ["test"] * 4):
        soundfile.write(path := folder / f"{index}.wav", sound(2, index), 16000, "FLOAT")
        heard = transcriber.transcribe(path).text
        rows.append(f"{path.name},{heard if split in known else 'mwana ' + 'ba' * index},{split}")
    return write(folder / "corpus.csv", "\n".join(rows))


def test_auto_takes_what_downloads_and_knows_the_tuning_set(parakeet, hub, client, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(test_downloads, "NAME", name := "nvidia/parakeet-tdt-0.6b-v3")
    hub.files = {path.name: path.read_bytes() for path in parakeet.iterdir()}
    corpus = corpus_known_in(tmp_path / "corpus", parakeet, ["dev"])
    output = "\n".join(client("new", "recipe", "--from", corpus, "--init-from", "auto"))
    assert re.search(rf"{name} +\d+ +0\.0 +0\.0\n", output) and "open models on up to 4 utterances" in output
    assert len(re.findall(r"not tried: .*HTTP 404", output)) == 4
    assert output.count("not tried: it knows only English") == 2  # the model writes Cyrillic too
    assert re.search(r"will take about 5 minutes on \d+ core", output)
    written = yaml.safe_load((tmp_path / "recipe/conf/train.yaml").read_text())
    assert (written["init_from"], written["tokens"]) == (name, "pretrained")


def test_a_named_model_gets_a_new_head_if_it_fails_on_the_tuning_set(parakeet, tmp_path, capsys):
    corpus = corpus_known_in(tmp_path / "corpus", parakeet, ["train", "test"])
    speech = settings(new(tmp_path / "recipe", corpus, "--init-from", parakeet)).speech
    assert (speech.tokens, speech.objective.loss) in [("char", "mmi"), ("char", "ctc")]
    output = capsys.readouterr().out
    assert "a new head, since it does not know the language" in output and "--init-from auto" not in output
    new(tmp_path / "from scratch", corpus)
    assert capsys.readouterr().out.count("--init-from auto") == 1


@pytest.mark.parametrize("own_head", [False, True])
@pytest.mark.parametrize("gpu", [False, True])
def test_a_smaller_machine_gets_a_plan_that_fits_it(own_head, gpu):
    facts = Facts(3, 30, 15, 16000, False, gpu)
    size = EncoderSize.from_config({"num_hidden_layers": 24, "hidden_size": 1024, "subsampling_factor": 8})
    large = Machine("", memory=80e9, disk=1e12, flops=1e12)
    wanted = estimate_cost(plan_fine_tuning(facts, size, own_head, large), facts, size, large)
    small = large._replace(memory=wanted.memory - 1e8)
    plan = plan_fine_tuning(facts, size, own_head, small)
    assert estimate_cost(plan, facts, size, small).memory <= small.memory
    assert plan.frozen_layers < plan.num_encoder_layers and plan.freeze_on_gpu == gpu
    assert gpu or plan_fine_tuning(facts, size, own_head, large._replace(disk=1e6)).kept_copies == 0
