"""A real control plane. Its nodes are only objects, so no pod starts by itself."""

import contextlib
import json
import os
import secrets
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import pytest
import yaml

DEPLOY = Path(__file__).resolve().parents[1]
MANIFESTS, CHART = DEPLOY / "kubernetes", DEPLOY / "helm/braid"
VERSION = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
TAINT = "startup-taint.cluster-autoscaler.kubernetes.io/braid"
GPU, CHOSEN = {"cloud.google.com/gke-accelerator": "nvidia-l4"}, {"nccl-net-braid": "enabled"}
ETCD, API = "http://127.0.0.1:2379", "https://127.0.0.1:6443"
CONTROLLERS = "daemonset,job,serviceaccount,garbagecollector,persistentvolume-binder"
PATIENCE_S = 180

Object = dict[str, Any]
T = TypeVar("T")


def output(*command: str | Path, stdin: str | None = None) -> str:
    done = subprocess.run(command, input=stdin, text=True, capture_output=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    return done.stdout


def kubectl(*arguments: str | Path, stdin: str | None = None) -> str:
    return output("kubectl", *arguments, stdin=stdin)


def helm(*arguments: str | Path) -> str:
    return output("helm", *arguments, "--namespace=kube-system")


def eventually(check: Callable[[], T]) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            return check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def pods(name: str) -> list[Object]:
    selector = f"--selector=app.kubernetes.io/name={name}"
    return list(json.loads(kubectl("get", "pods", "-A", "-o=json", selector))["items"])


def assert_pods_on(nodes: list[str], name: str) -> list[Object]:
    """A pod that has no node counts as being on ""."""
    found = pods(name)
    assert sorted(pod["spec"].get("nodeName", "") for pod in found) == nodes
    return found


def taints(node: str) -> list[str]:
    return kubectl("get", f"node/{node}", "-o=jsonpath={.spec.taints[*].key}").split()


def add_node(name: str, labels: dict[str, str], *more_taints: str) -> None:
    node = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels | {"kubernetes.io/hostname": name}},
        "spec": {
            "taints": [{"key": key, "effect": "NoSchedule"} for key in ("nvidia.com/gpu", *more_taints)]
        },
        "status": {"allocatable": {"cpu": "48", "memory": "192Gi", "pods": "110", "nvidia.com/gpu": "8"}},
    }
    kubectl("create", "--filename=-", stdin=json.dumps(node))


@contextlib.contextmanager
def control_plane(folder: Path) -> Iterator[None]:
    token, key, config = secrets.token_hex(), folder / "key.pem", folder / "kubeconfig"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    with contextlib.ExitStack() as stack:

        def start(program: str, *flags: str) -> None:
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
            # No kubelet will ever report these nodes ready, or let go of a volume.
            "--disable-admission-plugins=TaintNodesByCondition,StorageObjectInUseProtection",
        )
        eventually(lambda: kubectl("get", "--raw=/readyz"))
        client = [f"--kubeconfig={config}", "--leader-elect=false", "--secure-port=0"]
        start("kube-controller-manager", *client, f"--controllers={CONTROLLERS}")
        start("kube-scheduler", *client)
        eventually(lambda: kubectl("get", "serviceaccount/default", "--namespace=default"))
        eventually(lambda: kubectl("get", "serviceaccount/default", "--namespace=kube-system"))
        # The strictest level that Kubernetes defines.
        kubectl("label", "namespace/default", "pod-security.kubernetes.io/enforce=restricted")
        yield
