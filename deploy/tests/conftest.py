"""These tests run from .ci/kubernetes: as root, in network and mount namespaces of their own."""

import subprocess
from pathlib import Path

import pytest
import yaml

MANIFESTS = Path(__file__).resolve().parents[1] / "kubernetes"


@pytest.fixture(scope="session")
def pod_spec():
    """Gives the pod of a folder of manifests, as kustomize renders it."""

    def render(folder):
        text = subprocess.check_output(["kubectl", "kustomize", MANIFESTS / folder])
        (workload,) = (
            item for item in yaml.safe_load_all(text) if item["kind"] in ("DaemonSet", "Job", "Pod")
        )
        return workload["spec"].get("template", workload)["spec"]

    return render
