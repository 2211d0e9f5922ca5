"""Builds the image, and runs the manifests' own commands in it."""

import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CONTEXT = ROOT / "dist/image"
PAYLOAD = CONTEXT / "amd64"
LIBRARY = "libnccl-net-braid.so"
PATIENCE_S = 120


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (outcome := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return outcome


def descendants(pid):
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in read_if_alive(children).split():
            yield int(child)
            yield from descendants(child)


def read_if_alive(path):
    try:
        return path.read_text()
    except OSError:
        return ""


class Image:
    """Runs a container's commands as its user, with only the capabilities that it adds."""

    def __init__(self, storage, context, pod_spec):
        self.buildah = [
            "buildah",
            "--storage-driver=vfs",
            f"--root={storage}/root",
            f"--runroot={storage}/run",
        ]
        self.pod_spec = pod_spec
        recipe = ["--file", ROOT / "deploy/Containerfile", "--platform=linux/amd64", "--tag=braid-installer"]
        self.output("build", "--isolation=chroot", "--pull-never", *recipe, context)
        self.name = self.output("from", "--pull-never", "braid-installer")
        self.entrypoint = self.output("inspect", "--format={{index .OCIv1.Config.Entrypoint 0}}", self.name)

    def output(self, *arguments):
        return subprocess.check_output([*self.buildah, *arguments], text=True).strip()

    def command(self, manifest, volume, probe=False):
        """That of the manifest's first container."""
        pod = self.pod_spec(manifest)
        container = pod.get("initContainers", pod["containers"])[0]
        words = container["readinessProbe"]["exec"]["command"] if probe else None
        return self.command_in(pod, container, volume, words)

    def command_in(self, pod, container, volume=None, words=None, **variables):
        security = pod.get("securityContext", {}) | container["securityContext"]
        flags = [
            "--isolation=chroot",
            f"--user={security['runAsUser']}:{security.get('runAsGroup', 0)}",
            *(f"--volume={volume}:{mount['mountPath']}" for mount in container.get("volumeMounts", [])),
        ]
        # buildah drops after it adds, so `--cap-drop=all` would take the added ones too.
        known = subprocess.check_output(["setpriv", "--list-caps"], text=True).upper().split()
        added = security["capabilities"].get("add", [])
        flags += [f"--cap-{'add' if it in added else 'drop'}=CAP_{it}" for it in known]
        flags += [f"--env={name}={value}" for name, value in variables.items()]
        words = words or container.get("command") or [self.entrypoint, *container["args"]]
        return [*self.buildah, "run", *flags, self.name, "--", *words]

    def assert_refuses(self, manifest, volume, cause):
        def says_why():
            refusal = self.once(manifest, volume)
            assert refusal.returncode != 0
            return cause in refusal.stderr

        # buildah can lose what a container writes just before it exits.
        until(says_why)

    def once(self, manifest, volume):
        command = [word for word in self.command(manifest, volume) if word != "--keep"]
        return subprocess.run(command, text=True, capture_output=True, timeout=PATIENCE_S, umask=0o077)

    def apply(self, manifest, volume):
        done = self.once(manifest, volume)
        assert done.returncode == 0, done.stderr

    def is_ready(self, manifest, volume):
        return subprocess.run(self.command(manifest, volume, probe=True), timeout=PATIENCE_S).returncode == 0
