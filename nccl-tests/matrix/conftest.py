import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
REFEREE = ROOT / "nccl-tests/referee"
PLUGIN = ROOT / "target/release/libnccl_net_braid.so"


def pytest_addoption(parser):
    parser.addoption("--whole", action="store_true", help="run every case on every release, not a share each")


@pytest.fixture(scope="session")
def plugin():
    return str(PLUGIN)


@pytest.fixture(scope="session")
def braid():
    return PLUGIN.with_name("braid")


@pytest.fixture(scope="session")
def wrapper(tmp_path_factory):
    """Builds one of the referee's plugins that wrap Braid, and returns it as a contender."""

    def build(name, **variables):
        library = tmp_path_factory.getbasetemp() / f"{name}.so"
        if not library.exists():
            compiler = ["gcc", "-O2", "-shared", "-fPIC", f"-I{ROOT}/include", "-o", library]
            subprocess.run([*compiler, REFEREE / f"{name}.c", "-ldl"], check=True)
        return ",".join([str(library), f"INNER={PLUGIN}", *(f"{k}={v}" for k, v in variables.items())])

    return build


@pytest.fixture(scope="session")
def job():
    """Runs a short job, and returns the referee's figures for each contender."""

    def run(contenders, flags, **variables):
        command = [REFEREE / "referee", *contenders, "--work=job", "--json", "--seconds=0", "--size=6000000"]
        env = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")} | variables
        done = subprocess.run([*command, *flags.split()], env=env, text=True, capture_output=True)
        rows = [json.loads(line) for line in done.stdout.splitlines()]
        assert len(rows) == len(contenders), done.stderr
        return rows

    return run
