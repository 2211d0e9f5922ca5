"""Two hosts in network namespaces, and the caps, losses and faults of the link between them."""

import contextlib
import dataclasses
import os
import random
import threading
from collections.abc import Iterable, Iterator

from shell import run

INTERFACE = "r0"
# Connections take shaping classes in turn: dialled ones the lower half, accepted ones the upper.
CLASSES = range(1, 1025)
# HTB wants a rate for every class, so "no cap" is one that a veth pair cannot reach.
UNCAPPED_MBIT = 400_000
# Which connection of each `Network.every` is slow at first, and which goes silent.
FIRST_SLOW, SILENT = 3, 2
RESET_PERIOD_S = 0.5


@dataclasses.dataclass(frozen=True)
class Network:
    link_mbit: int = 4000  # each way; 0 is no cap
    flow_mbit: int = 250  # each connection; 0 is no cap
    slow_mbit: int = 0  # the rate of one connection in `every`
    every: int = 7
    drift_s: float = 0  # how often the slow connections change
    loss_ppm: int = 0
    fault: str = ""  # after the warm-up: "blackhole" one connection in `every`, or "reset" one at a time
    mtu: int = 8896
    congestion: str = "cubic"

    @property
    def is_shaped(self) -> bool:
        return any((self.link_mbit, self.flow_mbit, self.slow_mbit, self.loss_ppm, self.fault))

    def class_mbit(self, n: int, slow: int) -> int:
        if self.slow_mbit and n % self.every == slow:
            return self.slow_mbit
        return self.flow_mbit or self.link_mbit or UNCAPPED_MBIT


NETWORKS = {
    "clean": Network(link_mbit=0, flow_mbit=0),
    "capped": Network(),
    "straggler": Network(slow_mbit=25),
    "drifting": Network(slow_mbit=25, drift_s=0.25),
    "lossy": Network(loss_ppm=5000),
    "blackhole": Network(fault="blackhole"),
    "reset": Network(fault="reset"),
}


def batch(tool: str, host: str, lines: Iterable[str]) -> None:
    run(tool, "-n", host, "-batch", "-", stdin="".join(f"{line}\n" for line in lines))


def nft(host: str, rules: str) -> None:
    run("ip", "netns", "exec", host, "nft", "-f", "-", stdin=rules)


def class_id(n: int) -> str:
    return f"1:{n + 16:x}"


def class_line(verb: str, n: int, mbit: int) -> str:
    return (
        f"class {verb} dev {INTERFACE} parent 1:1 classid {class_id(n)} "
        f"htb rate 100kbit ceil {mbit}mbit burst 2k cburst 96k quantum 65536"
    )


def shape(host: str, net: Network) -> None:
    link = f"rate {net.link_mbit or UNCAPPED_MBIT}mbit burst 1m cburst 1m quantum 65536"
    lines = [
        f"qdisc add dev {INTERFACE} root handle 1: htb",
        f"class add dev {INTERFACE} parent 1: classid 1:1 htb {link}",
        *(class_line("add", n, net.class_mbit(n, FIRST_SLOW)) for n in CLASSES),
    ]
    batch("tc", host, lines)
    half = len(CLASSES) // 2
    classes = ", ".join(f"{n}: {class_id(n)}" for n in CLASSES)
    rules = f"""
        table ip referee {{
            set dead {{ type mark; }}
            chain leaving {{
                type filter hook output priority 0;
                ct mark 0 ct mark set numgen inc mod {half} offset 1
                meta priority set ct mark map {{ {classes} }}
            }}
            chain arriving {{
                type filter hook input priority 0;
                ct mark 0 ct mark set numgen inc mod {half} offset {half + 1}
                ct mark @dead drop
                numgen random mod 1000000 < {net.loss_ppm} drop
            }}
        }}"""
    nft(host, rules)


@contextlib.contextmanager
def two_hosts(net: Network) -> Iterator[str]:
    """Yields the prefix of two namespaces, whose names end in 0 and 1."""
    prefix = f"referee{os.getpid()}-"
    hosts = [f"{prefix}0", f"{prefix}1"]
    try:
        for host in hosts:
            run("ip", "netns", "add", host)
        near, far = (f"{INTERFACE} netns {host} mtu {net.mtu}".split() for host in hosts)
        run("ip", "link", "add", *near, "type", "veth", "peer", "name", *far)
        for i, host in enumerate(hosts):
            lines = [
                f"addr add 10.77.0.{i + 1}/24 dev {INTERFACE} noprefixroute",
                f"link set {INTERFACE} addrgenmode none",
                f"link set {INTERFACE} up",
                "link set lo up",
            ]
            batch("ip", host, lines)
            run("ip", "-n", host, "route", "add", "10.77.0.0/24", "dev", INTERFACE, "congctl", net.congestion)
            if net.is_shaped:
                shape(host, net)
        yield prefix
    finally:
        for host in hosts:
            run("ip", "netns", "del", host, check=False)


def disturb(prefix: str, net: Network, over: threading.Event) -> None:
    """Applies the faults that begin once the warm-up is over."""
    first = f"{prefix}0"
    if net.fault == "blackhole":
        marks = ", ".join(str(n) for n in CLASSES if n % net.every == SILENT)
        nft(first, f"add element ip referee dead {{ {marks} }}\n")
    pick = random.Random(1)
    while net.fault == "reset" and not over.wait(RESET_PERIOD_S):
        if rows := run("ss", "-N", first, "-Htn", "state", "established").splitlines():
            local, peer = pick.choice(rows).split()[2:4]
            run("ss", "-N", first, "-K", "-t", "src", local, "dst", peer)
    slow = FIRST_SLOW
    while net.drift_s and not over.wait(net.drift_s):
        was, slow = slow, (slow + 3) % net.every
        lines = [
            class_line("change", n, net.class_mbit(n, slow)) for n in CLASSES if n % net.every in (was, slow)
        ]
        for i in range(2):
            batch("tc", f"{prefix}{i}", lines)
