"""Publishes the image and the chart to a registry on loopback."""

import json
import subprocess
import urllib.request
from pathlib import Path

from cluster import VERSION, helm, output
from container import ROOT, until

REGISTRY = "127.0.0.1:5000"
INDEX = "application/vnd.oci.image.index.v1+json"


def test_the_published_chart_names_an_image_for_both_architectures(tmp_path: Path) -> None:
    config = {"version": "0.1", "http": {"addr": REGISTRY}}
    storage = {"storage": {"filesystem": {"rootdirectory": str(tmp_path)}}}
    (tmp_path / "config.yml").write_text(json.dumps(config | storage))
    with subprocess.Popen(["docker-registry", "serve", tmp_path / "config.yml"]) as server:
        try:
            until(lambda: REGISTRY in output("ss", "--listening", "--tcp", "--numeric"))
            output(ROOT / "packaging/publish", f"{REGISTRY}/Team/", "--plain-http")
            chart = helm(
                "template", f"oci://{REGISTRY}/team/charts/braid", f"--version={VERSION}", "--plain-http"
            )
            url = f"http://{REGISTRY}/v2/team/braid-installer/manifests/{VERSION}"
            with urllib.request.urlopen(urllib.request.Request(url, headers={"Accept": INDEX})) as reply:
                images = json.load(reply)["manifests"]
        finally:
            server.kill()
    assert f'image: "{REGISTRY}/team/braid-installer:{VERSION}"' in chart
    assert sorted(it["platform"]["architecture"] for it in images) == ["amd64", "arm64"]
    (ROOT / f"dist/braid-{VERSION}.tgz").unlink()
