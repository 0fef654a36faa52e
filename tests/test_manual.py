"""The manual's examples run, and its flags and links exist."""

import re

import pytest

from asrkit.core.settings import flag_name
from tests.cli.parsers import flags_by_program, flags_of_every_program, flags_of_the_tools
from tests.programs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("egs/*/README.md"))]
OTHER_PROGRAMS_FLAGS = {"--nproc-per-node", "--nnodes", "--rdzv-backend", "--rdzv-endpoint"}  # torchrun's
OTHER_PROGRAMS_FLAGS |= {"--max-restarts", "--no-python", "--standalone"}
OTHER_PROGRAMS_FLAGS |= {
    "--wait",
    "--array",
    "--wrap",
    "--pty",
    "--gpu-bind",
    "--gpus-per-node",
    "--gpus-per-task",
}  # SLURM's
OTHER_PROGRAMS_FLAGS |= {
    "--quick",
    "--gpu",
    "--k2",
    "--int8",
}  # tools/test.sh's, and the sherpa-onnx script's
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.mark.parametrize(
    "name", ["README.md", "docs/configuration.md", "docs/graphs.md", "docs/using.md", "docs/distributed.md"]
)
def test_the_python_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(encoding="utf-8"), re.S)
    assert blocks
    exec("\n".join(blocks), {})


@each_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def flags_in(text):
    return {flag.replace("_", "-") for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*[a-z0-9]", text)}


def flags_of_the_examples(text):
    """A page's plugins and dataclasses have settings of their own."""
    code = "".join(re.findall(r"```python\n(.*?)```", text, re.S))
    return {flag_name(name) for name in re.findall(r"^    (\w+): .* = ", code, re.M)}


@each_page
def test_flags_exist(page):
    text = page.read_text(encoding="utf-8")
    if page.stem == "icefall":  # its first column has icefall's flags
        text = re.sub(r"^\|[^|]*", "", text, flags=re.M)
    known = flags_of_every_program() | flags_of_the_tools() | flags_of_the_examples(text)
    assert flags_in(text) - known - OTHER_PROGRAMS_FLAGS == set()


@each_page
def test_each_command_line_has_only_its_own_programs_flags(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    wrong = {}
    for program, known in flags_by_program().items():
        for line in re.findall(rf"\b{re.escape(program)} [^`\n#|;&]*", text):
            wrong |= dict.fromkeys(flags_in(line) - known - flags_of_the_examples(text), line)
    assert wrong == {}
