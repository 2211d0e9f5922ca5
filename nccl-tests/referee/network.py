"""Hosts on a network of testkit's emulator, which is built here on first use."""

import contextlib
import dataclasses
import functools
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from shell import cached_program, run

ROOT = Path(__file__).resolve().parents[2]


def build_emulator(program: Path) -> None:
    build = ["build", "--locked", "--message-format=json", "-p", "braid-testkit", "--bin", "braid-emulator"]
    messages = map(json.loads, run("cargo", *build, "--manifest-path", ROOT / "Cargo.toml").splitlines())
    shutil.copy(next(message["executable"] for message in messages if message.get("executable")), program)


@functools.cache
def emulator() -> str:
    return cached_program("emulator", sorted((ROOT / "testkit/src").rglob("*.rs")), build_emulator)


@dataclasses.dataclass(frozen=True)
class Network:
    name: str
    changes: list[str]
    fault: str


def choose(names: str, changes: list[str]) -> list[Network]:
    """Reads `all`, `fabrics` or a comma-separated list. Changes are such as `rtt_us=5000`."""
    shown = subprocess.run([emulator(), "show", names, *changes], text=True, capture_output=True)
    if shown.returncode:
        sys.exit(f"referee: {shown.stderr.strip()}")
    return [Network(name, changes, fields["fault"]) for name, fields in json.loads(shown.stdout)]


class Hosts:
    """The running emulator, in the protocol of testkit/src/network/control.rs."""

    def __init__(self, orders: IO[str], answers: IO[str]) -> None:
        self.orders, self.answers = orders, answers
        made = self.answer()
        self.env = {f"REF_HOST_{rank}": path for rank, path in enumerate(made["hosts"])}
        self.interfaces: list[str] = made["interfaces"]
        self.env["NCCL_SOCKET_IFNAME"] = ",".join(self.interfaces)

    def answer(self) -> Any:
        return json.loads(self.answers.readline() or sys.exit("referee: the emulated network failed"))

    def disturb(self) -> None:
        print("disturb", file=self.orders, flush=True)

    def counts(self) -> dict[str, float]:
        """Empty where there is no switch."""
        print("counts", file=self.orders, flush=True)
        if not (counts := self.answer()):
            return {}
        carried_mb, dropped = round(counts["carried_bytes"] / 1e6), round(counts["dropped_share"], 4)
        return {"carried_mb": carried_mb, "dropped": dropped, "dials": counts["dials"]}


@contextlib.contextmanager
def make_hosts(net: Network, count: int, reset_ports: str) -> Iterator[Hosts]:
    """The network lasts as long as the emulator's input, so it ends with this process too."""
    command = [emulator(), "run", net.name, str(count), reset_ports, *net.changes]
    with subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin and process.stdout
        yield Hosts(process.stdin, process.stdout)
    if process.returncode:
        sys.exit(f"referee: the faults of {net.name} could not be played")
