//! Finds out who this process is: its host, its rank and its job.

use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::stats::Origin;
use crate::{config, host};

/// Where torchrun, Open MPI, MPICH and Slurm put a process's rank; the innermost launcher first.
const RANK_VARIABLES: [&str; 4] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"];
/// Where Open MPI 5 and 4, PBS and LSF put the job.
const JOB_VARIABLES: [&str; 4] = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PBS_JOBID", "LSB_JOBID"];
/// Linux's limit on a host name.
const LONGEST_WORD: usize = 64;

/// 0 until NCCL names one, which it does from 2.28 on.
static FIRST_COMMUNICATOR: AtomicU64 = AtomicU64::new(0);

/// Call it before the counters and the record are opened.
pub(crate) fn note_communicator(id: Option<u64>) {
    _ = FIRST_COMMUNICATOR.compare_exchange(0, id.unwrap_or(0), Relaxed, Relaxed);
}

impl Origin {
    pub(crate) fn of_this_process() -> Self {
        let variable = config::variable;
        let rank = RANK_VARIABLES.iter().find_map(|name| variable(name)?.parse::<u32>().ok());
        // A pod's host name is its own, unless it is on the node's network.
        let pod = variable("POD_NAME").or(variable("KUBERNETES_SERVICE_HOST").and(variable("HOSTNAME")));
        Self {
            host: word(&host::name()),
            pid: std::process::id(),
            rank: rank.map(|rank| rank.to_string()).unwrap_or_default(),
            job: word(&job(variable, FIRST_COMMUNICATOR.load(Relaxed)).unwrap_or_default()),
            pod: word(&pod.unwrap_or_default()),
            machine: word(&machine().unwrap_or_default()),
            listeners: String::new(),
        }
    }
}

/// The launcher comes first: people know the job by its name, and the stages of a pipeline may begin
/// with different communicators.
fn job(variable: impl Fn(&str) -> Option<String>, communicator: u64) -> Option<String> {
    let slurm = variable("SLURM_JOB_ID").map(|job| match variable("SLURM_STEP_ID") {
        Some(step) => format!("{job}.{step}"),
        None => job,
    });
    // Two jobs cannot meet at one port, while people give all of theirs the same TORCHELASTIC_RUN_ID.
    let is_shared =
        |host: &String| host != "localhost" && !host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let torch = variable("MASTER_ADDR").filter(is_shared).zip(variable("MASTER_PORT"));
    // The port comes first, since a long name is cut.
    let torch = torch.map(|(host, port)| format!("{port}@{host}"));
    let launcher = slurm.or(torch).or_else(|| JOB_VARIABLES.into_iter().find_map(variable));
    launcher.or((communicator != 0).then(|| format!("{communicator:#x}")))
}

fn machine() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{}-{:x}", boot.split('-').next()?, network_namespace("self")?))
}

/// What tells hosts apart on one kernel. `process` is its name in /proc.
pub(super) fn network_namespace(process: &str) -> Option<u64> {
    fs::metadata(format!("/proc/{process}/ns/net")).ok().map(|it| it.ino())
}

fn word(text: &str) -> String {
    text.chars().take(LONGEST_WORD).map(|it| if it.is_ascii_graphic() { it } else { '?' }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_launcher_names_the_job_and_else_the_communicator() {
        for (variables, communicator, expected) in [
            ("SLURM_JOB_ID=7 SLURM_STEP_ID=1 MASTER_ADDR=gpu-1 MASTER_PORT=29500", 0xab, Some("7.1")),
            ("SLURM_JOB_ID=7", 0, Some("7")),
            ("MASTER_ADDR=gpu-1 MASTER_PORT=29500 PMIX_NAMESPACE=a", 0xab, Some("29500@gpu-1")),
            ("PMIX_NAMESPACE=prterun-gpu-1-77@1", 0, Some("prterun-gpu-1-77@1")),
            ("MASTER_ADDR=127.0.0.1 MASTER_PORT=29500", 0xab, Some("0xab")),
            ("MASTER_ADDR=localhost MASTER_PORT=29500", 0, None),
        ] {
            let variable = |name: &str| {
                variables.split(' ').find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
            };
            assert_eq!(job(variable, communicator).as_deref(), expected, "{variables}");
        }
    }
}
