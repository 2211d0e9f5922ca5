"""Runs the installer's manifests in its image, on scratch folders."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from cluster import VERSION
from container import LIBRARY, PATIENCE_S, PAYLOAD, ROOT, Image, descendants, read_if_alive, until

NAMES = ["braid", LIBRARY, "librccl-net-braid.so"]
INSTALLED = sorted([*NAMES, "releases", f"releases/{VERSION}", *(f"releases/{VERSION}/{it}" for it in NAMES)])


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.fixture(scope="module")
def next_image(tmp_path_factory, pod_spec):
    """Another build: the loader ignores what follows a file's last section."""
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
