"""A Slurm cluster from Debian's packages, with Braid's .deb installed and each node in namespaces.

.ci/slurm runs these tests as root, in network, mount and PID namespaces of their own. Every change to the
system's folders lands in an overlay, and every server ends with the PID namespace.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from slurm_cluster import HOME, LIBNCCL, NODES, ROOT, TORCH, USER, as_user, run, until

SUBNET = "192.0.2"
CONFIG = f"""
ClusterName=test
SlurmctldHost=head
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/var/lib/slurm/slurmctld/pid
SlurmdPidFile=/var/lib/slurm/slurmd/pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
MailProg=/bin/true
GresTypes=gpu
Prolog=/usr/share/braid/slurm/prolog
PrologFlags=Alloc
NodeName={",".join(NODES)} CPUs=2 Gres=gpu:1
PartitionName=all Nodes=ALL Default=yes
"""
# Each node has records, a log and a spool of its own.
NODE = """
hostname "$0"
for folder in /var/lib/braid /var/lib/slurm/slurmd /var/log; do mount -t tmpfs tmpfs "$folder"; done
systemd-tmpfiles --create braid.conf
"$@" &
exec slurmd -D
"""


def overlay_system_folders() -> None:
    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
    for name in ("etc", "usr", "var"):
        upper, work = Path("/run/upper", name), Path("/run/work", name)
        upper.mkdir(parents=True)
        work.mkdir(parents=True)
        run(
            "mount",
            "-t",
            "overlay",
            "-o",
            f"lowerdir=/{name},upperdir={upper},workdir={work}",
            name,
            f"/{name}",
        )


def add_user() -> None:
    """The user cannot reach root's cache, so PyTorch and libnccl are mounted elsewhere."""
    run("useradd", "--create-home", "--home-dir", HOME, USER)
    shutil.copy(ROOT / "nccl-tests/dlrm.py", HOME)
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    TORCH.mkdir()
    LIBNCCL.touch()
    run("mount", "--bind", os.environ["TORCH_PREFIX"], TORCH)
    run("mount", "--bind", cache / "nccl-referee/libnccl-2.30.7.so", LIBNCCL)
    torchrun = Path("/usr/local/bin/torchrun")
    torchrun.write_text(f'#!/bin/sh\nexec {TORCH}/bin/python -m torch.distributed.run "$@"\n')
    torchrun.chmod(0o755)


def add_network() -> None:
    run("hostname", "head")
    hosts = ["127.0.0.1 localhost", f"{SUBNET}.254 head"]
    commands = ["link set lo up", "link add switch up type bridge", f"address add {SUBNET}.254/24 dev switch"]
    for number, node in enumerate(NODES, 1):
        hosts.append(f"{SUBNET}.{number} {node}")
        commands += [
            f"netns add {node}",
            f"link add {node} up master switch type veth peer eth0 netns {node}",
            f"-n {node} link set lo up",
            f"-n {node} link set eth0 up",
            f"-n {node} address add {SUBNET}.{number}/24 dev eth0",
        ]
    for command in commands:
        run("ip", *command.split())
    Path("/etc/hosts").write_text("\n".join(hosts) + "\n")


def exporter(node: str) -> list[str]:
    """The unit's command, as its user and with no capability. There is no systemd here to start it."""
    unit = Path("/usr/lib/systemd/system/braid-exporter.service").read_text()
    settings = dict(re.findall(r"^(\w+)=(.*)$", unit, re.MULTILINE))
    command = settings["ExecStart"].replace("%H", node)
    for name, value in (pair.split("=") for pair in settings["Environment"].split()):
        command = command.replace(f"${{{name}}}", value)
    return [*as_user(settings["User"]), "--bounding-set=-all", *command.split()]


@pytest.fixture(scope="session", autouse=True)
def cluster() -> Iterator[None]:
    assert os.getpid() == 1, "run these tests by .ci/slurm, since they change the system's folders"
    overlay_system_folders()
    (package,) = (ROOT / "dist").glob("*_amd64.deb")
    run("dpkg", "--install", package)
    add_user()
    add_network()
    Path("/etc/slurm/slurm.conf").write_text(CONFIG)
    # Slurm takes any device for a GPU.
    Path("/etc/slurm/gres.conf").write_text("Name=gpu File=/dev/zero\n")
    # This plugin, unlike the one for v2, leaves the machine's cgroups alone until a setting uses them.
    Path("/etc/slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    run("install", "--directory", "--owner=munge", "/run/munge")
    servers = [subprocess.Popen([*as_user("munge"), "munged", "--foreground"])]
    until(Path("/run/munge/munge.socket.2").exists)
    servers.append(subprocess.Popen(["slurmctld", "-D"]))
    for node in NODES:
        namespaces = ["ip", "netns", "exec", node, "unshare", "--uts"]
        servers.append(subprocess.Popen([*namespaces, "sh", "-ec", NODE, node, *exporter(node)]))

    def is_up() -> bool:
        assert all(server.poll() is None for server in servers)
        return run("sinfo", "--noheader", "--format=%D %T", check=False) == f"{len(NODES)} idle\n"

    until(is_up)
    yield
    for server in servers:
        server.kill()
