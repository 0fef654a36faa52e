"""Neural LMs, from their training to an export."""

import itertools
import json
import math
import random
import shutil

import pytest
import torch

from asrkit.cli import main
from asrkit.core import AsrkitError
from asrkit.core.flags import parse_settings
from asrkit.inference.neural_lms import as_prose, load_neural_lm
from asrkit.lang.text.normalization import Normalizer
from asrkit.models.language import causal_lm
from asrkit.models.language.transformer_lm import TransformerLm, TransformerLmConfig
from asrkit.recipe.lm.main import LanguageModelling, LmConfig, _cross_entropy
from asrkit.recipe.lm.text import EncodedText
from asrkit.training.program import fit
from asrkit.training.ranks import Ranks
from tests.inference.test_one_pipeline import ONLY_TORCH, SCALES, decoded, transcribed
from tests.programs import WORDS, error_counts
from tests.variants import SAVED_AS, write

CPU = torch.device("cpu")
SENTENCES = [
    list(words) for size in range(4) for words in itertools.product(["LO", "NO", "ÉTÉ"], repeat=size)
]


def train_lm(folder, lines):
    (folder / "text.txt").write_text("".join(f"{line}\n" for line in lines))
    flags = (
        f"--text {folder}/text.txt --data-dir {folder}/data --exp-dir {folder}/lm --width 64 --num-layers 2"
    )
    flags += " --optimizer muon --schedule linear --learning-rate 0.01 --warm-step 5 --num-epochs 1"
    flags += " --batch-size 16 --tensorboard false --amp false"
    fit(LanguageModelling, parse_settings(LmConfig, flags.split(), {}), (), Ranks())
    return folder / "lm"


@pytest.fixture(scope="module")
def echoing(tmp_path_factory):
    """Each sentence ends with its first word, which no trigram could know."""
    draw = random.Random(0)
    words = draw.choices(WORDS, k=3200)
    return train_lm(tmp_path_factory.mktemp("lm"), [f"{word} so it is {word}" for word in words])


def hub_lm(folder, kind):
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers

    names = ["<s>", "?", ".", "One", "two", "three", "four", "five", "six"]
    names += [form for word in WORDS for form in (word.lower(), word.capitalize())]
    tokenizer = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = getattr(hf, f"{kind}Config")(vocab_size=len(names), initializer_range=0.5, **sizes)
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def one_by_one(lm, logits_of):
    totals = []
    for words in SENTENCES:
        tokens = torch.tensor(lm.encode(words))
        with torch.no_grad():
            log_probs = logits_of(tokens[None, :-1])[0].log_softmax(1)
        totals.append(float(log_probs.gather(1, tokens[1:, None]).sum()))
    return pytest.approx(totals, abs=1e-3)


def test_it_learns_what_lies_beyond_a_trigram(echoing):
    lm = load_neural_lm(echoing, CPU)
    for first, other in itertools.permutations(WORDS, 2):
        right, wrong = lm.log_probs([[first, "SO", "IT", "IS", last] for last in (first, other)])
        assert right == pytest.approx(-math.log(len(WORDS)), abs=0.3)
        assert wrong < right - 3


def test_training_attends_as_torchs_fused_kernel_does():
    torch.manual_seed(0)
    network = TransformerLm(TransformerLmConfig(width=128, num_layers=2), 50)
    for block in network.blocks:
        torch.nn.init.normal_(block.out.weight, std=0.1)
    pieces = torch.randint(50, (3, 9))
    torch.testing.assert_close(network.train()(pieces), network.eval()(pieces))


def test_the_loss_in_parts_is_that_of_the_whole():
    torch.manual_seed(0)
    logits = torch.randn(700, 4096)
    targets = torch.randint(4096, (700,))
    targets[250:520] = -100
    whole = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    torch.testing.assert_close(_cross_entropy(logits, targets), whole)


@pytest.mark.parametrize("most_nodes", [1, 20, 512])
def test_a_prefix_tree_gives_each_sentence_its_own_score(echoing, monkeypatch, most_nodes):
    monkeypatch.setattr(causal_lm, "_MAX_NODES", most_nodes)
    lm = load_neural_lm(echoing, CPU)
    assert lm.log_probs(SENTENCES).tolist() == one_by_one(lm, lm._network)


@pytest.mark.parametrize(("kind", "takes_trees"), [("GPT2", True), ("Llama", True), ("Bloom", False)])
def test_a_hugging_face_lm_gives_the_librarys_scores(tmp_path, kind, takes_trees):
    model = hub_lm(tmp_path, kind)
    lm = load_neural_lm(tmp_path, CPU)
    assert lm.takes_trees == takes_trees
    assert lm.log_probs(SENTENCES).tolist() == one_by_one(lm, lambda tokens: model(tokens).logits)


