"""tools/gpu_check.sh, small and on the CPU."""

import signal
import sys
import time

import pytest

from tests.egs.small_corpora import make_an4
from tests.programs import ROOT, run
from tools.gpu_check.__main__ import PARTS, ROUNDS
from tools.gpu_check.parts import Figure, Outcome, Part, Setting
from tools.gpu_check.report import format_report
from tools.gpu_check.running import Round, run_rounds

CHECK = ROOT / "tools" / "gpu_check.sh"


@pytest.mark.slow
def test_every_part_runs_on_the_cpu(tmp_path):
    corpus = make_an4(tmp_path / "an4 corpus", 4)
    output = run(CHECK, corpus, "--cpu", cwd=tmp_path, env={"PYTHON": sys.executable})
    report = (tmp_path / "gpu-check" / "report.md").read_text()
    assert report in output
    assert f"{len(PARTS)} of {len(PARTS)} parts ran to their end" in report
    for bar in ("under 10%", "under 5%", "host waits a step"):
        assert report.count(bar) == 3
    for figure in ("LF-MMI / `ctc_loss`", "test WER", "2 ranks over Gloo", "audio-seconds a second"):
        assert figure in report
    for figure in (
        "137 s: default",
        "torchaudio",
        "torch's Muon",
        "activations in float32",
        "exported twice",
    ):
        assert figure in report


def test_without_a_gpu_it_stops_at_once(tmp_path):
    output = run(CHECK, tmp_path, cwd=tmp_path, env={"PYTHON": sys.executable}, succeeds=False)
    assert "cannot use a GPU" in output
    assert not (tmp_path / "gpu-check").exists()


def test_the_time_limits_add_up_to_under_ten_minutes():
    assert sum(each.seconds for each in ROUNDS) < 580


FAULTY_PARTS = """
import os, signal, subprocess, time

def raises(setting):
    yield "before", "1"
    raise RuntimeError("no | such thing")

def crashes(setting):
    os.kill(os.getpid(), signal.SIGKILL)

def hangs(setting):
    yield "child", str(subprocess.Popen(["sleep", "600"]).pid)
    time.sleep(600)

def works(setting):
    yield "speed", "3", "at least 2", True
"""


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().split()[2] != "Z"
    except OSError:
        return False


def test_a_failing_part_does_not_stop_the_others(tmp_path, monkeypatch):
    (tmp_path / "faulty_parts.py").write_text(FAULTY_PARTS)
    monkeypatch.syspath_prepend(tmp_path)
    first = [Part(name, f"faulty_parts:{name}") for name in ("raises", "crashes")]
    first.append(Part("lacks", "no_such_package:part"))
    follows = Part("follows", "faulty_parts:works", needs="raises")
    # Two checks, because the part that hangs would inherit the time that the first round leaves.
    checks = [
        [Round(first, 120), Round([follows], 60)],
        [Round([Part("hangs", "faulty_parts:hangs")], 20), Round([Part("works", "faulty_parts:works")], 60)],
    ]
    setting = Setting(tmp_path, tmp_path, True)
    outcomes = {each.part: each for rounds in checks for each in run_rounds(rounds, setting, tmp_path)}

    assert {name: outcome.failure for name, outcome in outcomes.items()} == {
        "raises": "RuntimeError: no | such thing",
        "crashes": f"was killed by {signal.SIGKILL.name}",
        "lacks": "ModuleNotFoundError: No module named 'no_such_package'",
        "hangs": "ran out of time",
        "follows": "not run, since raises failed",
        "works": "",
    }
    assert outcomes["raises"].figures == [Figure("before", "1")]
    assert outcomes["works"].figures == [Figure("speed", "3", "at least 2", True)]
    assert "Traceback" in (tmp_path / "raises.log").read_text()
    child = outcomes["hangs"].figures[0].value
    deadline = time.monotonic() + 10
    while is_alive(child) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_alive(child)


def test_the_report_judges_the_bars_on_a_gpu_alone():
    figures = [Figure("loss", "12%", "under 10%", False), Figure("data", "1%", "under 5%", True)]
    outcomes = [Outcome("step", figures, "", 3), Outcome("nccl", [], "a | b", 1)]
    report = format_report(outcomes, 4, cpu=False)
    assert "1 of 2 parts ran to their end, in 4 s. Failed: nccl." in report
    assert "| step (3 s) | loss | 12% | under 10% | **missed** |" in report
    assert "| data | 1% | under 5% | met |" in report
    assert "| a \\| b |  | **failed** |" in report
    assert "missed" not in format_report(outcomes, 4, cpu=True)
