"""Applies every manifest to a real control plane. Its nodes are only objects, so no pod starts."""

import contextlib
import json
import os
import secrets
import subprocess
import time
from pathlib import Path

import pytest

MANIFESTS = Path(__file__).resolve().parents[1] / "kubernetes"
ETCD, API = "http://127.0.0.1:2379", "https://127.0.0.1:6443"
PATIENCE_S = 180

GPU, CHOSEN = {"cloud.google.com/gke-accelerator": "nvidia-l4"}, {"nccl-net-braid": "enabled"}
NODES = {"chosen-1": GPU | CHOSEN, "chosen-2": GPU | CHOSEN, "other-gpu": GPU, "no-gpu": {}}


def kubectl(*arguments, stdin=None):
    done = subprocess.run(["kubectl", *arguments], input=stdin, text=True, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


def eventually(check):
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            return check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def apply(folder, *flags):
    kubectl("apply", "--validate=strict", "--warnings-as-errors", "--kustomize", folder, *flags)


def assert_pods_on(nodes, name):
    found = json.loads(kubectl("get", "pods", "-A", "-o=json", f"--selector=app.kubernetes.io/name={name}"))
    assert sorted(pod["spec"].get("nodeName", "") for pod in found["items"]) == nodes
    return found["items"]


def add_node(name, labels):
    node = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels | {"kubernetes.io/hostname": name}},
        "spec": {"taints": [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]},
        "status": {"allocatable": {"cpu": "48", "memory": "192Gi", "pods": "110"}},
    }
    kubectl("create", "--filename=-", stdin=json.dumps(node))


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    token, key, config = secrets.token_hex(), folder / "key.pem", folder / "kubeconfig"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    with contextlib.ExitStack() as stack:

        def start(program, *flags):
            # pytest shows this output if a test fails.
            server = stack.enter_context(subprocess.Popen([program, *flags], cwd=folder))
            stack.callback(server.kill)

        stack.enter_context(pytest.MonkeyPatch.context()).setenv("KUBECONFIG", os.fspath(config))
        kubectl("config", "set-cluster", "test", f"--server={API}", "--insecure-skip-tls-verify")
        kubectl("config", "set-credentials", "admin", f"--token={token}")
        kubectl("config", "set-context", "test", "--cluster=test", "--user=admin")
        kubectl("config", "use-context", "test")
        start("etcd", f"--listen-client-urls={ETCD}", f"--advertise-client-urls={ETCD}")
        start(
            "kube-apiserver",
            f"--etcd-servers={ETCD}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--service-account-issuer={API}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            # No kubelet will ever report these nodes ready.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        eventually(lambda: kubectl("get", "--raw=/readyz"))
        client = [f"--kubeconfig={config}", "--leader-elect=false", "--secure-port=0"]
        start("kube-controller-manager", *client, "--controllers=daemonset,job,serviceaccount")
        start("kube-scheduler", *client)
        for name, labels in NODES.items():
            add_node(name, labels)
        for namespace in ("default", "kube-system"):
            eventually(lambda namespace=namespace: kubectl("get", "serviceaccount/default", "-n", namespace))
        # The strictest level that Kubernetes defines.
        kubectl("label", "namespace/default", "pod-security.kubernetes.io/enforce=restricted")
        yield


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
