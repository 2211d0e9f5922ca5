"""Gives each rank many cores by the slowed clock that the `braid` command has too."""

import contextlib
import os
import subprocess
from collections.abc import Iterator

from drivers import compiled
from variations import Environment

SOURCE = "../../cli/src/job/cores.c"
DILATION = 48
# By the slowed clock, and so about 5 real seconds.
SECONDS = 0.1


def environment(cores: int, dilation: int, busy_percent: int) -> Environment:
    return {
        "LD_PRELOAD": compiled(SOURCE, "-shared", "-fPIC"),
        "CLOCK_CORES": str(cores),
        "CLOCK_DILATION": str(dilation),
        "CLOCK_BUSY": str(busy_percent),
    }


@contextlib.contextmanager
def kept_awake(env: Environment) -> Iterator[None]:
    """On a slowed clock the real cores mostly idle, and a virtual machine's idle core loses its caches."""
    spin = ["chrt", "--idle", "0", "timeout", env["REF_DEADLINE"], "sh", "-c", "while :; do :; done"]
    cpus = os.sched_getaffinity(0) if "CLOCK_CORES" in env else set()
    spinners = [subprocess.Popen(["taskset", "-c", str(cpu), *spin]) for cpu in cpus]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.terminate()
            spinner.wait()
