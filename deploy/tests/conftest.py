"""These tests run from .ci/kubernetes: as root, in network and mount namespaces of their own."""

import subprocess

import pytest
import yaml

from cluster import MANIFESTS, control_plane
from container import CONTEXT, Image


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


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Gives the folder that holds the API server's certificate."""
    folder = tmp_path_factory.mktemp("cluster")
    with control_plane(folder):
        yield folder


@pytest.fixture(scope="session")
def image(tmp_path_factory, pod_spec):
    return Image(tmp_path_factory.mktemp("storage"), CONTEXT, pod_spec)
