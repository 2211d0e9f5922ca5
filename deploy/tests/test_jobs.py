"""Runs the commands of the example pod and of the Jobs that measure a pool."""

import os
import shutil
import subprocess
from pathlib import Path

from container import LIBRARY, PATIENCE_S, PAYLOAD


def command_on_volume(container, volume):
    (mount,) = container["volumeMounts"]
    return [word.replace(mount["mountPath"], str(volume)) for word in container["command"]]


def test_init_container_gives_the_workload_its_plugin(image, pod_spec, tmp_path):
    tmp_path.chmod(0o777)  # as an emptyDir is
    image.apply("init-container", tmp_path)
    command = command_on_volume(pod_spec("init-container")["containers"][0], tmp_path)
    variables = subprocess.check_output([*command[: command.index("--") + 1], "env"], text=True)
    assert "NCCL_NET=Braid" in variables and str(tmp_path) in variables


def variables_of(container, rank):
    variables = {variable["name"]: variable.get("value") for variable in container["env"]}
    return variables | {"RANK": rank, "MASTER_ADDR": "localhost", "NCCL_SOCKET_IFNAME": "lo"}


def run_two_pods(start):
    """Returns the log of the first."""
    pods = [start(rank) for rank in "01"]
    try:
        logs = [pod.communicate(timeout=PATIENCE_S)[0] for pod in pods]
    finally:
        for pod in pods:
            pod.kill()
    assert [pod.returncode for pod in pods] == [0, 0]
    return logs[0].decode()


def test_the_benchmarks_two_pods_meet(image, pod_spec):
    pod = pod_spec("benchmark")
    (container,) = pod["containers"]
    command = container["command"]
    command[command.index("-e") + 1] = "1M"

    def start(rank):
        in_image = image.command_in(pod, container, words=command, **variables_of(container, rank))
        return subprocess.Popen(in_image, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)

    # buildah can lose the last lines. The exit status says that the data was right.
    assert "busbw" in run_two_pods(start)


def test_the_surveys_pods_survey_and_then_compare_with_the_nodes_plugin(image, pod_spec, tmp_path):
    tmp_path.chmod(0o777)
    image.apply("survey", tmp_path)
    (container,) = pod_spec("survey")["containers"]
    *shell, script = command_on_volume(container, tmp_path)
    script = script.replace("-e 256M", "-e 64K").replace("dlrm --scale 4", "dlrm --scale 1024 -n 2 -w 1")
    command = [*shell, script.replace("braid compare", "braid compare --runs 1")]
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    # A copy of Braid stands in for Fast Socket.
    theirs = shutil.copy(PAYLOAD / LIBRARY, tmp_path / "libnccl-net.so")
    libnccl = cache / "nccl-referee/libnccl-2.30.7.so"
    paths = {"BRAID_LIBNCCL": libnccl, "FAST_SOCKET": theirs, "PATH": os.environ["PATH"]}
    log = run_two_pods(
        lambda rank: subprocess.Popen(
            command, env=variables_of(container, rank) | paths, stdout=subprocess.PIPE
        )
    )
    assert all(text in log for text in ("2 hosts: round trip", "socket-1x16", "libnccl-net.so", "dlrm")), log
