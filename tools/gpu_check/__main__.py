"""Check asrkit on this machine's GPU in under ten minutes, and write a short report.

The exit status is 1 if a part failed. A missed bar shows in the report alone.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.gpu_check.parts import Part, Setting
from tools.gpu_check.report import format_report
from tools.gpu_check.running import CONTEXT, Round, run_rounds

ROUNDS = [
    Round(
        [
            Part("machine", "tools.gpu_check.machine:describe"),
            Part("an4-data", "tools.gpu_check.corpora:prepare_an4"),
            Part("long-data", "tools.gpu_check.corpora:prepare_long"),
        ],
        seconds=45,
    ),
    Round(
        [
            Part("kernel-tests", "tools.gpu_check.testing:kernels"),
            Part("recipe-tests", "tools.gpu_check.testing:recipe"),
            Part("sync-tests", "tools.gpu_check.testing:sync"),
            Part("an4", "tools.gpu_check.whole_runs:train_and_decode", needs="an4-data"),
            Part("nccl", "tools.gpu_check.whole_runs:train_on_several_ranks", needs="an4-data"),
            Part("conformer-start", "tools.gpu_check.training:start_conformer", needs="long-data"),
            Part("zipformer-start", "tools.gpu_check.training:start_zipformer", needs="long-data"),
        ],
        seconds=230,
    ),
    Round([Part("losses", "tools.gpu_check.losses:time_losses")], seconds=20),
    Round([Part("choices", "tools.gpu_check.choices:conformer", needs="long-data")], seconds=100),
    Round([Part("conformer", "tools.gpu_check.steps:from_features", needs="long-data")], seconds=40),
    Round([Part("from-audio", "tools.gpu_check.steps:from_audio", needs="long-data")], seconds=25),
    Round([Part("attention", "tools.gpu_check.steps:with_attention", needs="long-data")], seconds=25),
    Round([Part("zipformer", "tools.gpu_check.choices:zipformer", needs="long-data")], seconds=90),
]
PARTS = {part.name: part for each in ROUNDS for part in each.parts}
_CPU_SLOWNESS = 3
"""A factor on the time limits with --cpu, which may have one busy core for all parts."""


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/gpu_check.sh", description=__doc__)
    parser.add_argument("corpus_dir", type=Path, metavar="AN4_FOLDER", help="it holds an4/, or etc/ and wav/")
    parser.add_argument(
        "--output-dir",
        type=Path,
        default=Path("gpu-check"),
        metavar="D",
        help="for report.md and each part's log (default: gpu-check)",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=PARTS,
        default=list(PARTS),
        metavar="PART",
        help=f"run these, with the time that the others would have had: {', '.join(PARTS)}",
    )
    parser.add_argument(
        "--cpu", action="store_true", help="run small and on the CPU, to try the check itself"
    )
    args = parser.parse_args()
    if not args.corpus_dir.is_dir():
        parser.error(f"{args.corpus_dir} is not a folder. Unpack AN4, and name its folder.")
    return args


def _require_gpu() -> None:
    """Exit unless torch can use a GPU. Otherwise training would take the CPU, and be reported as a GPU's."""
    probe = [sys.executable, "-c", "import torch; torch.zeros(1, device='cuda')"]
    done = subprocess.run(probe, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        sys.exit(
            f"error: {sys.executable} cannot use a GPU ({cause}). Set PYTHON to one that can, or add --cpu."
        )


def _chosen_rounds(names: list[str], cpu: bool) -> list[Round]:
    wanted = {*names, *(PARTS[name].needs for name in names)}
    rounds = []
    for each in ROUNDS:
        parts = [part for part in each.parts if part.name in wanted]
        rounds.append(Round(parts, each.seconds * _CPU_SLOWNESS if cpu else each.seconds))
    return rounds


def main() -> None:
    args = _parse_arguments()
    started = time.monotonic()
    if args.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # Importing once saves most of a small run's time. Beside a GPU, an import might start CUDA, which
        # does not survive a fork.
        CONTEXT.set_forkserver_preload(["asrkit.recipe.train.main", "lhotse", "torch._dynamo"])
    else:
        _require_gpu()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    args.output_dir.mkdir(parents=True, exist_ok=True)
    report_path = args.output_dir / "report.md"
    outcomes = []
    with tempfile.TemporaryDirectory(prefix="asrkit-gpu-check-") as work_dir:
        setting = Setting(args.corpus_dir.resolve(), Path(work_dir), args.cpu)
        for outcome in run_rounds(_chosen_rounds(args.only, args.cpu), setting, args.output_dir.resolve()):
            print(f"{outcome.part}: {outcome.failure or 'done'} ({outcome.seconds:.0f} s)", flush=True)
            outcomes.append(outcome)
            outcomes.sort(key=lambda each: list(PARTS).index(each.part))
            # Written after every part, so that a check that is cut short leaves what it has found.
            report = format_report(outcomes, time.monotonic() - started, args.cpu)
            report_path.write_text(report, encoding="utf-8")
    print(f"\n{report}\nThis report is {report_path}, and the logs lie beside it.")
    sys.exit(1 if any(outcome.failure for outcome in outcomes) else 0)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
