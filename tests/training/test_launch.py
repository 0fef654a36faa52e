"""Every way of starting ranks. Machines are processes on loopback."""

import os
import re
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from asrkit.core import AsrkitError
from asrkit.core.machine import available_cores
from asrkit.training.launch import launch
from asrkit.training.placement import LaunchConfig, Placement, find_placement, master
from tests.programs import ROOT, TORCHRUN, marked, run, started, wait_for
from tests.training.toy import CONTEXT, assert_same, log, trained

TOY = ROOT / "tests" / "training" / "toy.py"
SLURM = {"SLURM_STEP_NUM_TASKS": "20", "SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_JOB_ID": "77"}
SLURM |= {
    "SLURM_STEP_NODELIST": "gpu[009-010,017]",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
}


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def test_slurms_variables_place_a_rank_and_give_each_job_its_port(environment):
    environment |= SLURM
    place = find_placement(LaunchConfig())
    assert place == Placement("SLURM", 17, 20, 1, 4) and master(LaunchConfig(), place) == ("gpu009", 20077)
    environment["SLURM_JOB_ID"] = "78"
    assert master(LaunchConfig(), place) == ("gpu009", 20078)


ONE_NODE = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "0", "SLURM_TASK_PID": "1"}
PTY = ONE_NODE | {"SLURM_PTY_PORT": "40000"}


@pytest.mark.parametrize(
    ("variables", "has_terminal", "launcher"),
    [
        pytest.param(PTY, True, "", id="typed after srun --pty bash"),
        pytest.param(ONE_NODE | {"SLURM_STEP_ID": "4294967290"}, True, "", id="typed after salloc"),
        pytest.param(PTY, False, "SLURM", id="srun run.sh, typed after srun --pty bash"),
        pytest.param(PTY | {"SLURM_TASK_PID": None}, True, "SLURM", id="srun --pty python"),
        pytest.param(ONE_NODE, False, "SLURM", id="srun run.sh"),
    ],
)
def test_a_command_typed_into_slurms_shell_starts_its_own_ranks(
    environment, monkeypatch, variables, has_terminal, launcher
):
    environment |= {name: value or str(os.getpid()) for name, value in variables.items()}
    open_file = os.open
    terminal = os.devnull if has_terminal else "/no/terminal"
    monkeypatch.setattr(
        os, "open", lambda path, *rest: open_file(terminal if path == "/dev/tty" else path, *rest)
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert find_placement(LaunchConfig()) == Placement(launcher, 0, 8, 0, 8)


def test_the_slurm_template_asks_for_cpus_where_sbatch_reads_it():
    header = (ROOT / "tools" / "train.sbatch").read_text().partition("\nset ")[0]
    assert int(re.search(r"^#SBATCH --cpus-per-task (\d+)$", header, re.MULTILINE)[1]) >= 4


@pytest.fixture
def own_signal_handlers():
    """The launcher installs handlers for the rest of its process's life."""
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
    handlers = [signal.getsignal(number) for number in numbers]
    yield
    for number, handler in zip(numbers, handlers):
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("ending", "gpus", "message"),
    [
        ("os.abort()", 2, r"rank 1 was killed by SIGABRT. NCCL .* --timeout \(600 s\)"),
        ("os.abort()", 0, "rank 1 was killed by SIGABRT. If memory"),
        ("signal.raise_signal(signal.SIGBUS)", 2, "enlarge /dev/shm"),
        ("os._exit(3)", 0, "rank 1 ended with status 3"),
    ],
)
def test_the_launcher_names_the_likely_cause_of_a_ranks_end(
    monkeypatch, own_signal_handlers, ending, gpus, message
):
    program = "import os, resource, signal; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
    program += f"os.environ['RANK'] == '1' and {ending}"
    monkeypatch.setattr(sys, "orig_argv", ["python", "-c", program])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(AsrkitError, match=message):
        launch(print, LaunchConfig(world_size=2))


def test_the_older_convention_takes_the_local_rank_from_its_flag(environment):
    assert find_placement(LaunchConfig(4, local_rank=3))[1:] == (3, 4, 3, 4)
    environment |= {"RANK": "5", "WORLD_SIZE": "8"}
    assert find_placement(LaunchConfig(local_rank=1))[1:4] == (5, 8, 1)


@pytest.mark.parametrize(
    ("variables", "settings", "message"),
    [
        (SLURM, {"world_size": 8}, "--world-size is 8, but SLURM started 20 ranks"),
        ({}, {"world_size": 3, "nodes": 2, "node_rank": 0}, "--world-size is 3, but 2 node"),
        ({}, {"nodes": 2}, "its own --node-rank, from 0 to 1"),
        ({}, {"nodes": 2, "node_rank": 1}, "need --master-addr"),
        ({}, {"local_rank": 1}, "--local-rank is 1, but this machine has 1"),
    ],
)
def test_contradictions_are_refused(environment, variables, settings, message):
    environment |= variables
    with pytest.raises(AsrkitError, match=message):
        launch(print, LaunchConfig(**settings))


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(AsrkitError, match="4 ranks were asked for on a machine with 2 GPU"):
        launch(print, LaunchConfig(world_size=4))


