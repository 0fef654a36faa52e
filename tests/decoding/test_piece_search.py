"""The beam search over written word pieces, for a TDT and for CTC, against enumeration."""

import dataclasses
import itertools
import math
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from string import ascii_lowercase

import numpy as np
import pytest
import torch

from asrkit.decoding.biasing.phrases import with_phrases
from asrkit.decoding.biasing.written import build_grammar_decoder, build_spotter
from asrkit.decoding.ctc_decoder import PieceTable, with_lm
from asrkit.decoding.lattices import nbest
from asrkit.decoding.pipeline import Pipeline, build_search
from asrkit.decoding.rescoring import OracleScorer
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.decoding.search.tdt import TdtHead
from asrkit.decoding.timed.words import Word
from asrkit.inference import Transcriber
from asrkit.inference.model import Model
from asrkit.lang.grammars.grammar import ListSource
from asrkit.lang.grammars.phrase_lists import phrase_grammar, read_phrases

TOKENS = ["<blk>", "▁a", "▁A", "b", "▁ab", ",", "<pad>"]
TABLE = PieceTable(TOKENS)
WRITTEN = range(1, 6)
EXHAUSTIVE = SearchConfig(beam=1e3, lattice_beam=1e3, max_contexts=10_000)
BIGRAMS = {("<s>", "a"): -0.2, ("a", "ab"): -0.1, ("ab", "</s>"): -0.3}
UNIGRAMS = {"<s>": -99, "</s>": -0.9, "a": -0.7, "ab": -0.8}
BACKOFF = -0.25


def tdt_weights(seed):
    shapes = {
        "decoder.embedding.weight": (7, 6),
        "decoder.lstm.weight_ih_l0": (24, 6),
        "decoder.lstm.weight_hh_l0": (24, 6),
        "decoder.lstm.bias_ih_l0": (24,),
        "decoder.lstm.bias_hh_l0": (24,),
        "decoder.decoder_projector.weight": (6, 6),
        "decoder.decoder_projector.bias": (6,),
        "joint.head.weight": (10, 6),
        "joint.head.bias": (10,),
    }
    rng = np.random.default_rng(seed)
    weights = {name: rng.normal(0, 0.7, shape).astype(np.float32) for name, shape in shapes.items()}
    return weights | {"durations": np.arange(3), "max_symbols_per_step": np.array(2)}


def enumerate_tdt(head, encoded):
    """Return the score of each token sequence, summed over its alignments."""
    scores = defaultdict(lambda: -np.inf)

    def walk(t, symbols, tokens, state, score):
        if t >= len(encoded):
            scores[tokens] = np.logaddexp(scores[tokens], score)
            return
        (of_tokens,), (of_durations,) = head.join(encoded[t], state)
        for duration, of_duration in enumerate(of_durations.tolist()):
            walk(t + max(1, duration), 0, tokens, state, score + of_tokens[0] + of_duration)
        for token in WRITTEN:
            after = head.predict(state, [token])
            for duration, of_duration in enumerate(of_durations.tolist()):
                step = max(duration, symbols == 1)
                walk(t + step, int(not step), (*tokens, token), after, score + of_tokens[token] + of_duration)

    walk(0, 0, (), head.start[None], 0.0)
    return scores


def enumerate_ctc(log_probs):
    scores = defaultdict(lambda: -np.inf)
    for path in itertools.product([0, *WRITTEN], repeat=len(log_probs)):
        tokens = tuple(token for token, _ in itertools.groupby(path) if token)
        scores[tokens] = np.logaddexp(scores[tokens], log_probs[range(len(path)), path].sum())
    return scores


