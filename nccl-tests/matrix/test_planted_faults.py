"""Each mode of the stand-in device fails when the plugin does."""

import pytest

MODES = [
    "--job ring --ranks 8",
    "--job ring,ll",
    "--job ring,ll128",
    "--job tree --ranks 4",
    "--job tree,ll --ranks 4",
    "--job tree,ll128 --ranks 4",
    "--job alltoall,uneven --ranks 4 --net lan",
    "--job several",
    "--job split --ranks 4",
    "--job late",
    "--job pci --set interfaces=2",
]


@pytest.mark.parametrize("flags", MODES)
def test_a_wrong_bit_is_seen(job, wrapper, flags):
    [figures] = job([wrapper("faulty", FAULT="first-byte")], flags)
    assert "is wrong" in figures["error"]


@pytest.mark.parametrize("protocol", ["simple", "ll", "ll128"])
def test_only_the_ll_protocols_see_a_byte_that_is_put_right_before_done(job, wrapper, protocol):
    [figures] = job([wrapper("faulty", FAULT="early-flags")], f"--job {protocol}")
    assert ("error" not in figures) if protocol == "simple" else ("is wrong" in figures["error"])


@pytest.mark.parametrize("is_out_of_band", [False, True])
def test_bootstrap_crosses_the_plugin_only_out_of_band(job, wrapper, is_out_of_band):
    [figures] = job([wrapper("faulty", FAULT="error")], "--job oob" if is_out_of_band else "")
    assert ("ncclCommInitRank" in str(figures)) == is_out_of_band
    assert "error" in figures


def test_a_leak_of_descriptors_is_seen(job, wrapper):
    [figures] = job([wrapper("faulty", FAULT="leak")], "")
    assert figures["fds_grown"] > 0
