"""Builds the installer image, and runs the manifests' own commands in it on scratch folders."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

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


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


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
    """Stands in for the kubelet: runs a container's commands as its user, with no capabilities."""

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
        pod = self.pod_spec(manifest)
        container = pod.get("initContainers", pod["containers"])[0]
        user = (pod.get("securityContext", {}) | container["securityContext"])["runAsUser"]
        (mount,) = container["volumeMounts"]
        words = (
            container["readinessProbe"]["exec"]["command"] if probe else [self.entrypoint, *container["args"]]
        )
        limits = ["--isolation=chroot", f"--user={user}", "--cap-drop=all"]
        return [
            *self.buildah,
            "run",
            *limits,
            f"--volume={volume}:{mount['mountPath']}",
            self.name,
            "--",
            *words,
        ]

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


@pytest.fixture(scope="module")
def image(tmp_path_factory, pod_spec):
    return Image(tmp_path_factory.mktemp("storage"), CONTEXT, pod_spec)


@pytest.fixture(scope="module")
def next_image(tmp_path_factory, pod_spec):
    """Another release: the loader ignores what follows a file's last section."""
    context = tmp_path_factory.mktemp("context")
    shutil.copytree(PAYLOAD, context / "amd64")
    for name in (LIBRARY, "braid"):
        with (context / "amd64" / name).open("ab") as file:
            file.write(b"next")
    return Image(tmp_path_factory.mktemp("storage"), context, pod_spec)


def test_daemonset_is_ready_only_once_installed_and_stops_on_sigterm(image, tmp_path):
    assert not image.is_ready("daemonset", tmp_path)
    pod = subprocess.Popen(image.command("daemonset", tmp_path), stdin=subprocess.DEVNULL)
    try:
        until(lambda: image.is_ready("daemonset", tmp_path))
        assert listing(tmp_path) == ["braid", "braid/braid", f"braid/{LIBRARY}"]
        assert (tmp_path / "braid" / LIBRARY).read_bytes() == (PAYLOAD / LIBRARY).read_bytes()
    finally:
        for pid in list(descendants(pod.pid)):
            if read_if_alive(Path(f"/proc/{pid}/cmdline")).startswith(image.entrypoint):
                os.kill(pid, signal.SIGTERM)
    assert pod.wait(PATIENCE_S) == 0


def test_any_user_can_read_what_is_installed(image, tmp_path):
    image.apply("default", tmp_path)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o755}


def test_a_restart_rewrites_only_what_is_damaged(image, tmp_path):
    image.apply("daemonset", tmp_path)
    library, command = tmp_path / "braid" / LIBRARY, tmp_path / "braid/braid"
    untouched = command.stat().st_ino
    library.write_bytes(bytes(library.stat().st_size))
    library.with_name(f".{LIBRARY}.new").write_text("left by a killed installer")
    assert not image.is_ready("daemonset", tmp_path)
    image.apply("daemonset", tmp_path)
    assert image.is_ready("daemonset", tmp_path)
    assert command.stat().st_ino == untouched
    assert listing(tmp_path / "braid") == ["braid", LIBRARY]


def test_a_running_job_survives_an_upgrade_and_an_uninstall(image, next_image, tmp_path):
    image.apply("daemonset", tmp_path)
    library = tmp_path / "braid" / LIBRARY
    referee = [ROOT / "nccl-tests/referee/referee", library, "--work", "verify", "--seconds", "10"]

    def mappings():
        maps = (read_if_alive(Path(f"/proc/{pid}/maps")) for pid in descendants(job.pid))
        return [text for text in maps if str(library) in text]

    with subprocess.Popen(referee, stdout=subprocess.PIPE, text=True) as job:
        until(lambda: len(mappings()) == 2 or job.poll() is not None)
        next_image.apply("daemonset", tmp_path)
        assert [f"{library} (deleted)" in text for text in mappings()] == [True, True]
        assert library.read_bytes().endswith(b"next")
        image.apply("uninstall", tmp_path)
        report = job.communicate(timeout=PATIENCE_S)[0]
    assert job.returncode == 0 and "rounds=" in report, report


