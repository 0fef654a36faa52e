"""The manual's examples run, and its flags, links and anchors exist."""

import re
import shlex

import pytest

from asrkit.cli import command_class
from asrkit.core.flags import parse_settings
from asrkit.core.settings import flag_name
from asrkit.recipe import DecodeConfig, TrainConfig
from local import librispeech
from tests.cli.parsers import flags_by_program, flags_by_tool
from tests.programs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("egs/*/README.md"))]
OTHER_PROGRAMS = {
    "torchrun": {"--nproc-per-node", "--max-restarts", "--no-python"},
    "sbatch": {"--wait", "--array", "--wrap", "--gpus-per-node"},
    "srun": {"--pty", "--gpu-bind", "--gpus-per-task"},
    "tools/test.sh": {"--quick", "--gpu", "--k2"},
}


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.mark.parametrize(
    "name", ["README.md", "docs/configuration.md", "docs/graphs.md", "docs/using.md", "docs/distributed.md"]
)
def test_the_python_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(encoding="utf-8"), re.S)
    assert blocks
    exec("\n".join(blocks), {})


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors_of(page):
    """GitHub's rule: lower case, no punctuation, and hyphens for spaces."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\([^)]*\)", "", prose_of(page)), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


@each_of([*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"])
def test_links_and_anchors_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("## A `b`'s c\n```\n# code\n```\n[x](#a-bs-c) [x](a.md#code) [x](b.md)")
    assert broken_links(page) == ["a.md#code", "b.md"]


def flags_in(text):
    return {flag.replace("_", "-") for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*[a-z0-9]", text)}


def flags_of_the_examples(text):
    """A page's plugins and dataclasses have settings of their own."""
    code = "".join(re.findall(r"```python\n(.*?)```", text, re.S))
    return {flag_name(name) for name in re.findall(r"^    (\w+): .* = ", code, re.M)}


def unknown_flags(text):
    """Return the flags that their own command lacks, or that no program has if they stand by themselves."""
    programs = flags_by_program() | flags_by_tool() | OTHER_PROGRAMS
    of_examples = flags_of_the_examples(text)
    unknown = flags_in(text).difference(of_examples, *programs.values())

    text = text.replace("\\\n", " ")
    parts = re.split(r"```\w*", text)
    spans = [span.replace("\n", " ") for prose in parts[::2] for span in re.findall(r"`([^`]+)`", prose)]
    # The earliest match is the longest name, so egs/lm/train.py is not taken for train.py.
    name = re.compile(rf"\b({'|'.join(map(re.escape, programs))})(?= |$)")
    for command in re.split(r"[\n#|;&]", "\n".join(parts[1::2] + spans)):
        _, *pieces = name.split(command)  # a launcher's flags end where its program begins
        for program, arguments in zip(pieces[::2], pieces[1::2]):
            unknown |= {f"{program} {flag}" for flag in flags_in(arguments) - programs[program] - of_examples}
    return unknown


@each_of(PAGES)
def test_each_flag_belongs_to_the_command_that_it_is_shown_with(page):
    text = page.read_text(encoding="utf-8")
    if page.stem == "icefall":  # its first column has icefall's flags
        text = re.sub(r"^\|[^|]*", "", text, flags=re.M)
    assert unknown_flags(text) == set()


@pytest.mark.parametrize(
    ("text", "unknown"),
    [
        ("`--lr` and `--beam`", "--lr"),
        ("`asrkit score A B\n--beam 3`", "asrkit score --beam"),
        ("`egs/an4/prepare.sh --size 100 --stage 2`", "an4/prepare.sh --size"),
        ("`bench_g2p.py --keep-stress --every 2`", "bench_g2p.py --every"),
        ("```bash\ntorchrun --max-restarts 1 train.py \\\n --cer && decode.py --cer\n```", "train.py --cer"),
    ],
)
def test_a_flag_of_another_command_is_found(text, unknown):
    assert unknown_flags(text) == {unknown}


@each_of(sorted(ROOT.glob("docs/tutorial-*.md")))
def test_the_parsers_accept_a_tutorials_commands(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    scripts = {"prepare.sh": librispeech.Config, "train.py": TrainConfig, "decode.py": DecodeConfig}
    code = "".join(re.findall(r"```bash\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
    commands = re.findall(r"(?:asrkit (\w+)|/(prepare\.sh|train\.py|decode\.py))(.*)", code)
    assert commands
    for command, script, arguments in commands:
        parse_settings(command_class(command) if command else scripts[script], shlex.split(arguments))