@pytest.fixture(scope="module", params=["tdt", "piece-ctc"])
def case(request):
    """A pipeline that prunes nothing, an output, and the acoustic score of every token sequence."""
    rng = np.random.default_rng(0)
    if request.param == "tdt":
        weights, encoded = tdt_weights(0), rng.normal(size=(2, 6)).astype(np.float32)
        output, scores = NetworkOutput(encoded[:, :0], encoded), enumerate_tdt(TdtHead(weights), encoded)
    else:
        weights, output = {}, NetworkOutput(torch.tensor(rng.normal(size=(4, 7))).log_softmax(1).numpy())
        scores = enumerate_ctc(output.log_probs)
    return (
        Pipeline(TABLE.greedy_graph(), EXHAUSTIVE, search=build_search(request.param, weights)),
        output,
        scores,
    )


@pytest.fixture
def arpa(tmp_path):
    lines = ["\\data\\", "ngram 1=4", "ngram 2=3", "\\1-grams:"]
    lines += [
        f"{score} {word.upper() if word.isalpha() else word} {BACKOFF}" for word, score in UNIGRAMS.items()
    ]
    lines += [
        "\\2-grams:",
        *(f"{score} {' '.join(pair)}".replace("a", "A").replace("b", "B") for pair, score in BIGRAMS.items()),
    ]
    (tmp_path / "lm.arpa").write_text("\n".join([*lines, "\\end\\", ""]))
    return tmp_path / "lm.arpa"


def plain_words(tokens):
    return re.findall("[ab]+", "".join(TOKENS[token] for token in tokens).lower())


def grammar_of(*phrases, table=TABLE):
    return phrase_grammar(read_phrases(ListSource("list", phrases), table.tokenizer()))


def every_path(pipeline, output):
    """Return the result, and the acoustic and the LM score of each token sequence in its lattice."""
    result = pipeline.decode(output, with_lattice=True)
    paths = nbest(result.lattice, pipeline.lattice_weights, 10_000)
    assert paths.labels[0].tolist() == result.labels.tolist()
    tokens = [tuple(TOKENS.index(pipeline.graph.words[label]) for label in labels) for labels in paths.labels]
    return result, dict(zip(tokens, zip(paths.acoustic, paths.lm)))


def test_an_lm_scores_the_words_whatever_their_case_punctuation_and_pieces(case, arpa):
    pipeline, output, expected = case
    pipeline = with_lm(pipeline, arpa, TABLE.tokenizer())
    result, found = every_path(pipeline, output)
    assert found.keys() == expected.keys()  # words that the LM lacks are among them
    totals = {}
    for tokens, (acoustic, lm) in found.items():
        words = plain_words(tokens)
        if UNIGRAMS.keys() >= set(words):
            pairs = itertools.pairwise(["<s>", *words, "</s>"])
            log10 = sum(BIGRAMS.get(pair, BACKOFF + UNIGRAMS[pair[1]]) for pair in pairs)
            assert lm == pytest.approx(log10 * math.log(10), abs=1e-3)
        totals[tokens] = expected[tokens] - pipeline.scales["word_penalty"] * len(words)
        starts = sum(TOKENS[token].startswith("▁") for token in tokens)
        assert acoustic - pipeline.scales["word_penalty"] * starts == pytest.approx(totals[tokens], abs=1e-3)
        totals[tokens] += pipeline.scales["lm_scale"] * lm
    assert tuple(result.emissions.tokens) == max(totals, key=totals.get)


def test_only_a_whole_phrase_between_word_boundaries_keeps_a_bonus(case):
    pipeline, output, expected = case
    pipeline = with_phrases(
        pipeline.with_scales({"phrase_scale": 1.0}), grammar_of("A AB"), TABLE.tokenizer()
    )
    _, found = every_path(pipeline, output)
    for tokens, score in expected.items():
        matches = list(itertools.pairwise(plain_words(tokens))).count(("a", "ab"))
        assert found[tokens][0] == pytest.approx(score + matches * len("▁a▁ab"), abs=1e-3)


