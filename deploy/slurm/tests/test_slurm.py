"""Runs the commands of docs/slurm.md on a real slurmctld and slurmd."""

import json
import os
import re
import signal
import urllib.request

from slurm_cluster import HOME, LIBNCCL, NODES, run, shell, until

SBATCH = "sbatch --parsable --gpus-per-node=1"
SCRIPT = "/usr/share/braid/slurm/train.sbatch"


def log_of(job: str) -> str:
    return (HOME / f"slurm-{job.strip()}.out").read_text()


def state_of(job: str) -> str:
    return run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").strip()


def submit(arguments: str, flags: str = "") -> str:
    return shell(f"{SBATCH} {flags} {SCRIPT} {arguments}").strip()


def wait_for(job: str) -> str:
    until(lambda: state_of(job) in ("COMPLETED", "FAILED"))
    return state_of(job)


def test_the_survey_measures_every_node() -> None:
    # The nodes share a machine, so any of them may be a suspect, which sets the exit status.
    report = json.loads(shell("srun -N 3 braid survey --rounds 1 --json", check=False))
    assert {path["from"] for path in report["paths"] if not path["error"]} == set(range(len(NODES)))


def test_the_comparison_runs_braid_beside_socket() -> None:
    plan = "--runs 1 --plugin braid --plugin socket all_reduce -b 1M -e 1M -n 2"
    table = shell(f"BRAID_LIBNCCL={LIBNCCL} srun -N 2 braid compare {plan}")
    assert re.search(r"\bbraid +\d", table) and re.search(r"\bsocket +\d", table), table


def test_the_batch_script_trains() -> None:
    # With no GPU, PyTorch itself cannot use NCCL. The next test sends through Braid.
    job = submit("dlrm.py --backend=gloo --steps=3")
    assert wait_for(job) == "COMPLETED" and "The loss went from" in log_of(job), log_of(job)


def test_the_exporters_see_a_job_and_its_records_are_collected_when_it_dies() -> None:
    (HOME / "rank").write_text(
        'echo "NCCL_NET is $NCCL_NET"; echo $$ >"pid-$RANK"\n'
        "exec braid perf all_reduce -b 1K -e 1K -N 1000000 -T 300\n"
    )
    job = submit("--no-python sh rank", flags="--nodelist=gpu-1,gpu-2")

    def has_peer(node: str, peer: str) -> bool:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://{node}:9477/metrics"
        ) as reply:
            return f'peer="{peer}"' in reply.read().decode()

    until(lambda: (has_peer("gpu-1", "gpu-2") and has_peer("gpu-2", "gpu-1")) or state_of(job) == "FAILED")
    assert "gpu-2" in shell("braid top gpu-{1..2}"), log_of(job)
    os.kill(int((HOME / "pid-1").read_text()), signal.SIGKILL)
    assert wait_for(job) == "FAILED" and log_of(job).count("NCCL_NET is Braid") == 2
    kept = HOME / f"braid-records-{job}"
    assert {path.name[:5] for path in kept.iterdir()} == {"gpu-1", "gpu-2"}
    assert shell(f"braid postmortem {kept.name}") in log_of(job)


def test_the_unit_is_valid() -> None:
    assert run("sh", "-c", "systemd-analyze verify --man=no braid-exporter.service 2>&1") == ""


def test_the_prolog_drains_a_node_that_has_lost_the_library() -> None:
    in_node = ["nsenter", "--mount", "--target", min(run("ip", "netns", "pids", NODES[-1]).split(), key=int)]
    run(*in_node, "mount", "-t", "tmpfs", "tmpfs", "/usr/lib/braid")
    job = shell(f"sbatch --parsable --nodes={len(NODES)} --wrap='srun true'").strip()
    until(lambda: "drain" in run("sinfo", "--noheader", "--format=%T", f"--nodes={NODES[-1]}"))
    until(lambda: state_of(job) == "PENDING")
    assert "FAULT" in run(*in_node, "cat", "/var/log/braid-check.log")
    assert run("sinfo", "--noheader", "--states=drain", "--format=%N").split() == [NODES[-1]]
    run("scancel", job)
    run(*in_node, "umount", "/usr/lib/braid")
    run("scontrol", "update", f"NodeName={NODES[-1]}", "State=resume")
