import re
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy import stats

from asrkit.cli import main
from asrkit.scoring.error_rates import compare, interval
from asrkit.scoring.pages import page_lines
from asrkit.scoring.report import Report, table_lines
from tests.variants import write


def test_the_interval_and_the_paired_test_agree_with_scipy():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 30, 150)
    first, second = rng.binomial(sizes, 0.2), rng.binomial(sizes, 0.225)
    theirs = stats.bootstrap(
        (first, sizes), lambda e, n: 100 * e.sum() / n.sum(), paired=True, method="percentile", random_state=0
    )
    assert interval(first, sizes) == pytest.approx(tuple(theirs.confidence_interval), abs=0.1)
    p = stats.permutation_test((second - first,), np.sum, permutation_type="samples", random_state=0).pvalue
    assert compare(first, second, sizes).p_value == pytest.approx(p, abs=0.02)
    assert compare(first, first, sizes) == (0, (0, 0), 1)


def files(folder, **texts):
    return [str(write(folder / name, text)) for name, text in texts.items()]


def test_details_name_speakers_and_confusions(tmp_path, capsys):
    ref, hyp, speakers = files(
        tmp_path, ref="u a b c\nv a d\nw d", hyp="u x b c\nv x\nw d", utt2spk="u one\nv two\nw two"
    )
    main(["score", ref, hyp, "--details", "--cer", "--utt2spk", speakers])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1].startswith("%CER 44.44 [ 4 / 9") and lines[2].startswith("WER 50.00 (95% interval")
    assert lines[6].startswith("%WER 66.67") and lines[6].endswith("two") and lines[7].endswith("one")
    assert lines[9:] == ["Substituted most often:", "2 a -> x", "", "Deleted most often:", "1 d"]


@pytest.mark.parametrize(("wrong", "verdict"), [(2, "may be chance"), (12, "good is better")])
def test_two_systems_are_compared(tmp_path, capsys, wrong, verdict):
    right = "".join(f"{i} a b\n" for i in range(20))
    main(["score", *files(tmp_path, ref=right, good=right, bad=right.replace("b", "c", wrong))])
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith(f"bad less good: +{2.5 * wrong:.2f} points") and last.endswith(verdict)


def test_the_page_puts_the_worst_first_and_keeps_text_as_text(tmp_path):
    odd = "<script>alert('&amp;')</script>"
    ref, hyp, speakers = files(
        tmp_path, ref=f"fine a\n{odd} {odd} b", hyp=f"fine a\n{odd} <img> c", who=f"{odd} {odd}"
    )
    main(["score", ref, hyp, "--utt2spk", speakers, "--html", str(tmp_path / "page.html")])
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert (tags.count("script"), tags.count("img"), tags.count("link")) == (1, 0, 0)
    assert texts.count(odd) + texts.count(f"{odd} (1)") == 5 and texts.index("<img>") < texts.index("fine")


def test_speakers_are_resampled_where_there_are_enough():
    rng = np.random.default_rng(0)
    errors = rng.binomial(10, rng.uniform(0, 0.6, (20, 1)), (20, 15))  # [speakers, utterances]
    refs = {f"{speaker} {n}": ["a"] * 10 for speaker, n in np.ndindex(errors.shape)}
    hyps = {key: ["a"] * (10 - count) for key, count in zip(refs, errors.flat)}

    def scipy_interval(rates):
        found = stats.bootstrap((rates,), np.mean, method="percentile", random_state=0).confidence_interval
        return pytest.approx(tuple(found), abs=0.4)

    speakers = {key: key.split()[0] for key in refs}
    report = Report("", refs, hyps, speakers)
    assert report.interval() == scipy_interval(10 * errors.mean(1))
    assert next(report.rates()).endswith("over 20 speakers)")
    few = {key: str(int(name) % 2) for key, name in speakers.items()}
    assert Report("", refs, hyps, few).interval() == scipy_interval(10.0 * errors.ravel())


def test_a_gain_on_one_speaker_alone_may_be_chance():
    refs = {f"{speaker} {n}": ["a"] for speaker in range(10) for n in range(20)}
    hyps = {key: words for key, words in refs.items() if not key.startswith("0")}
    speakers = {key: key.split()[0] for key in refs}
    worse = Report("worse", refs, hyps, {})
    assert Report("new", refs, refs, {}).comparison(worse).endswith("new is better")
    assert Report("new", refs, refs, speakers).comparison(worse).endswith("may be chance")
    assert worse.comparison(Report("new", refs, refs, speakers)).endswith("may be chance")


def test_a_rate_against_a_teachers_labels_is_never_called_wer(tmp_path):
    report = Report("dev", {"u": ["a", "b"]}, {"u": ["a", "x"]}, {"u": "Ann"}, by_teacher=True)
    assert report.line() == "%disagreement with the teacher 50.00 [ 1 / 2, 0 ins, 0 del, 1 sub ] dev"
    page = page_lines(tmp_path, report, report)
    for lines in (report.summary(), report.error_lines(), table_lines({"clean": report}), page):
        text = "\n".join(lines)
        assert "disagreement with the teacher" in text and not re.search(r"\b[WC]ER\b", text)