def test_a_pruned_lattice_has_the_result_as_its_best_path_on_any_thread(arpa):
    encoded = np.random.default_rng(1).normal(size=(60, 6)).astype(np.float32)
    search = build_search("tdt", tdt_weights(1))
    pipeline = with_lm(
        Pipeline(TABLE.greedy_graph(), search.default_config, search=search), arpa, TABLE.tokenizer()
    )
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(pipeline.decode, [NetworkOutput(encoded[:, :0], encoded)] * 2, [True] * 2)
    lattice = first.lattice
    assert first.words == second.words and len(first.labels) > 10
    assert (lattice.source < lattice.target).all() and len(lattice.source) > lattice.num_nodes
    assert lattice.label[lattice.best_arcs(pipeline.lattice_weights)].tolist() == first.labels.tolist()


def test_a_beam_search_does_not_drop_the_text_of_a_model_that_can_stay_silent_for_free(arpa):
    """Before its first token the model gives blank 0.9 on all frames but one. After it, it writes ▁ab with 0.8."""
    weights = {name: 0 * each for name, each in tdt_weights(0).items()}
    weights |= {"durations": np.arange(3), "max_symbols_per_step": np.array(2)}
    weights["decoder.embedding.weight"][1:, 0] = 9
    weights["decoder.lstm.bias_ih_l0"][[0, 6, 18]] = 9, -9, 9
    weights["decoder.lstm.weight_ih_l0"][12, 0] = 1
    weights["decoder.decoder_projector.weight"][0, 0] = 1 / math.tanh(1)
    weights["joint.head.bias"][:] = [math.log(9), -30, -30, -30, 0, -30, -30, -30, 0, -30]
    weights["joint.head.weight"][4, 0] = math.log(36)
    encoded = np.zeros((20, 6), np.float32)
    encoded[0, 0] = 1
    search = build_search("tdt", weights)
    greedy = Pipeline(TABLE.greedy_graph(), search.default_config, search=search)
    output = NetworkOutput(encoded[:, :0], encoded)
    assert greedy.decode(output).words == ["ab"] * 20
    beam = with_lm(greedy, arpa, TABLE.tokenizer()).with_scales({"word_penalty": 0.0})
    assert len(beam.decode(output).words) >= 17  # it may fall six letters behind


def test_a_scorer_chooses_from_the_nbest_list(case):
    pipeline, output, _ = case
    pipeline = with_phrases(pipeline, grammar_of("abb"), TABLE.tokenizer())
    ref = ["A,", "ab"]
    assert pipeline.decode(output).words != ref
    oracle = dataclasses.replace(pipeline, scorers=[OracleScorer(pipeline.graph)], num_paths=1000)
    assert oracle.decode(output._replace(ref=ref)).words == ref


def test_greedy_search_skips_special_tokens_and_numbers_each_tokens_word():
    weights = tdt_weights(1)
    weights["joint.head.bias"][TOKENS.index("<pad>")] = 50
    encoded = np.random.default_rng(1).normal(0, 2, (40, 6)).astype(np.float32)
    search = build_search("tdt", weights)
    pipeline = Pipeline(TABLE.greedy_graph(), search.default_config, search=search)
    result, empty = pipeline.decode_all(
        [NetworkOutput(each[:, :0], each) for each in (encoded, encoded[:0])], True
    )
    tokens, words = result.emissions.tokens, result.emissions.words
    texts = ["".join(TOKENS[token] for token in tokens[words == index]) for index in range(len(result.words))]
    assert [text.lstrip("▁") for text in texts] == result.words and len(texts) > 3
    assert set(tokens) <= set(WRITTEN) and empty.words == []


SPEECH = PieceTable(
    [
        "<blk>",
        *["▁Turn", "▁turn", "▁on", "▁off", "▁the", "▁l", "ight", "amp", ".", ","],
        *"▁'",
        *ascii_lowercase,
    ]
)


def timed(result, *_):
    return [Word(text, index, index + 1, 0.9) for index, text in enumerate(result.words)]


