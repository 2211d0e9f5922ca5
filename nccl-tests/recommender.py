#!/usr/bin/env python3
"""Trains a small DLRM on NCCL's Socket and on Braid. The loss must fall, and be the same on both.

One GPU is enough. With --cpu it checks the model's own logic instead: sharded over gloo, it must learn
what one rank learns alone.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from dlrm import TABLES

HERE = Path(__file__).resolve().parent
STEPS = 60
DEADLINE_S = 600
# The last steps' loss against the first step's. With frozen tables it stays above 0.95.
LEARNED, LAST_STEPS = 0.8, 5
# Sharding changes the order of float32 sums, and training magnifies the difference.
SHARDING_TOLERANCE = 1e-3

ON_THIS_HOST = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_MNNVL_ENABLE": "0"}
# NCCL picks these from a transport's properties. Pinned, both transports add in the same order.
REPEATABLE = {
    "NCCL_ALGO": "Ring",
    "NCCL_PROTO": "Simple",
    "NCCL_MIN_NCHANNELS": "2",
    "NCCL_MAX_NCHANNELS": "2",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}


def wait_for(processes: list[subprocess.Popen[bytes]], name: str) -> None:
    deadline = time.monotonic() + DEADLINE_S
    while (statuses := [process.poll() for process in processes]) != [0] * len(processes):
        for rank, status in enumerate(statuses):
            if status:
                sys.exit(f"FAILED: {name}: rank {rank} exited with status {status}")
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: {name}: still running after {DEADLINE_S} s")
        time.sleep(0.1)


def train(name: str, backend: str, ranks: int, env: dict[str, str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(HERE / "dlrm.py"), f"--backend={backend}", f"--folder={folder}"]
        processes = [
            subprocess.Popen(
                [*command, f"--rank={rank}", f"--ranks={ranks}", f"--steps={STEPS}"],
                # As hosts of their own, ranks may share a GPU and must use the network.
                env=os.environ | ON_THIS_HOST | REPEATABLE | env | {"NCCL_HOSTID": f"host{rank}"},
            )
            for rank in range(ranks)
        ]
        try:
            wait_for(processes, name)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        losses: list[float] = json.loads(Path(folder, "losses.json").read_text())
    final = statistics.mean(losses[-LAST_STEPS:])
    print(f"{name}: loss {losses[0]:.6f} to {final:.6f} in {STEPS} steps", flush=True)
    if not final < LEARNED * losses[0]:
        sys.exit(f"FAILED: {name}: the loss did not fall below {LEARNED} of its start")
    return losses


def compare(expected: list[float], actual: list[float], tolerance: float) -> None:
    gaps = [abs(a - b) for a, b in zip(expected, actual, strict=True)]
    for step, gap in enumerate(gaps):
        if not gap <= tolerance:
            sys.exit(f"FAILED: step {step}: loss {actual[step]!r}, not {expected[step]!r}")
    print(f"PASSED: the losses differ by at most {max(gaps):.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plugin", type=Path, default=HERE.parent / "target/release/libnccl_net_braid.so")
    parser.add_argument("--ranks", type=int, default=3, choices=range(2, len(TABLES) + 1))
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args()
    if args.cpu:
        alone = train("gloo, 1 rank", "gloo", 1, {})
        compare(alone, train(f"gloo, {args.ranks} ranks", "gloo", args.ranks, {}), SHARDING_TOLERANCE)
    elif not torch.cuda.is_available():
        print("SKIPPED: PyTorch sees no GPU, so the recommender did not train on Braid")
    elif not args.plugin.is_file():
        sys.exit(f"FAILED: there is no plugin at {args.plugin}; run `cargo build --release` or give --plugin")
    else:
        # With NCCL_NET set, NCCL fails instead of falling back to another transport.
        on_socket = train("Socket", "nccl", args.ranks, {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"})
        braid = {"NCCL_NET": "Braid", "NCCL_NET_PLUGIN": str(args.plugin.resolve())}
        compare(on_socket, train("Braid", "nccl", args.ranks, braid), tolerance=0)


if __name__ == "__main__":
    main()
