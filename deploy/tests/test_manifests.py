"""Applies every folder of manifests to a real control plane."""

import pytest

from cluster import CHOSEN, GPU, MANIFESTS, add_node, assert_pods_on, eventually, kubectl

NODES = {"chosen-1": GPU | CHOSEN, "chosen-2": GPU | CHOSEN, "other-gpu": GPU, "no-gpu": {}}


def apply(folder, *flags):
    kubectl("apply", "--validate=strict", "--warnings-as-errors", "--kustomize", folder, *flags)


@pytest.fixture(scope="module", autouse=True)
def nodes(cluster):
    for name, labels in NODES.items():
        add_node(name, labels)


@pytest.mark.parametrize("folder", sorted(MANIFESTS.iterdir()), ids=lambda folder: folder.name)
def test_the_server_accepts(folder):
    apply(folder, "--dry-run=server")


def test_the_server_refuses_a_misspelt_field(tmp_path):
    for file in (MANIFESTS / "daemonset").iterdir():
        (tmp_path / file.name).write_text(file.read_text().replace("readinessProbe", "readynessProbe"))
    with pytest.raises(AssertionError, match="unknown field"):
        apply(tmp_path, "--dry-run=server")


def test_the_daemonset_lands_only_on_chosen_gpu_nodes():
    add_node("chosen-no-gpu", CHOSEN)
    apply(MANIFESTS / "daemonset")
    try:
        pods = eventually(lambda: assert_pods_on(["chosen-1", "chosen-2"], "braid-installer"))
        assert all(pod["spec"]["priority"] > 2_000_000_000 for pod in pods)
        # The variants must be updates of one DaemonSet, or two would undo each other's work.
        for variant in ("default", "uninstall"):
            apply(MANIFESTS / variant)
        assert kubectl("get", "daemonsets", "-A", "-o=name").split() == ["daemonset.apps/braid-installer"]
    finally:
        kubectl("delete", "node/chosen-no-gpu")


def test_the_benchmark_takes_two_nodes_and_rank_0_has_the_name_that_rank_1_dials():
    apply(MANIFESTS / "benchmark")
    pods = eventually(lambda: assert_pods_on(["chosen-1", "chosen-2"], "braid-benchmark"))
    ranks = {pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]: pod for pod in pods}
    first, second = ranks["0"]["spec"], ranks["1"]["spec"]
    address = {"name": "MASTER_ADDR", "value": f"{first['hostname']}.{first['subdomain']}"}
    assert address in second["containers"][0]["env"]
    assert kubectl("get", f"service/{first['subdomain']}", "-o=jsonpath={.spec.clusterIP}") == "None"