def test_a_sentence_longer_than_the_context_is_scored_in_parts(tmp_path):
    model = hub_lm(tmp_path, "GPT2")
    lm = load_neural_lm(tmp_path, CPU)
    lm.context = 3
    tokens = torch.tensor([lm.encode(["LO", "NO", "HI", "ION"])])
    parts = [tokens[:, :4], tokens[:, 3:]]
    expected = sum(-model(part, labels=part).loss.item() * (part.shape[1] - 1) for part in parts)
    assert lm.log_probs([["LO", "NO", "HI", "ION"]]) == pytest.approx([expected], abs=1e-3)


def test_what_is_no_causal_lm_is_refused(tmp_path, trained):
    hub_lm(tmp_path, "Bert")
    with pytest.raises(AsrkitError, match="does not predict text from left to right"):
        load_neural_lm(tmp_path, CPU)
    with pytest.raises(AsrkitError, match="holds no language model"):
        load_neural_lm(trained, CPU)
    with pytest.raises(AsrkitError, match="Correct --neural-lm"):
        load_neural_lm(tmp_path / "absent", CPU)


def test_prose_of_no_words_is_a_full_stop():
    assert as_prose([]) == "."


def test_the_text_is_the_same_however_it_is_saved(tmp_path):
    long_line = " ".join(["lo", "hi"] * 125)
    for saved in SAVED_AS.values():
        path = write(tmp_path / "text.txt", saved(f"No, été!\n\nhi ion\n{long_line}\n"))
        text = EncodedText(path, Normalizer(), 400, tmp_path / "data")
        assert text.num_words.tolist() == [2, 2, 83, 83, 84]
        sentences = [text.pieces._processor.decode(text.sentence(index).tolist()) for index in range(5)]
        assert sentences[:2] == ["no été", "hi ion"]
        assert " ".join(sentences[2:]) == long_line


def test_lines_that_prepare_left_out_of_the_ngram_are_not_trained_on(tmp_path):
    Normalizer().save(tmp_path / "normalization.yaml")
    (tmp_path / "text.txt").write_text("one\nThis is a test sentence.\ntwo words\nthree more words\n")
    (tmp_path / "lm_text.left_out.txt").write_text("This is a test sentence.\n")
    flags = f"--text {tmp_path}/text.txt --data-dir {tmp_path}/data --lang-dir {tmp_path} --batch-size 2"
    task = LanguageModelling(parse_settings(LmConfig, flags.split(), {}), Ranks())
    assert task._text.num_words.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [("one line\n", "fewer than two sentences"), (f"a\n{'b' * 300}\n", r"text\.txt:2: a word has over 200")],
)
def test_text_that_cannot_serve_is_named(tmp_path, content, message):
    (tmp_path / "text.txt").write_text(content)
    with pytest.raises(AsrkitError, match=message):
        EncodedText(tmp_path / "text.txt", Normalizer(), 400, tmp_path / "data")


def test_a_better_lm_than_the_ngram_mends_its_errors(recipe, trained, tmp_path, capsys):
    """The LMs weigh far too much, so the n-gram errs. The neural one has seen the references."""
    exp = shutil.copytree(trained, tmp_path / "exp", ignore=lambda *_: ["decode"])
    transcripts = [path.read_text() for path in recipe.inputs[1].rglob("[23]-7.trans.txt")]
    lm = train_lm(
        tmp_path, 40 * [line.split(" ", 1)[1] for text in transcripts for line in text.splitlines()]
    )
    flags = [*SCALES, "--neural-lm", lm, "--beam", 60, "--lattice-beam", 40, "--rescoring-scale", 30]
    flags += ["--num-paths", 20]
    recipe.decode(exp, *flags, "--rescoring-penalty", 0, "--neural-scale", 0)
    without, _ = error_counts(capsys.readouterr().out)
    recipe.decode(exp, *flags, "--rescoring-penalty", 0, "--neural-scale", 30)
    with_lm, _ = error_counts(capsys.readouterr().out)
    assert with_lm < without / 2


@pytest.mark.parametrize("kind", ["own", "GPT2"])
def test_an_export_carries_the_lm_and_its_scale(recipe, trained, echoing, tmp_path, kind):
    exp = shutil.copytree(trained, tmp_path / "exp", ignore=lambda *_: ["decode"])
    lm = tmp_path / "lm"
    if kind == "own":
        shutil.copytree(echoing, lm)
    else:
        hub_lm(lm, kind)
    flags = [*SCALES, "--neural-lm", lm, "--neural-scale", 50, "--beam", 40, "--lattice-beam", 30]
    flags += ["--num-paths", 5]
    recipe.decode(exp, *flags)
    recipe.decode(exp, *SCALES)
    main([str(word) for word in ("export", exp, tmp_path / "export", *flags, *ONLY_TORCH)])
    shutil.rmtree(lm)
    assert json.loads((tmp_path / "export" / "export.json").read_text())["scales"]["neural_scale"] == 50
    assert transcribed(recipe, tmp_path / "export", tmp_path) == decoded(exp, "epoch-8-1best-neural")
    assert decoded(exp, "epoch-8-1best-neural") != decoded(exp, "epoch-8-1best")
