#!/usr/bin/env python3
"""Train on AN4 with each sync strategy, on two one-thread nodes that are network namespaces of this machine.

It needs root, iproute2 and egs/an4/prepare.sh's data. Bytes are what both interfaces sent, by their counters.
Each RUN is a strategy with any flags of its own, such as "asp --threshold 0.3". "alone" is one rank, and "apart"
one of two that share only the machine, which shows what its second core is worth. The first run is the one that
the others are compared with. Flags that are not known here go to every train.py.
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

RECIPE = Path(__file__).resolve().parents[2] / "egs" / "an4"
_ADDRESSES = ("10.213.0.1", "10.213.0.2")
_LINK = "link0"


def _call(*command: object) -> str:
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout


@contextmanager
def _nodes(rate: str | None) -> Iterator[list[str]]:
    """Yield two namespaces that reach only each other."""
    names = [f"asrkit-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as stack:
        for name in names:
            _call("ip", "netns", "add", name)
            stack.callback(_call, "ip", "netns", "delete", name)
        _call("ip", "-n", names[0], "link", "add", _LINK, "type", "veth", "peer", _LINK, "netns", names[1])
        for name, address in zip(names, _ADDRESSES):
            _call("ip", "-n", name, "address", "add", f"{address}/30", "dev", _LINK)
            for link in (_LINK, "lo"):
                _call("ip", "-n", name, "link", "set", link, "up")
            if rate:
                shape = ("tbf", "rate", rate, "burst", "32kb", "latency", "200ms")
                _call("tc", "-n", name, "qdisc", "add", "dev", _LINK, "root", *shape)
        yield names


def _train(run: str, exp: Path, flags: list[object], rate: str | None) -> int:
    """Return the bytes sent."""
    command = [sys.executable, RECIPE / "train.py", *flags, "--exp-dir", exp, "--num-threads", 1]
    if run.split()[0] == "alone":
        _call(*command, *shlex.split(run)[1:])
        return 0
    if run.split()[0] == "apart":
        with subprocess.Popen(
            list(map(str, [*command, "--exp-dir", exp / "twin"])), stdout=subprocess.DEVNULL
        ):
            _call(*command)
        return 0
    command += ["--sync", *shlex.split(run), "--nodes", 2, "--master-addr", _ADDRESSES[0]]
    with _nodes(rate) as names:
        jobs = [
            subprocess.Popen(
                list(map(str, ["ip", "netns", "exec", name, *command, "--node-rank", node])),
                stdout=subprocess.DEVNULL,
            )
            for node, name in enumerate(names)
        ]
        statuses = [job.wait() for job in jobs]
        if any(statuses):
            sys.exit(f"error: {run} failed.")
        counters = (
            json.loads(_call("ip", "-n", name, "-j", "-s", "link", "show", _LINK))[0] for name in names
        )
        return sum(each["stats64"]["tx"]["bytes"] for each in counters)


def _error_rate(data: Path, exp: Path) -> str:
    output = _call(sys.executable, RECIPE / "decode.py", "--data-dir", data, "--exp-dir", exp)
    return "{} ({}–{})".format(*re.findall(r"WER ([\d.]+) \(95% interval ([\d.]+) to ([\d.]+)", output)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--runs", nargs="+", metavar="RUN", default=["ddp", "compress", "asp", "easgd", "easgd_0", "alone"]
    )
    parser.add_argument("--data-dir", type=Path, default=RECIPE / "data")
    parser.add_argument("--rate", help="limit the link, each way, such as 100mbit")
    parser.add_argument(
        "--no-decoding", action="store_true", help="leave the test set alone, to choose settings"
    )
    args, flags = parser.parse_known_args()
    print(
        "| Run | MB | × fewer | Seconds | Audio-s/s | Validation loss | Seconds to the first's loss | Test WER |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    first: dict[str, Any] = {}
    for run in args.runs:
        with tempfile.TemporaryDirectory() as folder:
            exp = Path(folder)
            sent = _train(run, exp, ["--data-dir", args.data_dir, "--valid-wer", "false", *flags], args.rate)
            epochs = sorted(
                (yaml.safe_load(path.read_bytes()) for path in exp.glob("epoch-*-info")),
                key=lambda info: info["epoch"],
            )
            rate = "" if args.no_decoding else _error_rate(args.data_dir, exp)
        loss = min(info["valid_loss"] for info in epochs)
        first = first or {"sent": sent, "loss": loss}
        reached = next(
            (f"{info['seconds']:.0f}" for info in epochs if info["valid_loss"] <= first["loss"]),
            "not reached",
        )
        traffic = f"{sent / 1e6:,.0f} | {first['sent'] / sent:.1f}" if sent else " | "
        speed = statistics.median(info["throughput"] for info in epochs)
        print(
            f"| {run} | {traffic} | {epochs[-1]['seconds']:.0f} | {speed:.0f} | {loss:.3f} | {reached} | {rate} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
