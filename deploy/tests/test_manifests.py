"""Applies every manifest to a real control plane. Its nodes are only objects, so no pod starts."""

import contextlib
import json
import os
import secrets
import subprocess
import time
from pathlib import Path

import pytest
import yaml

MANIFESTS = Path(__file__).resolve().parents[1] / "kubernetes"
CHART = MANIFESTS.with_name("helm") / "braid"
INSTALLER = MANIFESTS.parents[1] / "dist/image/amd64/braid-installer"
TAINT = "startup-taint.cluster-autoscaler.kubernetes.io/braid"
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
        "status": {"allocatable": {"cpu": "48", "memory": "192Gi", "pods": "110", "nvidia.com/gpu": "1"}},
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
        yield folder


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


def test_the_start_up_taint_goes_once_braid_is_installed_and_no_other_does(cluster, pod_spec, tmp_path):
    def taints():
        return kubectl("get", "node/other-gpu", "-o=jsonpath={.spec.taints[*].key}").split()

    apply(MANIFESTS / "taint")
    kubectl("taint", "node", "other-gpu", f"{TAINT}:NoSchedule")
    pod, account = pod_spec("taint"), tmp_path / "secrets/kubernetes.io/serviceaccount"
    account.mkdir(parents=True)
    (account / "token").write_text(kubectl("create", "token", pod["serviceAccountName"], "-n=kube-system"))
    (account / "ca.crt").write_text((cluster / "apiserver.crt").read_text())

    def run_pod(root):
        words = [word.replace("$(NODE_NAME)", "other-gpu") for word in pod["containers"][0]["args"]]
        words = [str(root) if word == "/host/nvidia" else word for word in words if word != "--keep"]
        mounted = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /var/run && exec "$@"', tmp_path]
        env = os.environ | {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "6443"}
        return subprocess.run([*mounted, INSTALLER, *words], env=env).returncode

    try:
        assert run_pod("/proc") != 0 and TAINT in taints()
        assert run_pod(tmp_path) == 0 and taints() == ["nvidia.com/gpu"]
    finally:
        kubectl("delete", "--kustomize", MANIFESTS / "taint")


def helm(*arguments):
    done = subprocess.run(["helm", *arguments, "--namespace=kube-system"], text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def render(*values):
    text = helm(
        "template", CHART, "--set=image.repository=braid-installer", *(f"--set={it}" for it in values)
    )
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text) if item}


@pytest.mark.parametrize(
    ("folder", "value", "name"),
    [
        ("daemonset", "default=false", "braid-installer"),
        ("default", "default=true", "braid-installer"),
        ("uninstall", "uninstall=true", "braid-installer"),
        ("taint", "removeTaint=true", "braid-installer"),
        ("exporter", "exporter.enabled=true", "braid-exporter"),
    ],
)
def test_the_chart_runs_what_the_folders_do(pod_spec, folder, value, name):
    def essence(pod):
        for container in pod["containers"] + pod.get("initContainers", []):
            container["image"] = container["image"].split(":")[0]
            container.get("args", []).sort()
            container.get("readinessProbe", {}).get("exec", {}).get("command", []).sort()
        return {key: it for key, it in pod.items() if it and key not in ("affinity", "nodeSelector")}

    assert essence(render(value)["DaemonSet", name]["spec"]["template"]["spec"]) == essence(pod_spec(folder))


def test_the_chart_wraps_the_rules_the_dashboard_and_the_pod_monitor():
    items = render("exporter.podMonitor=true", "exporter.rules=true", "exporter.dashboard=true")
    assert items["PrometheusRule", "braid"]["spec"] == yaml.safe_load(
        (CHART / "files/rules.yaml").read_text()
    )
    assert json.loads(items["ConfigMap", "braid-dashboard"]["data"]["braid.json"])["uid"] == "braid"
    monitor = yaml.safe_load((MANIFESTS / "exporter/podmonitor.yaml").read_text())
    assert items["PodMonitor", "braid-exporter"]["spec"] == monitor["spec"]
    with pytest.raises(AssertionError, match="defualt"):
        render("defualt=true")


def test_the_chart_installs_and_rolls_back():
    def arguments():
        path = "-o=jsonpath={.spec.template.spec.containers[0].args}"
        return kubectl("get", "daemonset/braid-installer", "-n=kube-system", path)

    kubectl("delete", "--kustomize", MANIFESTS / "daemonset", "--ignore-not-found")
    values = "image.repository=braid-installer,removeTaint=true,exporter.enabled=true,exporter.dashboard=true"
    helm("install", "braid", CHART, f"--set={values}")
    try:
        eventually(lambda: assert_pods_on(["chosen-1", "chosen-2"], "braid-exporter"))
        helm("upgrade", "braid", CHART, "--reuse-values", "--set=use=0.1.0")
        assert "--use=0.1.0" in arguments()
        helm("rollback", "braid")
        assert "--use" not in arguments()
    finally:
        helm("uninstall", "braid")


def test_the_job_within_the_jobset_is_accepted():
    jobset = yaml.safe_load(MANIFESTS.with_name("examples").joinpath("jobset.yaml").read_text())
    (workers,) = jobset["spec"]["replicatedJobs"]
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "workers"}} | workers["template"]
    flags = ["--validate=strict", "--warnings-as-errors", "--dry-run=server", "--filename=-"]
    assert "created" in kubectl("apply", *flags, stdin=json.dumps(job))
