//! A process's place in a job, from flags or from the launcher that started it.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::MAX_RANKS;

/// Just above PyTorch's customary port, and below the kernel's ephemeral range.
pub const DEFAULT_PORT: u16 = 29600;
/// Jobs that share a host get different ports, drawn from this many by their launcher's job id.
const JOB_PORTS: u32 = 2000;

/// The variables that hold the rank and the number of ranks. Inner launchers come first, since
/// torchrun and mpirun are often started by Slurm. Only srun sets the step's count: a batch script
/// is no rank.
const LAUNCHERS: [(&str, &str); 4] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub rank: usize,
    pub ranks: usize,
    /// Where rank 0 listens.
    pub host: String,
    pub port: u16,
}

impl Seat {
    pub fn is_on_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    }
}

#[derive(Debug, PartialEq)]
pub enum Placement {
    /// This process starts that many ranks on this host.
    Local(usize),
    /// This process is one rank.
    Seated(Seat),
}

impl Placement {
    pub fn ranks(&self) -> usize {
        match self {
            Self::Local(ranks) | Self::Seated(Seat { ranks, .. }) => *ranks,
        }
    }

    /// Whether this process is, or starts, rank 0.
    pub fn leads(&self) -> bool {
        matches!(self, Self::Local(_) | Self::Seated(Seat { rank: 0, .. }))
    }
}

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Ranks")]
pub struct Flags {
    /// Number of ranks, started on this host unless --rank or a launcher says otherwise [default: 2]
    #[arg(long, global = true, value_name = "N")]
    pub ranks: Option<usize>,
    /// Be this one rank of a job across hosts [default: from torchrun, mpirun or srun]
    #[arg(long, global = true, value_name = "R")]
    pub rank: Option<usize>,
    /// Where rank 0 listens for the others [default: from the launcher]
    #[arg(long, global = true, value_name = "HOST[:PORT]")]
    pub rendezvous: Option<String>,
}

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Flags {
    pub fn placement(&self) -> Result<Placement> {
        self.placement_in(&|name| Some(std::env::var(name).ok()?.trim().to_owned()).filter(|v| !v.is_empty()))
    }

    fn placement_in(&self, env: Environment) -> Result<Placement> {
        // An indexed Job of Kubernetes tells a pod its number, but not how many there are.
        let job_index = env("JOB_COMPLETION_INDEX").and_then(|index| index.parse().ok());
        let job_index = job_index.filter(|_| self.rendezvous.is_some() && env("WORLD_SIZE").is_none());
        let (rank, ranks) = match (self.rank.or(job_index), launched(env)?) {
            (Some(rank), _) => (Some(rank), self.ranks.context("--rank needs --ranks, the size of the job")?),
            (None, Some((rank, ranks))) => {
                let asked = self.ranks.unwrap_or(ranks);
                ensure!(asked == ranks, "--ranks is {asked}, but the launcher started {ranks}");
                (Some(rank), ranks)
            }
            (None, None) => (None, self.ranks.unwrap_or(2)),
        };
        ensure!(ranks >= 2, "a job needs at least 2 ranks to use the network, not {ranks}");
        ensure!(ranks <= MAX_RANKS, "{ranks} ranks are more than the limit of {MAX_RANKS}");
        let Some(rank) = rank else {
            ensure!(self.rendezvous.is_none(), "--rendezvous needs --rank, or a launcher of several ranks");
            return Ok(Placement::Local(ranks));
        };
        ensure!(rank < ranks, "there is no rank {rank} among {ranks}: ranks count from 0");
        let (host, port) = match &self.rendezvous {
            Some(text) => split_address(text.trim())?,
            None => (first_host(env, ranks).context("pass --rendezvous with the host of rank 0")?, None),
        };
        let port = match port {
            Some(port) => port,
            None => job_port(env)?,
        };
        Ok(Placement::Seated(Seat { rank, ranks, host, port }))
    }
}

/// The rank and size that a launcher gave. A job of one, such as an interactive shell, is none.
fn launched(env: Environment) -> Result<Option<(usize, usize)>> {
    let number = |name: &str, text: String| {
        text.parse::<usize>().with_context(|| format!("{name} is {text:?}, which is not a count"))
    };
    for (rank_name, size_name) in LAUNCHERS {
        if let (Some(rank), Some(size)) = (env(rank_name), env(size_name)) {
            let (rank, size) = (number(rank_name, rank)?, number(size_name, size)?);
            return Ok((size > 1).then_some((rank, size)));
        }
    }
    Ok(None)
}

fn split_address(text: &str) -> Result<(String, Option<u16>)> {
    if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
        return Ok((address.to_string(), None));
    }
    if let Some(address) = text.parse::<SocketAddr>().ok().filter(|address| address.port() > 0) {
        return Ok((address.ip().to_string(), Some(address.port())));
    }
    match text.split_once(':').map(|(host, port)| (host, port.parse())) {
        None if !text.is_empty() => Ok((text.into(), None)),
        Some((host, Ok(port @ 1..))) if !host.is_empty() => Ok((host.into(), Some(port))),
        _ => bail!("--rendezvous takes HOST or HOST:PORT, with a port of 1 to 65535, not {text:?}"),
    }
}

