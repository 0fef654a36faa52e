import pytest

from asrkit.cli import main
from tests.variants import write


def test_case_and_punctuation_are_named_and_can_be_ignored(tmp_path, capsys):
    ref = write(tmp_path / "ref", "a1 Open the north gate.\na2 The train is late, again.")
    hyp = write(tmp_path / "hyp", "a1 OPEN THE NORTH GATE\na2 THE TRAIN IS LATE AGAIN")
    main(["score", str(ref), str(hyp)])
    out, err = capsys.readouterr()
    assert out.startswith("%WER 100.00 [ 9 / 9") and "9 of 9 errors" in err and "--normalize" in err
    main(["score", str(ref), str(hyp), "--normalize"])
    assert capsys.readouterr() == ("%WER 0.00 [ 0 / 9, 0 ins, 0 del, 0 sub ] hyp\n", "")


@pytest.mark.parametrize(
    ("one", "other", "language", "errors"),
    [
        ("Сьогодні йде дощ", "сьогодні йде дощ", "uk", 0),
        ("Die Straße, 21 Tage", "DIE STRASSE EINUNDZWANZIG TAGE", "de", 0),
        ("Işık İzmir'de", "ışık izmir'de", "tr", 0),
        ("今天，下雨。", "今天 下雨", "en", 0),
        ("In 1984 — on May 3rd", "in nineteen eighty-four on may third", "en", 0),
        ("1,200 at 10:05", "1200 at ten oh five", "en", 0),
        ("$5 million, or 40 %", "five million dollars or forty percent", "en", 0),
        ("an e-mail [noise] to the U.S.A. R&D", "an email to the u s a r and d", "en", 0),
        ("it's (not) um ten", "its ten", "en", 3),
        ("room 15", "room fifty", "en", 1),
        ("V dollars", "five dollar", "en", 2),
        ("काम", "कम", "en", 1),
        ("1.5", "15", "en", 1),
    ],
)
def test_only_how_words_are_written_is_ignored(tmp_path, capsys, one, other, language, errors):
    files = [str(write(tmp_path / name, f"u {text}")) for name, text in (("a", one), ("b", other))]
    for order in (files, files[::-1]):
        main(["score", *order, "--normalize", "--language", language])
        assert f"[ {errors} /" in capsys.readouterr().out
