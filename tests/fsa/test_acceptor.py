import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from asrkit.fsa import Fsa, draw, total_scores
from tests.enumeration import assert_close

TEXT = "0 0 0 -0.25\n0 1 2 1.5\n1 1 2 0.0\n1 0 1 -inf\n1 2 -1 -0.125\n2\n"
X = torch.randn(1, 5, 3, generator=torch.Generator().manual_seed(0))


def total(graph):
    return total_scores([graph], X, [5])


def test_k2s_text_survives_a_round_trip_however_it_was_saved():
    assert Fsa.from_str(TEXT).to_str() == TEXT
    assert Fsa.from_str("\ufeff\n  " + TEXT.replace(" ", "\t ").replace("\n", "\r\n\n")).to_str() == TEXT


def test_openfst_reads_our_text_and_we_read_its():
    import kaldifst

    printed = kaldifst.compile(Fsa.from_str(TEXT).to_openfst(), acceptor=True).to_str()
    assert Fsa.from_openfst(printed, acceptor=False).to_str() == TEXT


def test_openfst_text_may_start_anywhere_and_end_in_several_states():
    graph = Fsa.from_openfst("2 0 1 0.5\n2 1 2\n0 1.0\n1")
    assert_close(total_scores([graph], torch.zeros(1, 1, 3), [1]), [np.log(np.exp(-1.5) + 1)])


def test_a_start_without_arcs_stays_the_start_in_openfst_text():
    assert total(Fsa.from_openfst(Fsa.from_str("1 1 1\n1 2 -1\n2").to_openfst())) == -np.inf


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1 a 0\n1 2 -1\n2", 'line 1 of the graph is "0 1 a 0"'),
        ("0 1 1\n1 2\n2", "line 2"),
        ("0 1 1 nan\n1 2 -1\n2", "line 1"),
        ("0 1 -2\n1", "line 1"),
        ("0 -1 1\n1", "line 1"),
        ("0 99999999999999999999 1\n1", "line 1"),
        ("0 1 1 inf\n1 2 -1\n2", r"scores holds NaN or \+inf"),
        ("0 1 1\n1 2 -1", "no final state"),
        ("0 1 -1\n1\n0 1 -1", "line 3 of the graph follows the final state"),
        ("0 5 1\n5 2 -1\n2", "must be its highest"),
        ("0 1 -1\n1 2 -1\n2", r"arc 0 \(0 -> 1\) has label -1 but does not enter"),
        ("0 1 3\n1", "enters the final state 1 without label -1"),
    ],
)
def test_a_malformed_graph_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        Fsa.from_str(text)


def test_arcs_cannot_be_changed_once_checked():
    labels = np.array([1, -1])
    graph = Fsa([0, 1], [1, 2], labels, [0, 0])
    labels[0] = 10**6
    assert graph.labels[0] == 1
    with pytest.raises(ValueError, match="read-only"):
        graph.labels[0] = 10**6
    with pytest.raises(ValueError, match="scores must be 2"):
        graph.with_scores(torch.zeros(3))


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_a_drawing_shows_symbols_as_text(tmp_path):
    draw(Fsa.from_str(TEXT), tmp_path / "graph.svg", ["<blk>", "\\N&amp;", '"] evil ["'])
    shown = {node.text for node in ElementTree.parse(tmp_path / "graph.svg").findall(".//{*}text")}
    assert shown == {
        "0",
        "1",
        "2",
        "<blk>/-0.25",
        '"] evil ["/1.5',
        '"] evil ["',
        "\\N&amp;/-inf",
        "-1/-0.125",
    }


@pytest.mark.k2
def test_graphs_and_gradients_pass_to_and_from_k2():
    import k2

    def k2_total(fsa):
        dense = k2.DenseFsaVec(X, torch.tensor([[0, 0, 5]], dtype=torch.int32))
        return k2.intersect_dense(k2.create_fsa_vec([fsa]), dense, 1e10).get_tot_scores(True, True)

    theirs = k2.ctc_graph([[1, 2, 2]])[0]
    scores = theirs.scores = torch.linspace(-1, 1, theirs.num_arcs).requires_grad_()
    ours = Fsa.from_k2(theirs)
    results = [k2_total(theirs), total(ours), k2_total(ours.to_k2())]
    grads = [torch.autograd.grad(result.sum(), scores, retain_graph=True)[0] for result in results]
    assert_close(grads[1], grads[0])
    assert_close(grads[2], grads[0])
    del theirs.aux_labels
    results += [
        total(Fsa.from_str(k2.to_str(theirs))),
        total(Fsa.from_openfst(k2.to_str(theirs, openfst=True))),
    ]
    results += [
        k2_total(k2.Fsa.from_str(ours.to_str())),
        k2_total(k2.Fsa.from_openfst(ours.to_openfst(), acceptor=True)),
    ]
    for result in results:
        assert_close(result, results[0])