def test_a_full_disk_leaves_the_old_release_whole(image, next_image, tmp_path):
    # Room for one release and the next one's library, but not for its command too.
    room = (PAYLOAD / "braid").stat().st_size + 2 * (PAYLOAD / LIBRARY).stat().st_size + (64 << 10)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={room}", "tmpfs", tmp_path], check=True)
    try:
        image.apply("daemonset", tmp_path)
        next_image.assert_refuses("daemonset", tmp_path, "No space left on device")
        assert not next_image.is_ready("daemonset", tmp_path)
        assert image.is_ready("daemonset", tmp_path)
        assert listing(tmp_path / "braid") == ["braid", LIBRARY]
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_it_is_the_default_only_while_asked(image, tmp_path):
    link = tmp_path / "lib64/libnccl-net.so"
    link.parent.mkdir()
    image.apply("daemonset", tmp_path)
    subprocess.run(["/sbin/ldconfig", "-n", link.parent], check=True)
    assert not link.is_symlink() and not image.is_ready("default", tmp_path)
    image.apply("default", tmp_path)
    assert link.resolve() == tmp_path / "braid" / LIBRARY and image.is_ready("default", tmp_path)
    image.apply("daemonset", tmp_path)
    assert not link.is_symlink()


@pytest.mark.parametrize("kind", ["file", "link", "dangling link"])
def test_another_vendors_plugin_is_left_alone(image, tmp_path, kind):
    theirs = tmp_path / "lib64/libnccl-net.so"
    theirs.parent.mkdir()
    if kind != "file":
        theirs.symlink_to("libnccl-net-other.so")
    if kind != "dangling link":
        theirs.write_text("theirs")
    before, inode = listing(tmp_path), theirs.lstat().st_ino
    image.assert_refuses("default", tmp_path, "is another plugin")
    assert not image.is_ready("default", tmp_path) and image.is_ready("daemonset", tmp_path)
    image.apply("uninstall", tmp_path)
    assert (listing(tmp_path), theirs.lstat().st_ino) == (before, inode)
    assert kind == "dangling link" or theirs.read_text() == "theirs"


def test_uninstall_removes_everything_and_can_be_repeated(image, tmp_path):
    image.apply("default", tmp_path)
    assert not image.is_ready("uninstall", tmp_path)
    for _ in range(2):
        image.apply("uninstall", tmp_path)
        assert listing(tmp_path) == ["lib64"] and image.is_ready("uninstall", tmp_path)


def command_on_volume(container, volume):
    (mount,) = container["volumeMounts"]
    return [word.replace(mount["mountPath"], str(volume)) for word in container["command"]]


def test_init_container_gives_the_workload_its_plugin(image, pod_spec, tmp_path):
    tmp_path.chmod(0o777)  # as an emptyDir is
    image.apply("init-container", tmp_path)
    command = command_on_volume(pod_spec("init-container")["containers"][0], tmp_path)
    variables = subprocess.check_output([*command[: command.index("--") + 1], "env"], text=True)
    assert "NCCL_NET=Braid" in variables and str(tmp_path) in variables


def test_the_benchmarks_two_pods_meet(image, pod_spec, tmp_path):
    tmp_path.chmod(0o777)
    image.apply("benchmark", tmp_path)
    (container,) = pod_spec("benchmark")["containers"]
    command = command_on_volume(container, tmp_path)
    command[command.index("-e") + 1] = "1M"
    env = {variable["name"]: variable.get("value") for variable in container["env"]}
    env |= {"MASTER_ADDR": "localhost", "NCCL_SOCKET_IFNAME": "lo"}
    pods = [subprocess.Popen(command, env=env | {"RANK": rank}, stdout=subprocess.PIPE) for rank in "01"]
    try:
        tables = [pod.communicate(timeout=PATIENCE_S)[0] for pod in pods]
    finally:
        for pod in pods:
            pod.kill()
    assert [pod.returncode for pod in pods] == [0, 0]
    assert b"# Out of bounds values : 0 OK" in tables[0]