def threads_on_eight_cores(results, variables):
    """Run one of the ranks that torchrun would start."""
    os.environ |= variables
    os.sched_getaffinity = lambda _: range(8)
    launch(lambda _: results.put(torch.get_num_threads()), LaunchConfig())


@pytest.mark.parametrize(
    ("variable", "ranks", "divisor"), [("", 1, 1), ("", 2, 2), ("1", 2, 2), ("1", 1, 0), ("3", 2, 0)]
)
def test_cores_are_divided_among_the_ranks_unless_the_user_has_chosen(monkeypatch, variable, ranks, divisor):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    expected = max(1, available_cores() // divisor) if divisor else int(variable)
    variables = {"OMP_NUM_THREADS": variable, "WORLD_SIZE": str(ranks), "MASTER_PORT": str(free_port())}
    results = CONTEXT.Queue()
    processes = [
        CONTEXT.Process(
            target=threads_on_eight_cores, args=(results, variables | {"RANK": str(rank)}), daemon=True
        )
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    assert [results.get(timeout=100) for _ in processes] == ranks * [expected]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return trained(2, tmp_path_factory.mktemp("exp"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listening(process):
    """Return the addresses, as /proc writes them, on which a program and its descendants listen."""
    marker = next(
        each for each in Path(f"/proc/{process.pid}/environ").read_text().split("\0") if "TEST_MARKER" in each
    )
    own = {
        os.readlink(path)
        for pid in marked(marker)
        for path in Path(f"/proc/{pid}/fd").iterdir()
        if path.is_socket()
    }
    rows = [
        line.split()
        for table in Path("/proc/net").glob("tcp*")
        for line in table.read_text().splitlines()[1:]
    ]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["flags", "SLURM"])
def test_separately_started_ranks_meet(tmp_path, undisturbed, way):
    port = free_port()
    with ExitStack() as stack:
        processes = []
        for rank in "01":
            flags = (
                ["--nodes", 2, "--node-rank", rank, "--master-addr", "127.0.0.1"] if way == "flags" else []
            )
            slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": rank, "SLURM_LOCALID": rank}
            command = (
                sys.executable,
                TOY,
                "--exp-dir",
                tmp_path,
                "--master-port",
                port,
                "--num-threads",
                1,
                *flags,
            )
            processes.append(
                stack.enter_context(started(*command, env={"GLOO_SOCKET_IFNAME": "lo"} if flags else slurm))
            )
        wait_for((tmp_path / "hparams.yml").exists, processes[0])
        assert listening(processes[0]) == {"0100007F"}
        assert [process.wait(200) for process in processes] == [0, 0]
    assert_same(torch.load(tmp_path / "last.pt"), undisturbed)


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank_and_no_bit_changes(tmp_path, undisturbed):
    launcher = (*TORCHRUN, "--standalone", "--nproc-per-node", 2, "--max-restarts", 1)
    with started(
        *launcher, TOY, "--exp-dir", tmp_path, "--save-every-steps", 2, "--num-threads", 1
    ) as process:
        wait_for((tmp_path / "last.pt").exists, process)
        os.kill(int(log(tmp_path, 1).split("is process ")[1].split()[0]), signal.SIGKILL)
        assert process.wait(200) == 0, process.stdout.read()
    assert "continuing at" in log(tmp_path)
    assert_same(torch.load(tmp_path / "last.pt"), undisturbed)


@pytest.mark.slow
def test_signals_to_the_launcher_reach_the_ranks_but_not_their_workers(tmp_path):
    flags = ("--world-size", 2, "--exp-dir", tmp_path, "--num-workers", 1, "--examples", 100_000)
    with started(sys.executable, TOY, *flags) as process:
        wait_for(lambda: (tmp_path / "hparams.yml").exists() and "step 1:" in log(tmp_path, 1), process)
        assert listening(process) == {"0100007F"}
        process.send_signal(signal.SIGUSR1)
        wait_for((tmp_path / "last.pt").exists, process)
        os.killpg(int(log(tmp_path, 1).split("is process ")[1].split()[0]), signal.SIGTERM)
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=100)
    assert process.returncode in (130, 143) and "Traceback" not in output
    assert (
        f"stopped at step {torch.load(tmp_path / 'last.pt')['progress']['step']}, with a checkpoint" in output
    )


@pytest.mark.slow
def test_the_launcher_names_a_killed_rank(tmp_path):
    output = run(
        sys.executable, TOY, "--world-size", 2, "--exp-dir", tmp_path, "--fault", "SIGKILL", succeeds=False
    )
    assert "error: rank 1 was killed by SIGKILL" in output and "Traceback" not in output
