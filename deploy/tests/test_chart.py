"""Renders the chart."""

import json
from collections.abc import Callable

import pytest
import yaml

from cluster import CHART, DEPLOY, MANIFESTS, VERSION, Object, helm, kubectl

EXPORTER = "exporter.enabled=true"


def by_kind_and_name(text: str) -> dict[tuple[str, str], Object]:
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text) if item}


def render(*values: str, flags: tuple[str, ...] = ()) -> dict[tuple[str, str], Object]:
    settings = (f"--set={it}" for it in ("image.repository=braid-installer", *values))
    return by_kind_and_name(helm("template", CHART, *settings, *flags))


def containers(daemon_set: Object) -> list[Object]:
    pod = daemon_set["spec"]["template"]["spec"]
    return [*pod.get("initContainers", []), *pod["containers"]]


def essence(item: Object) -> Object:
    if item["kind"] != "DaemonSet":
        return item
    for container in containers(item):
        container["image"] = container["image"].split(":")[0]
        container.pop("imagePullPolicy", None)
        container.get("args", []).sort()
        container.get("readinessProbe", {}).get("exec", {}).get("command", []).sort()
    pod = item["spec"]["template"]["spec"]
    return {key: it for key, it in pod.items() if key not in ("affinity", "nodeSelector")}


@pytest.mark.parametrize(
    ("folder", "value"),
    [
        ("daemonset", "default=false"),
        ("default", "default=true"),
        ("uninstall", "uninstall=true"),
        ("taint", "removeTaint=true"),
        ("exporter", EXPORTER),
    ],
)
def test_it_makes_what_the_folders_do(folder: str, value: str) -> None:
    chart, plain = render(value), by_kind_and_name(kubectl("kustomize", MANIFESTS / folder))
    assert set(chart) == {*plain, ("DaemonSet", "braid-installer")}
    assert {key: essence(chart[key]) for key in plain} == {key: essence(it) for key, it in plain.items()}


def test_the_usual_values_reach_both_daemonsets() -> None:
    digest = "sha256:" + "ab" * 32
    placement = {
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
        "imagePullSecrets": [{"name": "pull"}],
    }
    values = placement | {
        "image": {"digest": digest, "pullPolicy": "Always"},
        "podLabels": {"team": "007", "app.kubernetes.io/name": "would break the selector"},
        "podAnnotations": {"note": 'a: "b"\n{{ c }}'},
        "updateStrategy": {"type": "OnDelete"},
        "extraReleases": ["0.2.0", "mirror.example/braid:0.2.1"],
        "resources": {"limits": {"memory": "1Gi"}},
        "exporter": {"port": 9000, "resources": {"limits": {"memory": "1Gi"}}},
    }
    items = render(EXPORTER, flags=(f"--set-json={json.dumps(values)}",))
    installer, exporter = items["DaemonSet", "braid-installer"], items["DaemonSet", "braid-exporter"]
    for item in (installer, exporter):
        template = item["spec"]["template"]
        assert item["spec"]["updateStrategy"] == {"type": "OnDelete"}
        assert template["metadata"]["labels"] == item["spec"]["selector"]["matchLabels"] | {"team": "007"}
        assert template["metadata"]["annotations"] == values["podAnnotations"]
        assert {key: template["spec"][key] for key in placement} == placement
        assert containers(item)[-1]["image"] == f"braid-installer:{VERSION}@{digest}"
        for container in containers(item):
            assert (container["imagePullPolicy"], container["resources"]["limits"]["memory"]) == (
                "Always",
                "1Gi",
            )
    extra = [it["image"] for it in containers(installer)[:-1]]
    assert extra == ["braid-installer:0.2.0", "mirror.example/braid:0.2.1"]
    assert "--listen=:9000" in containers(exporter)[-1]["command"]
    assert containers(exporter)[-1]["ports"][0]["containerPort"] == 9000
    assert items["NetworkPolicy", "braid-exporter"]["spec"]["ingress"][0]["ports"] == [{"port": 9000}]


def test_it_wraps_the_rules_the_dashboard_and_the_monitors() -> None:
    kinds = ("podMonitor", "rules", "clusterPodMonitoring", "clusterRules", "dashboard")
    items = render(EXPORTER, *(f"exporter.{it}=true" for it in kinds))
    rules = yaml.safe_load((CHART / "files/rules.yaml").read_text())
    assert items["PrometheusRule", "braid"]["spec"] == items["ClusterRules", "braid"]["spec"] == rules
    assert json.loads(items["ConfigMap", "braid-dashboard"]["data"]["braid.json"])["uid"] == "braid"
    monitor = yaml.safe_load((MANIFESTS / "exporter/podmonitor.yaml").read_text())
    assert items["PodMonitor", "braid-exporter"]["spec"] == monitor["spec"]
    selector = items["DaemonSet", "braid-exporter"]["spec"]["selector"]
    assert items["ClusterPodMonitoring", "braid-exporter"]["spec"]["selector"] == selector


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: render("defualt=true"), "defualt"),
        (lambda: render("image.digest=0123"), "digest"),
        (lambda: render("image.repository="), "set image.repository"),
        (lambda: render("exporter.podMonitor=true"), "without exporter.enabled"),
        (lambda: render("exporter.clusterPodMonitoring=true"), "without exporter.enabled"),
        (lambda: render(flags=("--kube-version=1.29.9-gke.1",)), "kubeVersion"),
    ],
)
def test_it_refuses(attempt: Callable[[], object], cause: str) -> None:
    with pytest.raises(AssertionError, match=cause):
        attempt()


def test_it_admits_gkes_version_numbers() -> None:
    assert render(flags=("--kube-version=1.30.0-gke.1",))


def test_the_chart_and_the_example_name_this_release() -> None:
    assert (DEPLOY.parent / "dist/image/amd64/VERSION").read_text().strip() == VERSION
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["version"] == VERSION
    assert f"/releases/{VERSION}/braid" in (DEPLOY / "examples/jobset.yaml").read_text()