fn first_host(env: Environment, ranks: usize) -> Option<String> {
    let all_here = ["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"]
        .into_iter()
        .any(|name| env(name) == Some(ranks.to_string()));
    // Open MPI 4 names only mpirun's own host, as `JOB;tcp://ADDRESS,ADDRESS:PORT`. Rank 0 is usually
    // there, and says so if it is not.
    let mpirun_host = || {
        let uri = env("OMPI_MCA_orte_hnp_uri")?;
        Some(uri.split_once("tcp://")?.1.split([',', ':']).next()?.to_owned())
    };
    // Under mpirun, Slurm's step holds only mpirun's daemons, so the job's list is the one to read.
    let node_list =
        if env("OMPI_COMM_WORLD_RANK").is_some() { "SLURM_JOB_NODELIST" } else { "SLURM_STEP_NODELIST" };
    env("MASTER_ADDR")
        .or_else(|| all_here.then(|| "127.0.0.1".into()))
        .or_else(|| env(node_list).map(|list| first_slurm_node(&list)))
        .or_else(mpirun_host)
}

/// Expands the first name of a list such as `rack[2-3]-gpu[07,09-12],login`.
fn first_slurm_node(list: &str) -> String {
    let (mut name, mut in_brackets, mut past_first) = (String::new(), false, false);
    for character in list.chars() {
        match character {
            '[' => in_brackets = true,
            ']' => (in_brackets, past_first) = (false, false),
            ',' | '-' if in_brackets => past_first = true,
            ',' => break,
            _ if past_first => {}
            _ => name.push(character),
        }
    }
    name
}

fn job_port(env: Environment) -> Result<u16> {
    // torchrun's own store listens on MASTER_PORT.
    if let Some(text) = env("MASTER_PORT") {
        let next = text.parse::<u16>().ok().and_then(|port| port.checked_add(1));
        return next.with_context(|| format!("MASTER_PORT is {text:?}, not a port below 65535"));
    }
    let slurm = || Some(format!("{}.{}", env("SLURM_JOB_ID")?, env("SLURM_STEP_ID")?));
    let job = env("PMIX_NAMESPACE").or_else(slurm).unwrap_or_default();
    // Spelled out, because every host must reach the same port whichever compiler built its program.
    let offset = job.bytes().fold(0, |hash, byte| (hash * 31 + u32::from(byte)) % JOB_PORTS);
    Ok(DEFAULT_PORT + offset as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(flags: &Flags, variables: &str) -> Result<Placement> {
        let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        flags.placement_in(&|name| pairs().find(|(key, _)| *key == name).map(|(_, value)| value.into()))
    }

    #[test]
    fn a_pod_of_an_indexed_job_is_the_rank_of_its_index() {
        let flags = Flags { ranks: Some(4), rank: None, rendezvous: Some("job-0.job".into()) };
        let placement = place(&flags, "JOB_COMPLETION_INDEX=3").unwrap();
        assert!(matches!(placement, Placement::Seated(Seat { rank: 3, ranks: 4, .. })));
    }

    fn seat(variables: &str) -> Seat {
        match place(&Flags::default(), variables).unwrap() {
            Placement::Seated(seat) => seat,
            local => panic!("{local:?}"),
        }
    }

    #[test]
    fn torchrun_wins_over_the_slurm_step_that_started_it() {
        let found =
            seat("RANK=5 WORLD_SIZE=8 MASTER_ADDR=a MASTER_PORT=29500 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2");
        assert_eq!(found, Seat { rank: 5, ranks: 8, host: "a".into(), port: 29501 });
    }

    #[test]
    fn slurm_steps_meet_on_their_first_node_at_ports_of_their_own() {
        let step =
            "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=r[2-3]-gpu[07,09],x SLURM_JOB_ID=9";
        let (first, second) =
            (seat(&format!("{step} SLURM_STEP_ID=0")), seat(&format!("{step} SLURM_STEP_ID=1")));
        assert_eq!((first.rank, first.ranks, first.host.as_str()), (1, 4, "r2-gpu07"));
        assert_ne!(first.port, second.port);
    }

    #[test]
    fn open_mpi_meets_where_mpirun_is() {
        let job = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_MCA_orte_hnp_uri=7.0;tcp://10.0.0.1,10.1.0.1:5";
        assert_eq!(seat(job).host, "10.0.0.1");
        assert_eq!(seat(&format!("{job} OMPI_COMM_WORLD_LOCAL_SIZE=2")).host, "127.0.0.1");
    }

    #[test]
    fn batch_scripts_and_interactive_shells_start_their_own_ranks() {
        for variables in ["SLURM_PROCID=0 SLURM_NTASKS=8", "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", ""] {
            assert_eq!(place(&Flags::default(), variables).unwrap(), Placement::Local(2));
        }
    }

    #[test]
    fn addresses_take_every_usual_form() {
        for (text, host, port) in
            [("a", "a", None), ("a:7", "a", Some(7)), ("::1", "::1", None), ("[::1]:7", "::1", Some(7))]
        {
            assert_eq!(split_address(text).unwrap(), (host.into(), port));
        }
        for text in ["", ":7", "a:", "a:0", "127.0.0.1:0", "a:70000", "tcp://a:7"] {
            assert!(split_address(text).is_err(), "{text}");
        }
    }
}
