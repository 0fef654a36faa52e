import itertools

import numpy as np
import pytest
import torch

from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.decoding.search.transducer_search import TransducerSearch
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.lm_graphs import build_token_loop
from asrkit.models.heads.transducer import Transducer, TransducerConfig

TOKENS = ["<blk>", "\N{LOWER ONE EIGHTH BLOCK}A", "B", "C"]


def model_of(seed):
    torch.manual_seed(seed)
    transducer = Transducer(TransducerConfig(6, 8), 5, len(TOKENS)).requires_grad_(False)
    transducer.output.weight *= 8
    return transducer, TransducerSearch(
        {name: weight.numpy() for name, weight in transducer.state_dict().items()}
    )


def path_score(transducer, encoded, path, internal_lm_scale=0.0):
    """With the modules that are trained, for one class a frame."""
    tokens = [token for token in path if token]
    states = transducer.from_predictor(transducer.predict(torch.tensor([[*tokens, 0]])))[0]
    log_probs = transducer.join(transducer.from_encoder(encoded)[:, None] + states).log_softmax(2)
    internal = transducer.join(transducer.from_encoder(0 * encoded[0]) + states)[:, 1:].log_softmax(1)
    score = sum(log_probs[t, np.count_nonzero(path[:t]), token] for t, token in enumerate(path))
    return float(score - internal_lm_scale * sum(internal[u, token - 1] for u, token in enumerate(tokens)))


@pytest.mark.parametrize("seed", range(3))
def test_a_wide_search_finds_the_best_of_all_paths_through_a_graph(seed):
    transducer, search = model_of(seed)
    encoded = 2 * torch.randn(4, 5)
    costs = np.random.default_rng(seed).random((4, 4))
    source, token = np.array(list(itertools.product(range(4), range(1, 4)))).T
    graph = DecodingGraph(
        Fst.build(source, token, token, token, costs[source, token], costs[:, 0]), TOKENS, list("-ABC")
    )

    def total(path):
        tokens = [0, *(token for token in path if token), 0]
        penalties = 0.3 * path.count(0) - 0.5 * (len(tokens) - 2)
        return (
            path_score(transducer, encoded, path, 0.4)
            - 0.7 * costs[tokens[:-1], tokens[1:]].sum()
            - penalties
        )

    best = max(itertools.product(range(4), repeat=4), key=total)
    scales = {"lm_scale": 0.7, "internal_lm_scale": 0.4, "blank_penalty": 0.3, "word_penalty": -0.5}
    pipeline = Pipeline(graph, SearchConfig(beam=1000), scales, search=search)
    result = pipeline.decode(NetworkOutput(np.empty((4, 4)), encoded.numpy()), with_lattice=True)
    assert result.labels.tolist() == [token for token in best if token]
    assert result.label_frames.tolist() == np.flatnonzero(best).tolist()
    lattice = result.lattice
    totals = lattice.forward(lattice.scores(pipeline.lattice_weights), summing=False)
    assert totals[-1] == pytest.approx(total(best), abs=1e-3)


def test_greedy_search_in_a_batch_takes_each_frames_best_class_as_a_search_of_one_path_does():
    transducer, search = model_of(0)
    every_encoded = [2 * torch.randn(frames, 5) for frames in (7, 0, 12, 1)]
    outputs = [NetworkOutput(np.empty((len(each), 4)), each.numpy()) for each in every_encoded]
    pipeline = Pipeline(build_token_loop(TOKENS), SearchConfig(max_active=1), search=search)
    batched = pipeline.decode_all(outputs)
    one_by_one = pipeline.decode_all(outputs, with_lattice=True)
    for encoded, result, searched in zip(every_encoded, batched, one_by_one):
        path = []
        for t in range(len(encoded)):
            path.append(
                max(range(4), key=lambda token: path_score(transducer, encoded[: t + 1], [*path, token]))
            )
        assert [pipeline.graph.words[label] for label in result.labels] == [
            TOKENS[each] for each in path if each
        ]
        assert result.words == searched.words
    assert len(batched[2].labels) > 3
