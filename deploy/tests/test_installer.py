"""Builds the installer image, and runs the manifests' own commands in it on scratch folders."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]
CONTEXT = ROOT / "dist/image"
PAYLOAD = CONTEXT / "amd64"
LIBRARY = "libnccl-net-braid.so"
VERSION = yaml.safe_load((ROOT / "deploy/helm/braid/Chart.yaml").read_text())["appVersion"]
NAMES = ["braid", LIBRARY, "librccl-net-braid.so"]
INSTALLED = sorted([*NAMES, "releases", f"releases/{VERSION}", *(f"releases/{VERSION}/{it}" for it in NAMES)])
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
        assert listing(tmp_path / "braid") == INSTALLED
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
    library.resolve().with_name(f".{LIBRARY}.new").write_text("left by a killed installer")
    assert not image.is_ready("daemonset", tmp_path)
    image.apply("daemonset", tmp_path)
    assert image.is_ready("daemonset", tmp_path)
    assert command.stat().st_ino == untouched
    assert listing(tmp_path / "braid") == INSTALLED


def test_a_running_job_survives_an_upgrade_and_an_uninstall(image, next_image, tmp_path):
    image.apply("daemonset", tmp_path)
    library = (tmp_path / "braid" / LIBRARY).resolve()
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
        assert listing(tmp_path / "braid") == INSTALLED
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_it_is_the_default_only_while_asked(image, tmp_path):
    link = tmp_path / "lib64/libnccl-net.so"
    link.parent.mkdir()
    image.apply("daemonset", tmp_path)
    subprocess.run(["/sbin/ldconfig", "-n", link.parent], check=True)
    assert not os.path.lexists(link) and not image.is_ready("default", tmp_path)
    image.apply("default", tmp_path)
    assert link.read_bytes() == (PAYLOAD / LIBRARY).read_bytes() and image.is_ready("default", tmp_path)
    image.apply("daemonset", tmp_path)
    assert not os.path.lexists(link)


def test_the_default_gives_way_to_an_installer_that_copies_over_it(image, tmp_path):
    image.apply("default", tmp_path)
    (tmp_path / "tcpx.so").write_text("theirs")
    subprocess.run(["cp", tmp_path / "tcpx.so", tmp_path / "lib64/libnccl-net.so"], check=True)
    assert image.is_ready("daemonset", tmp_path)
    image.assert_refuses("default", tmp_path, "is another plugin")
    image.apply("uninstall", tmp_path)
    assert (tmp_path / "lib64/libnccl-net.so").read_text() == "theirs"


def test_the_last_release_stays_for_jobs_that_pin_it_and_for_a_rollback(tmp_path):
    # As release 0.1.0 left the node.
    (tmp_path / "braid").mkdir()
    (tmp_path / "lib64").mkdir()
    for name in NAMES[:2]:
        (tmp_path / "braid" / name).write_text("old")
        (tmp_path / "braid" / name).chmod(0o755)
    (tmp_path / "lib64/libnccl-net.so").symlink_to(f"../braid/{LIBRARY}")

    def install(*flags):
        command = [PAYLOAD / "braid-installer", "install", tmp_path, "--default", *flags]
        return subprocess.run(command, text=True, capture_output=True)

    def are_old():
        paths = [f"braid/{LIBRARY}", "braid/braid", "lib64/libnccl-net.so", f"braid/releases/0.1.0/{LIBRARY}"]
        return [(tmp_path / path).read_bytes() == b"old" for path in paths]

    assert install().returncode == 0 and are_old() == [False, False, False, True]
    assert install("--use=v0.1.0").returncode == 0 and are_old() == [True] * 4
    assert install("--use=0.1.0", "--check").returncode == 0 != install("--check").returncode
    assert f"which has 0.1.0, {VERSION}" in install("--use=0.0.7").stderr and are_old() == [True] * 4
    pinned = subprocess.check_output([tmp_path / f"braid/releases/{VERSION}/braid", "env"], text=True)
    assert f"releases/{VERSION}" in pinned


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


def run_two_pods(container, command, **variables):
    """Returns the log of the first."""
    env = {variable["name"]: variable.get("value") for variable in container["env"]} | variables
    env |= {"MASTER_ADDR": "localhost", "NCCL_SOCKET_IFNAME": "lo", "PATH": os.environ["PATH"]}
    pods = [subprocess.Popen(command, env=env | {"RANK": rank}, stdout=subprocess.PIPE) for rank in "01"]
    try:
        logs = [pod.communicate(timeout=PATIENCE_S)[0] for pod in pods]
    finally:
        for pod in pods:
            pod.kill()
    assert [pod.returncode for pod in pods] == [0, 0]
    return logs[0].decode()


def test_the_benchmarks_two_pods_meet(image, pod_spec, tmp_path):
    tmp_path.chmod(0o777)
    image.apply("benchmark", tmp_path)
    (container,) = pod_spec("benchmark")["containers"]
    command = command_on_volume(container, tmp_path)
    command[command.index("-e") + 1] = "1M"
    assert "# Out of bounds values : 0 OK" in run_two_pods(container, command)


def test_the_surveys_pods_survey_and_then_compare_with_the_nodes_plugin(image, pod_spec, tmp_path):
    tmp_path.chmod(0o777)
    image.apply("survey", tmp_path)
    (container,) = pod_spec("survey")["containers"]
    command = [word.replace("-e 256M", "-e 64K") for word in command_on_volume(container, tmp_path)]
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    # A copy of Braid stands in for Fast Socket.
    theirs = shutil.copy(PAYLOAD / LIBRARY, tmp_path / "libnccl-net.so")
    libnccl = cache / "nccl-referee/libnccl-2.30.7.so"
    log = run_two_pods(container, command, BRAID_LIBNCCL=libnccl, FAST_SOCKET=theirs)
    assert all(text in log for text in ("2 hosts: round trip", "socket-1x16", "libnccl-net.so")), log


def test_the_exporters_capabilities_are_enough_to_see_another_users_job(pod_spec):
    (container,) = pod_spec("exporter")["containers"]
    granted = "".join(f",+{it.lower()}" for it in container["securityContext"]["capabilities"]["add"])

    def metrics(capabilities):
        exporter = ["setpriv", f"--bounding-set=-all{capabilities}", PAYLOAD / "braid", "metrics"]
        return subprocess.check_output(
            [*exporter, f"--pid={','.join(map(str, descendants(job.pid)))}"], text=True
        )

    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        perf = [shutil.copy(PAYLOAD / "braid", folder), "perf", "all_reduce", "-e", "8", "-n", "50000000"]
        with subprocess.Popen(perf, user=65534, group=65534, cwd="/", stdout=subprocess.DEVNULL) as job:
            try:
                until(lambda: list(descendants(job.pid)) and "braid_processes 2" in metrics(granted))
                assert "braid_exporter_blind 1" in metrics("")
            finally:
                job.kill()
