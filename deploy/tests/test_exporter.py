"""Runs the exporter's pod in its image, beside a job of another user in another PID namespace."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

from cluster import Object, output
from container import PATIENCE_S, Image, descendants, read_if_alive, until

JOB = {
    "securityContext": {"runAsUser": 65534, "capabilities": {}},
    "volumeMounts": [{"mountPath": "/records"}],
}


def scrape(host: str) -> str:
    command = ["curl", "--silent", "--noproxy", "*", f"http://{host}:9477/metrics"]
    return subprocess.run(command, text=True, capture_output=True).stdout


def kill_container(runtime: subprocess.Popen[bytes]) -> None:
    for pid in list(descendants(runtime.pid)):
        if Path(read_if_alive(Path(f"/proc/{pid}/cmdline")).split("\0")[0]).name in ("braid", "exe"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    runtime.wait(PATIENCE_S)


def test_it_serves_packs_and_prunes_a_jobs_records_with_no_privilege(
    image: Image, pod_spec: Callable[[str], Object], tmp_path: Path
) -> None:
    pod, records = pod_spec("exporter"), tmp_path / "records"
    (exporter,) = pod["containers"]
    records.mkdir(mode=0o755)  # as the kubelet makes it
    for _ in range(2):
        image.apply("exporter", records)
    assert records.stat().st_mode & 0o7777 == 0o3777

    with contextlib.ExitStack() as stack:

        def start(command: list[str]) -> subprocess.Popen[bytes]:
            runtime = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
            stack.callback(kill_container, runtime)
            return runtime

        start(image.command_in(pod, exporter, records))
        perf = ["/braid", "perf", "all_reduce", "-b", "8", "-e", "8", "-n", "50000000"]
        variables = {"NCCL_BRAID_RECORD_DIR": "/records", "POD_NAME": "training-0"}
        job = start(
            [
                "unshare",
                "--pid",
                "--fork",
                "--mount-proc",
                *image.command_in({}, JOB, records, perf, **variables),
            ]
        )
        until(lambda: "braid_processes 2" in scrape("127.0.0.1"))
        assert 'pod="training-0"' in scrape("[::1]")
        kill_container(job)
        until(lambda: "braid_processes 0" in scrape("127.0.0.1"))

    # A job must not be able to make the exporter hand out some other file.
    (records / "link.braid").symlink_to("/VERSION")
    pack = ["/braid-installer", "pack-records", "/records"]
    copies = tmp_path / "copies"
    copies.mkdir()

    def unpack() -> bool:
        archive = subprocess.check_output(image.command_in(pod, exporter, records, pack))
        # buildah can lose what a container writes just before it exits.
        return bool(archive) and subprocess.run(["tar", "-xC", copies], input=archive).returncode == 0

    until(unpack)
    (records / "link.braid").unlink()
    kept = {path.name: path.read_bytes() for path in records.glob("*.braid")}
    assert len(kept) == 2 and {path.name: path.read_bytes() for path in copies.iterdir()} == kept

    prune = [word for word in exporter["command"] if not word.startswith("--listen")]
    output(*image.command_in(pod, exporter, records, prune))
    assert {path.name for path in records.glob("*.braid")} == set(kept)
    for path in records.iterdir():
        os.utime(path, (0, 0))
    output(*image.command_in(pod, exporter, records, prune))
    assert not list(records.iterdir())
