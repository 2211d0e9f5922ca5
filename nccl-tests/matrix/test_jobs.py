"""Whole NCCL jobs on Braid, and on Socket to show that the stand-in device is right."""

from pathlib import Path

import pytest

# Those that PyTorch ships from 2.5 on, and the newest.
RELEASES = Path(__file__).with_name("releases").read_text().split()
FIRST_WITH_OOB = "2.23"
FIRST_THAT_FUSES = "2.24"

CASES = [
    "--job ring --ranks 4 --net lan",
    "--job ring --ranks 8",
    "--job ring,ll --ranks 4",
    "--job ring,ll128 --ranks 4 --net zone --size 2000000",
    "--job tree --ranks 8 --net lan",
    "--job tree,ll --ranks 4 --net ecmp --size 2000000",
    "--job tree,ll128 --ranks 4",
    "--job alltoall --ranks 8 --net lan",
    "--job alltoall,uneven --ranks 4",
    "--job alltoall,uneven,split --ranks 8",
    "--job several --ranks 4",
    "--job tree,split --ranks 4",
    "--job late --ranks 4",
    "--job oob --ranks 4",
    "--job ring --ranks 4 --net reset --seconds 3",
    "--job ring,ll --net reset --seconds 3",
    "--job tree,ll128 --ranks 4 --net reset --seconds 3",
    "--job alltoall,uneven --ranks 8 --net lan --set fault=reset --seconds 3",
    "--job pci",
    "--job pod --set interfaces=2",
    "--set interfaces=4",
    "--job unfused --set interfaces=2",
    "--job alltoall,unfused --set interfaces=4",
    "--job pci --set interfaces=2",
    "--job pci --set interfaces=4",
    "--job pci,unfused --set interfaces=4",
]
# Each release has failed, or could fail, in its own way on these.
ON_EVERY_RELEASE = ["--set interfaces=2"]
REPRODUCED = [("2.26.2", "--job pci --set interfaces=3"), ("2.27.3", "--job profiler")]


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("whole"):
        everything = CASES + ON_EVERY_RELEASE + [flags for _, flags in REPRODUCED]
        pairs = [(release, flags) for release in RELEASES for flags in everything]
    else:
        pairs = [(RELEASES[index % len(RELEASES)], flags) for index, flags in enumerate(CASES)]
        pairs += [(release, flags) for release in RELEASES for flags in ON_EVERY_RELEASE] + REPRODUCED
    metafunc.parametrize(("release", "flags"), pairs)


def test_job(job, plugin, release, flags, pytestconfig):
    if "oob" in flags and release < FIRST_WITH_OOB:
        pytest.skip("this release has no NCCL_OOB_NET_ENABLE")
    # Making communicators takes most of the time, so in a share Socket makes them once.
    control = flags if pytestconfig.getoption("whole") else f"{flags} --job once"
    if "ll128" in flags:
        # Socket lets the kernel fill a polled buffer, so on some processors a flag shows before its data.
        control += " --job patient"
    [socket], [braid] = (
        job(["socket"], f"--nccl {release} {control}"),
        job([plugin], f"--nccl {release} {flags}"),
    )
    assert "error" not in socket, socket
    assert "error" not in braid, braid
    assert braid["fds_grown"] <= 0
    if "reset" in flags:
        assert braid["resets"] > 0
    used = {name.removesuffix("_mb") for name, megabytes in braid.items() if name[0] == "r" and megabytes}
    if "interfaces=3" in flags:
        assert "r2" in used, "the lone NIC is the fastest, and was dropped"
    elif "interfaces" in flags and "unfused" not in flags and release >= FIRST_THAT_FUSES:
        assert {"r0", "r1"} <= used or {"r2", "r3"} <= used, "no fused device was used"
