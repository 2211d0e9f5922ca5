"""Stands in for the kubelets of a pool: runs the installer's pods on scratch folders, when a test says so."""

import json
import shutil
from pathlib import Path

from cluster import CHOSEN, GPU, TAINT, Object, add_node, eventually, kubectl, output, pods
from container import LIBRARY, PAYLOAD

REPOSITORY = "braid-installer"
API_VARIABLES = ["KUBERNETES_SERVICE_HOST=127.0.0.1", "KUBERNETES_SERVICE_PORT=6443"]


def token_of(pod: Object) -> str:
    """As the kubelet asks for it: bound to the pod, and so naming its node."""
    bound = ["--bound-object-kind=Pod", f"--bound-object-name={pod['metadata']['name']}"]
    return kubectl("create", "token", pod["spec"]["serviceAccountName"], "-n=kube-system", *bound)


class Pool:
    def __init__(self, folder: Path, certificate: Path) -> None:
        self.folder, self.certificate = folder, certificate
        self.images: dict[str, Path] = {}
        self.nodes: list[str] = []

    def push(self, version: str) -> None:
        """Makes a release out of this one. The loader ignores what follows a library's last section."""
        image = self.images[f"{REPOSITORY}:{version}"] = self.folder / "images" / version
        shutil.copytree(PAYLOAD, image)
        (image / "VERSION").write_text(version)
        with (image / LIBRARY).open("ab") as library:
            library.write(f"\n{version}".encode())

    def join(self, node: str) -> None:
        (self.folder / node).mkdir()
        add_node(node, GPU | CHOSEN, TAINT)
        self.nodes.append(node)

    def releases(self, node: str) -> list[str]:
        return sorted(path.name for path in (self.folder / node / "braid/releases").iterdir())

    def release_loaded(self, node: str, command: str = "/usr/local/nvidia/braid/braid") -> str:
        """The release of the library that NCCL would load under this `braid run`."""
        braid = command.replace("/usr/local/nvidia", str(self.folder / node))
        folder = output(braid, "run", "--", "printenv", "LD_LIBRARY_PATH").strip().split(":")[0]
        return Path(folder, LIBRARY).read_bytes().rpartition(b"\n")[2].decode()

    def sync(self, nodes: list[str]) -> None:
        """Ends these nodes' installers that were deleted, and starts the new ones whose images exist."""
        for pod in pods("braid-installer"):
            name, spec = pod["metadata"]["name"], pod["spec"]
            if spec.get("nodeName") not in nodes:
                continue
            containers = spec.get("initContainers", []) + spec["containers"]
            if "deletionTimestamp" in pod["metadata"]:
                kubectl("delete", "pod", name, "-n=kube-system", "--force", "--ignore-not-found")
            elif pod["status"]["phase"] == "Pending" and all(it["image"] in self.images for it in containers):
                for container in containers:
                    self.run(pod, container, container["args"])
                self.run(pod, containers[-1], containers[-1]["readinessProbe"]["exec"]["command"][1:])
                self.report_ready(name, containers[-1])

    def run(self, pod: Object, container: Object, arguments: list[str], root: Path | None = None) -> None:
        node, secrets = pod["spec"]["nodeName"], self.folder / "run"
        account = secrets / "secrets/kubernetes.io/serviceaccount"
        account.mkdir(parents=True, exist_ok=True)
        (account / "token").write_text(token_of(pod))
        shutil.copy(self.certificate, account / "ca.crt")
        volume = str(root or self.folder / node)
        words = [it.replace("$(NODE_NAME)", node).replace("/host/nvidia", volume) for it in arguments]
        mounted = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            'mount --bind "$0" /var/run && exec env "$@"',
            str(secrets),
        ]
        program = self.images[container["image"]] / "braid-installer"
        output(*mounted, *API_VARIABLES, program, *(it for it in words if it != "--keep"))

    def report_ready(self, name: str, container: Object) -> None:
        running = {"name": container["name"], "image": container["image"], "state": {"running": {}}}
        status = {
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [running],
        }
        patch = f"--patch={json.dumps({'status': status})}"
        kubectl("patch", "pod", name, "-n=kube-system", "--subresource=status", patch)

    def roll_out(self) -> None:
        def is_done() -> None:
            self.sync(self.nodes)
            found = json.loads(kubectl("get", "daemonset/braid-installer", "-n=kube-system", "-o=json"))
            status = found["status"]
            assert status.get("observedGeneration") == found["metadata"]["generation"]
            assert status.get("updatedNumberScheduled") == status["numberReady"] == len(self.nodes)

        eventually(is_done)
