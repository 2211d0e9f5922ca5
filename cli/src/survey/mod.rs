//! `braid survey`: measures the network between hosts with plain TCP, and names those that would slow a job.

mod findings;
mod forecast;
mod heat_map;
mod probe;
mod responder;
mod schedule;
mod site;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use braid_testkit::network::control::Client;
use clap::value_parser;
use serde::{Deserialize, Serialize};

use crate::job::launcher::{self, Placement};
use crate::job::network::{self, Kind};
use crate::job::supervisor::{Assignment, Ticket, supervise};
use crate::job::team::Team;
use findings::Findings;
use probe::Path;
use schedule::Pair;
use site::Site;

/// A suspect gets this many more partners, with the rest of the network quiet.
const RETRIES: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    plan: Plan,
    /// The network; an emulated one needs root
    #[arg(long, value_enum, ignore_case = true, default_value = "host")]
    net: Kind,
    #[command(flatten)]
    placement: launcher::Flags,
    #[command(flatten)]
    emulation: network::Changes,
}

#[derive(clap::Args, Serialize, Deserialize)]
struct Plan {
    /// Rounds, in each of which a host has one partner [default: one for each other host, but 4 to 8]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    rounds: Option<u16>,
    /// Flows in the measurement of many
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u8).range(2..=64))]
    flows: u8,
    /// Print one JSON object on standard output
    #[arg(long, short = 'J')]
    json: bool,
    /// Draw the rates as a heat map in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Give up on a rank that is absent or silent for this long
    #[arg(short = 'T', long, default_value_t = 60, value_name = "SECONDS", value_parser = value_parser!(u64).range(2..=86_400))]
    timeout: u64,
}

/// What rank 0 tells a rank to do next.
#[derive(Clone, Serialize, Deserialize)]
enum Order {
    Rest,
    Measure(Site),
    Leave { passed: bool },
}

fn status(passed: bool) -> ExitCode {
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let placement = args.placement.placement()?;
    let network = args.emulation.networks(&[args.net], &placement, None)?.remove(0);
    match placement {
        Placement::Seated(seat) => serve(Ticket::of_launcher(seat), &args.plan),
        Placement::Local(_) => supervise("surveyor", &args.plan, &placement, &network, |_| {}).map(status),
    }
}

pub fn run_child(assignment: Assignment) -> Result<ExitCode> {
    let (ticket, plan) = assignment.open()?;
    serve(ticket, &plan)
}

fn serve(ticket: Ticket, plan: &Plan) -> Result<ExitCode> {
    let work = format!("survey {} {}", env!("CARGO_PKG_VERSION"), plan.flows);
    let (team, emulator) = ticket.join(&[], work, Duration::from_secs(plan.timeout))?;
    let passed = team.or_abort(take_part(&team, plan, emulator))?;
    team.leave()?;
    Ok(status(passed))
}

/// One rank's part.
struct Surveyor<'a> {
    team: &'a Team,
    site: Site,
    flows: usize,
}

impl Surveyor<'_> {
    /// Every rank takes its order from rank 0, which gets what they measured.
    fn step(&self, orders: Vec<Order>) -> Result<(Order, Vec<Path>)> {
        let order =
            self.team.exchange(orders.into_iter().enumerate())?.pop().context("rank 0 gave no order")?;
        let path = if let Order::Measure(peer) = &order {
            Some(probe::measure(&self.site, peer, self.flows))
        } else {
            None
        };
        Ok((order, self.team.gather(path)?.into_iter().flatten().collect()))
    }

    /// Measures each pair one way and then the other, so that acknowledgements meet no queue.
    fn round(&self, sites: &[Site], pairs: &[Pair], paths: &mut Vec<Path>) -> Result<()> {
        for wave in schedule::waves(sites, pairs) {
            for is_reversed in [false, true] {
                let mut orders = vec![Order::Rest; self.team.ranks()];
                for &(a, b) in &wave {
                    let (from, to) = if is_reversed { (b, a) } else { (a, b) };
                    orders[from] = Order::Measure(sites[to].clone());
                }
                paths.extend(self.step(orders)?.1);
            }
        }
        Ok(())
    }

    fn lead(&self, sites: &[Site], plan: &Plan) -> Result<bool> {
        let create =
            |path: &PathBuf| File::create(path).with_context(|| format!("cannot write {}", path.display()));
        let svg = plan.svg.as_ref().map(create).transpose()?;
        let (hosts, started, mut paths) = (schedule::one_rank_a_host(sites), Instant::now(), Vec::new());
        let rounds = schedule::rounds(&hosts, plan.rounds.map(usize::from));
        for (number, pairs) in rounds.iter().enumerate() {
            let (count, seconds) = (rounds.len(), started.elapsed().as_secs());
            eprintln!(
                "[{}/{count}] {} pair(s) of {} hosts, at {seconds} s",
                number + 1,
                pairs.len(),
                hosts.len()
            );
            self.round(sites, pairs, &mut paths)?;
        }
        for _ in 0..RETRIES {
            let pairs = schedule::retry(&hosts, &findings::doubts(&hosts, &paths), &paths);
            if !pairs.is_empty() {
                eprintln!("[retry] {} pair(s), at {} s", pairs.len(), started.elapsed().as_secs());
                self.round(sites, &pairs, &mut paths)?;
            }
        }
        let findings = Findings::of(sites, &hosts, &paths);
        if plan.json {
            eprint!("{findings}");
            writeln!(std::io::stdout(), "{}", serde_json::to_string(&findings)?)?;
        } else {
            write!(std::io::stdout(), "{findings}")?;
        }
        if let Some(mut file) = svg {
            file.write_all(heat_map::draw(sites, &hosts, &paths)?.as_bytes())
                .context("cannot write the heat map")?;
        }
        Ok(findings.suspects.is_empty())
    }
}

/// Returns whether there is no suspect.
fn take_part(team: &Team, plan: &Plan, emulator: Option<Client>) -> Result<bool> {
    let (site, listener) = Site::open(&team.members[team.rank])?;
    responder::spawn(listener, site.token);
    let surveyor = Surveyor { team, site: site.clone(), flows: plan.flows.into() };
    let sites: Vec<_> = team.gather(site)?.into_iter().map(Site::tamed).collect();
    if team.rank == 0 {
        emulator.as_ref().map_or(Ok(()), Client::disturb)?;
        let passed = surveyor.lead(&sites, plan)?;
        return surveyor.step(vec![Order::Leave { passed }; team.ranks()]).map(|_| passed);
    }
    loop {
        if let (Order::Leave { passed }, _) = surveyor.step(Vec::new())? {
            return Ok(passed);
        }
    }
}