def hear(pieces):
    """Return a CTC output that is sure of each piece, or prefers the first of A|B."""
    logits = np.zeros((len(pieces.split()), len(SPEECH.tokens)))
    for frame, choices in enumerate(pieces.split()):
        for rank, piece in enumerate(choices.split("|")):
            logits[frame, SPEECH.tokens.index(piece)] = 15 - rank
    return NetworkOutput(torch.tensor(logits).log_softmax(1).numpy())


def test_a_grammar_corrects_near_misses_splits_at_pauses_and_rejects_other_speech():
    search = build_search("piece-ctc", {})
    free = Pipeline(SPEECH.greedy_graph(), search.default_config, search=search)
    grammar = grammar_of("turn on the light", "TURN OFF", table=SPEECH)
    decoder = build_grammar_decoder(grammar, free, SPEECH.tokenizer(), 0.08, 0.3, timed)

    def sentences(pieces):
        return [each.match.text for each in decoder.decode(hear(pieces)) if each.is_accepted]

    assert sentences("▁Turn ▁on , ▁the ▁l amp|ight .") == ["turn on the light"]
    assert sentences(f"▁Turn ▁off . {'<blk> ' * 10} ▁Turn ▁off") == ["TURN OFF"] * 2
    assert sentences("▁the ▁l amp . <blk> <blk>") == sentences("<blk> " * 8) == []


@pytest.mark.parametrize(
    ("phrases", "recognized", "written", "spotted"),
    [
        (["new york"], "In New York, yorkers", "In New York, yorkers", ["new york"]),
        (["YORK"], "York's Yorkshire 'York.'", "York's Yorkshire 'York.'", ["YORK"]),
        (["McCoy", "Jean Luc"], "Mccoy? - jean-luc.", "McCoy? - Jean Luc.", ["McCoy", "Jean Luc"]),
        (["nginx = engine ex"], "Engine Ex, then", "nginx, then", ["nginx"]),
        (["Acme Inc."], "acme inc.", "Acme Inc.", ["Acme Inc."]),
    ],
)
def test_phrases_are_found_in_written_text_which_keeps_its_punctuation(phrases, recognized, written, spotted):
    words = [Word(text, index, index + 1, 0.9) for index, text in enumerate(recognized.split())]
    spotter = build_spotter(grammar_of(*phrases, table=SPEECH), SPEECH.tokenizer(), False, 0)
    found, _ = spotter.find(words)
    assert " ".join(word.text for word in found.words) == written
    assert all(before.end <= after.start < after.end for before, after in itertools.pairwise(found.words))
    found, _ = dataclasses.replace(spotter, spots=True).find(words)
    assert [match.text for match in found.matches] == spotted


@pytest.mark.parametrize("kind", ["tdt", "ctc"])
def test_a_transcriber_of_parakeet_takes_an_lm_phrases_and_a_grammar(kind, tmp_path):
    parakeet = pytest.importorskip("tests.inference.test_parakeet")
    parakeet.write_model(tmp_path, kind)
    model = Model.load(str(tmp_path))
    audio = parakeet.sound(1.5), parakeet.RATE
    plain = Transcriber(model, vad=False, phrase_scale=5.0, beam=30)
    assert "onyx" not in plain.transcribe(*audio).text
    spotted = plain.transcribe(*audio, phrases=["Onyx"], spot=True)
    assert {match.text for match in spotted.matches} == {"Onyx"}
    assert plain.transcribe(*audio, grammar=["the on"], min_confidence=0).text.startswith("the on")
    (tmp_path / "lm.txt").write_text("ON ON ON ON ON\n" * 50)
    steered = Transcriber(model, tmp_path / "lm.txt", vad=False, lm_scale=5, word_penalty=-5, beam=30)
    assert set(re.findall(r"\w+", steered.transcribe(*audio).text)) == {"on"}
