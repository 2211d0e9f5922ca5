"""Runs nccl-tests/run with the real mpirun and braid, on this host, around a mock of NVIDIA's binary."""

import os
import shutil
import subprocess
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
# Debian's name for Open MPI's launcher still finds it where another MPI comes first on the PATH.
OPEN_MPI = shutil.which("mpirun.openmpi") or "mpirun"
MPIRUN = f"{OPEN_MPI} --allow-run-as-root --mca oob_tcp_if_include lo --mca plm isolated"


@pytest.fixture
def run(tmp_path):
    tests = tmp_path / "nccl tests"
    tests.mkdir()
    (tests / "all_reduce_perf").symlink_to(HERE / "mock_perf")

    def launch(*flags, **env):
        command = [HERE.parent / "run", "--hosts=localhost", "--gpus-per-host=2", "--collectives=all_reduce"]
        command += ["--tests", tests, "--mpirun", MPIRUN, "--braid", HERE.parents[1] / "target/release/braid"]
        env = os.environ | {"MOCK_CALLS": str(tmp_path / "calls"), "NCCL_SOCKET_IFNAME": "lo"} | env
        return subprocess.run(
            [*command, *flags], cwd=tmp_path, env=env, text=True, capture_output=True, timeout=300
        )

    return launch


def test_interleaves_the_contenders_and_charts_them(run, tmp_path):
    done = run("--runs=2", "--tuning=2x8", "--", "-b", "1M", NCCL_SOCKET_NTHREADS="9", NCCL_DEBUG="WARN")
    assert done.returncode == 0, done.stderr
    calls = [call for call in (tmp_path / "calls").read_text().splitlines() if call.startswith("rank 1")]
    turn = ["Braid compress=off threads=", "Socket threads=", "Socket threads=2"]
    assert calls == [f"rank 1 of 2: {contender} lo -b 1M" for contender in turn * 2]
    assert "socket-2x8" in done.stdout and "2.00" in done.stdout
    assert "braid" in "".join(ET.parse(tmp_path / "nccl-tests-results/all_reduce.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"MOCK_NETWORK": "Socket"}, "NCCL used Socket, not Braid"),
        ({"MOCK_PATH": "P2P/CUMEM"}, "NCCL chose Braid but sent nothing over it"),
        ({"MOCK_FAILURE": "Test NCCL failure"}, "mpirun exited with status 1"),
    ],
)
def test_fails_unless_braid_carried_a_whole_run(run, tmp_path, env, message):
    done = run(**env)
    assert done.returncode != 0 and message in done.stderr
    assert not list(tmp_path.rglob("*.svg"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--collectives=all_reduce,gather", "gather_perf"),
        ("--tuning=16x16", "at most 16 threads and 64 sockets"),
        ("--hosts=,", "the list is empty"),
        ("--runs=0", "at least 1"),
    ],
)
def test_refuses_before_it_starts_anything(run, tmp_path, flag, message):
    done = run(flag)
    assert done.returncode != 0 and message in done.stderr
    assert not (tmp_path / "calls").exists()
