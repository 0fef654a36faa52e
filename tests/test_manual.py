"""The manual's examples run, and its flags and links exist."""

import re

import pytest

from asrkit.decoding.biasing.grammar_decoder import DEFAULT_MIN_CONFIDENCE
from asrkit.lang.grammars import jsgf, jsgf_syntax, listing, phrase_lists
from tests.programs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("egs/*/README.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.mark.parametrize("name", ["README.md", "docs/graphs.md", "docs/using.md", "docs/distributed.md"])
def test_the_python_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(encoding="utf-8"), re.S)
    assert blocks
    exec("\n".join(blocks), {})


@each_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@each_page
def test_flags_exist(page):
    source = "".join(
        path.read_text(encoding="utf-8")
        for part in ("asrkit", "local", "tools", "egs/svhn", "egs/tagging")
        for path in (ROOT / part).rglob("*.*[yh]")
    )
    text = page.read_text(encoding="utf-8")
    text = (
        re.sub(r"^\|[^|]*", "", text, flags=re.M) if page.stem == "icefall" else text
    )  # its column of theirs
    flags = set(re.findall(r"(?<![\w-])--([a-z][a-z0-9-]+)", text))
    others = {"nnodes", "rdzv-backend", "rdzv-endpoint", "max-restarts", "no-python"}  # torchrun's
    others |= {"wait", "array", "wrap"}  # sbatch's
    assert [
        flag
        for flag in flags - others
        if f"    {flag.replace('-', '_')}: " not in source and not re.search(f'(--|"){flag}\\b', source)
    ] == []


def test_the_page_on_own_words_states_the_limits_that_hold():
    page = (ROOT / "docs" / "own-words.md").read_text(encoding="utf-8")
    statements = [
        f"{phrase_lists._MOST_PHRASES:,} phrases of up to {phrase_lists._MOST_WORDS} words",
        f"up to {phrase_lists._HIGHEST_WEIGHT:g}.",
        f"{listing._MOST_CHARACTERS / 1e6:g} million characters",
        f"{jsgf_syntax.MOST_DEPTH} levels deep, and {jsgf._MOST_STEPS / 1e6:g} million parts",
        f"its default of {DEFAULT_MIN_CONFIDENCE:g} ",
    ]
    assert [statement for statement in statements if statement not in page] == []
