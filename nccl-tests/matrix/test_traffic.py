"""`braid perf` plays the sizes, depths and channel counts that real NCCL is seen to use."""

import os
import subprocess
from collections import Counter

import pytest

MIB = 1 << 20
CASES = [
    ("all_reduce", 2, 16 * MIB, None),
    ("all_reduce", 4, 64 * MIB, None),
    ("all_reduce", 4, MIB, None),
    ("all_reduce", 4, 4096, None),
    ("alltoall", 2, 8 * MIB, None),
    ("alltoall", 4, 8 * MIB, None),
    ("alltoall", 4, MIB, None),
    ("alltoall", 8, 16 * MIB, None),
    ("alltoall", 8, 16 * MIB, 2),
]


def comms(log):
    """Counts the receive comms by the most receives posted at once, and the sizes of their messages."""
    rows = [[int(word) for word in line.split()] for line in log.read_text().splitlines()]
    return Counter((row[0], *sorted(row[1:])) for row in rows)


@pytest.mark.parametrize(("collective", "ranks", "size", "channels_per_peer"), CASES)
def test_traffic(job, braid, wrapper, tmp_path, collective, ranks, size, channels_per_peer):
    variables = {"NCCL_NCHANNELS_PER_NET_PEER": str(channels_per_peer)} if channels_per_peer else {}
    real, played = tmp_path / "real", tmp_path / "played"
    variation = "alltoall" if collective == "alltoall" else "ring"
    flags = f"--job {variation},once --ranks {ranks} --size {size}"
    [figures] = job([wrapper("spy", SPY_LOG=real)], flags, **variables)
    assert "error" not in figures
    perf = [braid, "perf", collective, f"--ranks={ranks}", f"-b{size}", f"-e{size}", "-n1", "-w0"]
    env = os.environ | variables | {"NCCL_SOCKET_IFNAME": "lo"}
    subprocess.run([*perf, "--plugin", wrapper("spy", SPY_LOG=played)], env=env, check=True)
    assert comms(played) == comms(real)
