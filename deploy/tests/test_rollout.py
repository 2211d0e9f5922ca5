"""Upgrades and rolls back the chart on a real control plane, while nodes join and jobs start."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
import yaml

from cluster import (
    CHART,
    DEPLOY,
    TAINT,
    VERSION,
    assert_pods_on,
    eventually,
    helm,
    kubectl,
    pods,
    taints,
)
from kubelet import REPOSITORY, Pool, token_of

OLD, NEW = "1.0.0", "2.0.0"


@pytest.fixture
def pool(cluster: Path, tmp_path: Path) -> Iterator[Pool]:
    """Two nodes, and the chart at the old release. No installer has run yet."""
    pool = Pool(tmp_path, cluster / "apiserver.crt")
    pool.push(OLD)
    pool.push(NEW)
    values = f"image.repository={REPOSITORY},image.tag={OLD},removeTaint=true,exporter.enabled=true"
    assert f"/releases/{OLD}/braid run" in helm("install", "braid", CHART, f"--set={values}")
    pool.join("a")
    pool.join("b")
    yield pool
    kubectl("delete", "jobs,nodes", "--all")
    helm("uninstall", "braid")
    kubectl("delete", "pods", "--all", "--all-namespaces", "--force")


def upgrade(*values: str) -> str:
    return helm("upgrade", "braid", CHART, "--reset-then-reuse-values", *(f"--set={it}" for it in values))


def start_job(name: str, release: str, ranks: int) -> None:
    """The Job within the example JobSet."""
    text = (DEPLOY / "examples/jobset.yaml").read_text()
    text = text.replace(f"/{VERSION}/", f"/{release}/").replace("name: recommender}", f"name: {name}}}")
    (workers,) = yaml.safe_load(text)["spec"]["replicatedJobs"]
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}} | workers["template"]
    job["spec"] |= {"completions": ranks, "parallelism": ranks}
    kubectl("apply", "--validate=strict", "--warnings-as-errors", "--filename=-", stdin=json.dumps(job))


def releases_of_ranks(pool: Pool, job: str, nodes: list[str]) -> set[str]:
    ranks = [pod["spec"] for pod in eventually(lambda: assert_pods_on(nodes, job))]
    placed = [it for it in ranks if "nodeName" in it]
    return {pool.release_loaded(it["nodeName"], it["containers"][0]["command"][0]) for it in placed}


def test_a_job_has_one_release_through_an_upgrade_and_a_rollback(pool: Pool) -> None:
    pool.roll_out()
    # Each node has GPUs to spare, so only the example's anti-affinity keeps the third rank waiting.
    start_job("before", OLD, ranks=3)
    assert releases_of_ranks(pool, "before", ["", "a", "b"]) == {OLD}

    assert f"{REPOSITORY}:{OLD}" in upgrade(f"image.tag={NEW}")

    def upgrade_one_node() -> None:
        # The controller replaces one pod at a time, so a step of the kubelets cannot finish both.
        pool.sync(["a", "b"])
        assert {pool.release_loaded(node) for node in "ab"} == {OLD, NEW}

    eventually(upgrade_one_node)
    start_job("during", OLD, ranks=3)
    pool.join("c")
    assert releases_of_ranks(pool, "during", ["", "a", "b"]) == {OLD}

    def install_on_the_new_node() -> None:
        pool.sync(["c"])
        assert TAINT not in taints("c")

    eventually(install_on_the_new_node)
    assert {pool.release_loaded(node) for node in "ab"} == {OLD, NEW} and pool.release_loaded("c") == NEW
    for job in ("before", "during"):
        assert releases_of_ranks(pool, job, ["a", "b", "c"]) == {OLD}

    pool.roll_out()
    start_job("after", NEW, ranks=3)
    assert releases_of_ranks(pool, "after", ["a", "b", "c"]) == {NEW}

    helm("rollback", "braid")
    pool.join("d")
    pool.roll_out()
    assert {pool.release_loaded(node) for node in pool.nodes} == {OLD} and TAINT not in taints("d")
    assert releases_of_ranks(pool, "after", ["a", "b", "c"]) == {NEW}

    # The rollback has left nothing behind that would hold the next upgrade back.
    upgrade(f"image.tag={NEW}")
    pool.roll_out()
    assert {pool.release_loaded(node) for node in pool.nodes} == {NEW}


def test_a_new_node_gets_the_named_releases_and_the_previous_ones_that_ran(pool: Pool) -> None:
    pool.roll_out()
    upgrade("image.tag=mistyped")

    def is_stuck() -> None:
        pool.sync(pool.nodes)
        assert any(
            pod["spec"]["containers"][0]["image"].endswith("mistyped") for pod in pods("braid-installer")
        )

    eventually(is_stuck)
    pool.push("0.9.0")
    upgrade(f"image.tag={NEW}", "extraReleases={0.9.0}")
    # A change of settings alone must not forget the old release.
    upgrade("default=true")
    pool.join("c")
    pool.roll_out()
    assert pool.releases("c") == ["0.9.0", OLD, NEW]

    notes = upgrade("image.tag=3.0.0", "previousReleases=1")
    assert f":{NEW}" in notes and f":{OLD}" not in notes


def test_an_installer_can_take_one_taint_off_its_own_node_and_do_nothing_else(pool: Pool) -> None:
    installers = eventually(lambda: assert_pods_on(["a", "b"], "braid-installer"))
    (pod,) = (it for it in installers if it["spec"]["nodeName"] == "a")
    token = token_of(pod).strip()

    def assert_refused(node: str, cause: str, *operations: object) -> None:
        # `kubectl patch` would first get the node, which this account may not.
        flags = [
            "--insecure",
            "--silent",
            "--noproxy",
            "*",
            "--request",
            "PATCH",
            "--data",
            json.dumps(operations),
        ]
        flags += ["--oauth2-bearer", token, "-H", "Content-Type: application/json-patch+json"]
        url = f"https://127.0.0.1:6443/api/v1/nodes/{node}?dryRun=All"
        assert cause in subprocess.check_output(["curl", *flags, url], text=True)

    # The API server takes a moment to load a policy.
    eventually(lambda: assert_refused("b", "only the node that it runs on"))
    assert_refused("b", "only the node that it runs on", {"op": "remove", "path": "/spec/taints/1"})
    for operation in (
        {"op": "remove", "path": "/spec/taints/0"},
        {"op": "remove", "path": "/spec/taints"},
        {"op": "add", "path": "/spec/taints/-", "value": {"key": TAINT, "effect": "NoExecute"}},
        {"op": "add", "path": "/spec/unschedulable", "value": True},
        {"op": "add", "path": "/metadata/labels/team", "value": "other"},
        {"op": "add", "path": "/metadata/finalizers", "value": ["example.com/stay"]},
    ):
        assert_refused("a", "may only remove its start-up taint", operation)
    with pytest.raises(AssertionError, match="Forbidden"):
        kubectl("get", "node/b", f"--token={token}")

    (container,) = pod["spec"]["containers"]
    with pytest.raises(AssertionError, match="cannot create"):
        pool.run(pod, container, container["args"], root=Path("/proc"))
    assert TAINT in taints("a")
    pool.run(pod, container, container["args"])
    assert (taints("a"), taints("b")) == (["nvidia.com/gpu"], ["nvidia.com/gpu", TAINT])
    # The last taint takes the whole list with it.
    kubectl("taint", "node", "a", "nvidia.com/gpu-", f"{TAINT}:NoSchedule")
    pool.run(pod, container, container["args"])
    assert taints("a") == []
