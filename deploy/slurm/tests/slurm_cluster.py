"""What the cluster's set-up and its tests share."""

import subprocess
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
NODES = ["gpu-1", "gpu-2", "gpu-3"]
USER, HOME = "trainer", Path("/run/home")
TORCH, LIBNCCL = Path("/run/torch"), Path("/run/libnccl.so.2")
PATIENCE_S = 300


def run(*command: str | Path, check: bool = True) -> str:
    done = subprocess.run(command, text=True, capture_output=True, timeout=PATIENCE_S)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done.stdout


def as_user(name: str) -> list[str]:
    return ["setpriv", f"--reuid={name}", f"--regid={name}", "--clear-groups"]


def shell(line: str, check: bool = True) -> str:
    """Runs a line as an ordinary user would type it at home."""
    login = ["env", "--ignore-environment", f"--chdir={HOME}", f"HOME={HOME}", "PATH=/usr/local/bin:/usr/bin"]
    return run(*as_user(USER), *login, "bash", "-c", line, check=check)


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)
