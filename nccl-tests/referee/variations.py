"""The ways in which `--job` varies a whole NCCL job, and the hardware that its hosts pretend to have."""

import sys
from pathlib import Path

Environment = dict[str, str]

# job.c looks for some of these words itself.
VARIATIONS: dict[str, Environment] = {
    "ring": {},
    "tree": {"NCCL_ALGO": "Tree"},
    "alltoall": {},
    "uneven": {},
    "simple": {},
    "ll": {"NCCL_PROTO": "LL"},
    "ll128": {"NCCL_PROTO": "LL128"},
    "patient": {},
    "several": {},
    "split": {},
    "late": {},
    "once": {},
    "oob": {"NCCL_OOB_NET_ENABLE": "1"},
    "profiler": {},
    "pci": {},
    "pod": {},
    "unfused": {"NCCL_NET_MERGE_LEVEL": "LOC"},
}
EXCLUSIVE = [("ring", "tree", "alltoall"), ("simple", "ll", "ll128"), ("several", "split"), ("pci", "pod")]
PORTS_A_CARD = 2
PORT_MBIT = 10_000
# Faster than a fused pair, so that NCCL uses it unless it has lost it.
LONE_PORT_MBIT = 100_000


def environment(words: list[str], ranks: int) -> Environment:
    if unknown := [word for word in words if word not in VARIATIONS]:
        sys.exit(f"referee: --job knows {', '.join(VARIATIONS)}; not {unknown[0]!r}")
    for group in EXCLUSIVE:
        if len(set(group) & set(words)) > 1:
            sys.exit(f"referee: --job takes one of {', '.join(group)}")
    if "split" in words and ranks < 4:
        sys.exit("referee: --job split needs --ranks 4 or more")
    if "uneven" in words and "alltoall" not in words:
        sys.exit("referee: --job uneven goes with alltoall")
    chosen = {name: value for word in words for name, value in VARIATIONS[word].items()}
    return {"NCCL_ALGO": "Ring", "NCCL_PROTO": "Simple", "REF_JOB": f",{','.join(words)},"} | chosen


def add_function(sysfs: Path, card: int, port: int) -> Path:
    """Adds an Ethernet function to the PCI bus, under a root port of its own."""
    bus = f"0000:e{card + 1}"
    function = sysfs / f"devices/pci0000:e0/0000:e0:0{card + 1}.0/{bus}:00.{port}"
    (function.parent / "pci_bus" / bus).mkdir(parents=True, exist_ok=True)
    function.mkdir()
    link = {"max_link_speed": "16.0 GT/s PCIe", "max_link_width": "16", "numa_node": "0"}
    identity = dict.fromkeys(("vendor", "device", "subsystem_vendor", "subsystem_device"), "0x1234")
    for folder, kind in ((function, "0x020000"), (function.parent, "0x060400")):
        for name, value in (link | identity | {"class": kind}).items():
            (folder / name).write_text(f"{value}\n")
    (function / "subsystem").symlink_to(sysfs / "bus/pci")
    (sysfs / "bus/pci/devices" / function.name).symlink_to(function)
    if port == 0:
        (sysfs / "class/pci_bus" / bus).symlink_to(function.parent / "pci_bus" / bus)
    return function


def write_sysfs(sysfs: Path, words: list[str], interfaces: list[str]) -> None:
    """Writes what the ranks see as /sys/class and /sys/bus, so that this machine's cards do not matter."""
    for folder in ("class/net", "class/pci_bus", "bus/pci/devices"):
        (sysfs / folder).mkdir(parents=True)
    if "pod" in words:
        add_function(sysfs, 0, 0)
    for index, name in enumerate(interfaces):
        interface, (card, port) = sysfs / "class/net" / name, divmod(index, PORTS_A_CARD)
        interface.mkdir()
        is_lone = "pci" in words and card > 0 and port == 0 and name == interfaces[-1]
        (interface / "speed").write_text(f"{LONE_PORT_MBIT if is_lone else PORT_MBIT}\n")
        if "pci" in words:
            (interface / "device").symlink_to(add_function(sysfs, card, port))
