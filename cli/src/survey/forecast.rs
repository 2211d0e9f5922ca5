//! How much faster Braid should be than NCCL's Socket, from what plain flows carried.
//!
//! Braid gets what many flows carry together. Socket cuts each message evenly over its flows, and a ring waits
//! for the slowest of them. The forecast is for large messages that do not compress.

use std::fmt;

use nccl_net_braid::protocol::LONG_PATH;
use serde::Serialize;

use super::findings::median;
use super::probe::Path;
use super::site::Site;
use crate::plugin::Cloud;

/// NCCL's usual number between two hosts. Each has its own flows in either direction.
const CHANNELS: f64 = 2.0;
/// What NCCL has in flight on a channel. On a long path that bounds any transport.
const WINDOW_BITS: f64 = 8.0 * (4 << 20) as f64;
/// One flow below this share of many is held back by something other than the link...
const CAPPED_SHARE: f64 = 0.6;
/// ...and that is the processor if it keeps a thread at either end this busy.
const BUSY_SHARE: f64 = 0.6;
/// With fewer CPUs a rank has none for a second thread of the transport.
const CPUS_FOR_WORKERS: usize = 3;
/// A flow below this share of the median flow beside it is slow. Sharing a link or a path is fairer than that.
const SLOW_SHARE: f64 = 0.3;
/// Paths are unequal if this share of the flows is slow. Timeouts after a loss make fewer so.
const SLOW_FLOWS: f64 = 0.06;
/// They are too if flows die in this share of the measurements, and in at least two.
const DEADLY_TRIES: f64 = 0.1;
/// Runs of one transport differ by nearly this factor, so a smaller gain is called level.
const NOTICEABLE: f64 = 1.25;

#[derive(Debug, Serialize)]
pub struct Forecast {
    pub one_flow_mbit: f64,
    pub many_flows_mbit: f64,
    pub flows_are_capped: bool,
    pub processor_is_the_limit: bool,
    pub paths_are_unequal: bool,
    pub flows_die: bool,
    pub braid_helps: bool,
    /// Over Socket as shipped.
    pub expected_factor: f64,
    pub expected_factor_over_tuned: f64,
    #[serde(skip)]
    pub notes: Vec<String>,
}

/// The rates of the flows that were far slower than those beside them.
fn slow_flows(paths: &[&Path]) -> Vec<f64> {
    let of_path = |path: &&Path| {
        let usual = median(path.flows_mbit.iter().copied());
        Vec::from_iter(path.flows_mbit.iter().copied().filter(|&rate| rate < SLOW_SHARE * usual))
    };
    paths.iter().flat_map(of_path).collect()
}

/// The fewest CPUs that a rank has to itself.
fn cpus_a_rank(sites: &[Site]) -> usize {
    let sharing = |site: &Site| sites.iter().filter(|other| other.boot_id == site.boot_id).count();
    sites.iter().map(|site| site.cpus / sharing(site)).min().unwrap_or(0)
}

/// The rate to which losses bring a flow on a long path. That takes far longer than it is measured for, so this
/// is CUBIC's response function (RFC 9438, section 5.1), or Reno's where that is higher.
fn settled_mbit(paths: &[&Path]) -> Option<f64> {
    let seconds = median(paths.iter().map(|path| path.round_trip_us as f64)) / 1e6;
    // One measurement meets only a few losses.
    let sum = |figure: fn(&Path) -> f64| paths.iter().map(|path| figure(path)).sum::<f64>();
    let loss = sum(|path| path.one_flow_loss * path.one_flow_mbit) / sum(|path| path.one_flow_mbit);
    let packets = (1.054 * (seconds / loss).powf(0.75)).max(1.22 / loss.sqrt());
    let bits = 8.0 * median(paths.iter().map(|path| path.mtu.into()));
    (seconds >= LONG_PATH.as_secs_f64() && loss > 0.0).then(|| packets * bits / seconds / 1e6)
}

impl Forecast {
    /// `paths` are those that were measured between sound hosts.
    pub fn of(sites: &[Site], paths: &[&Path]) -> Self {
        let usual = |figure: fn(&Path) -> f64| median(paths.iter().map(|path| figure(path)));
        let (one, many) = (usual(|path| path.one_flow_mbit), usual(|path| path.many_flows_mbit));
        let processor_is_the_limit = usual(|path| path.one_flow_busy) >= BUSY_SHARE;
        let flows_are_capped = one < CAPPED_SHARE * many && !processor_is_the_limit;

        // A flow that fills the link causes its own losses.
        let settled = settled_mbit(paths).filter(|&rate| flows_are_capped && rate < one);

        // Threads that wait for a core are as unequal as any paths.
        let slow = if processor_is_the_limit { Vec::new() } else { slow_flows(paths) };
        let flows = paths.iter().map(|path| path.flows_mbit.len()).sum::<usize>();
        let slow_share = slow.len() as f64 / flows.max(1) as f64;
        let some_are_slow = slow.len() > 1 && slow_share >= SLOW_FLOWS;
        let deadly = paths.iter().filter(|path| path.dead_flows > 0).count();
        let flows_die = deadly > 1 && deadly as f64 >= DEADLY_TRIES * paths.len() as f64;

        let window = CHANNELS * WINDOW_BITS / usual(|path| path.round_trip_us as f64).max(1.0);
        let has_workers = cpus_a_rank(sites) >= CPUS_FOR_WORKERS;
        let braid = if processor_is_the_limit && !has_workers { one } else { many.max(one) }.min(window);
        // The mean rate over the draws of paths, with `count` flows in each direction.
        let socket = |count: f64| {
            let lucky = if some_are_slow { (1.0 - slow_share).powf(2.0 * count) } else { 1.0 };
            let rate = |each: f64| (count * each).min(braid);
            lucky * rate(settled.unwrap_or(one)) + (1.0 - lucky) * rate(median(slow.iter().copied()))
        };
        let stock = match (
            sites.first().and_then(|site| site.cloud).map(Cloud::socket_threads),
            processor_is_the_limit,
        ) {
            (Some((threads, _)), true) => socket(CHANNELS * f64::from(threads)),
            (Some((threads, sockets)), false) => socket(CHANNELS * f64::from(threads * sockets)),
            // NCCL's one thread serves every channel.
            (None, true) => socket(1.0),
            (None, false) => socket(CHANNELS),
        };
        let tuned =
            if some_are_slow { socket(usual(|path| path.flows_mbit.len() as f64)).max(stock) } else { braid };
        // A flow that carried nothing would give a factor without meaning.
        let factor = |rate: f64| if rate > 0.0 { (braid / rate * 10.0).round() / 10.0 } else { 1.0 };

        let mut notes = Vec::new();
        notes.extend(flows_are_capped.then(|| {
            let percent = 100.0 * one / many;
            format!("One flow gets {percent:.0}% of the link: there is a cap on each flow or path, or on its window.")
        }));
        notes.extend(settled.map(|rate| {
            format!("The path is long and loses packets, so in a long job one flow falls to about {rate:.0} Mbit/s.")
        }));
        notes.extend(
            processor_is_the_limit.then(|| "One flow is limited by the processor, not the network.".into()),
        );
        notes.extend(some_are_slow.then(|| {
            format!(
                "Paths are unequal: {} of {flows} flows were far slower than those beside them.",
                slow.len()
            )
        }));
        notes.extend(flows_die.then(|| {
            format!(
                "Paths are unequal: a flow got no answer, or was reset, in {deadly} of {} tries.",
                paths.len()
            )
        }));
        Self {
            one_flow_mbit: one,
            many_flows_mbit: many,
            flows_are_capped,
            processor_is_the_limit,
            paths_are_unequal: some_are_slow || flows_die,
            flows_die,
            braid_helps: factor(stock) >= NOTICEABLE || some_are_slow || flows_die,
            expected_factor: factor(stock),
            expected_factor_over_tuned: factor(tuned),
            notes,
        }
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (stock, tuned) = (self.expected_factor, self.expected_factor_over_tuned);
        if !self.braid_helps {
            return write!(
                f,
                "Braid will be about level with NCCL's Socket here ({stock:.1}x), unless the tensors compress."
            );
        }
        write!(
            f,
            "Braid will help here: expect about {stock:.1}x the speed of NCCL's Socket as shipped, and "
        )?;
        if tuned >= NOTICEABLE {
            write!(f, "up to {tuned:.1}x that of a tuned one, which waits for its slowest flow.")?;
        } else {
            write!(f, "about the same as one tuned to many sockets.")?;
        }
        if self.flows_die {
            write!(f, " Socket also hangs or fails when one of its flows dies, where Braid goes on.")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of two hosts with 8 CPUs each, and 8 measurements of a healthy link that `change` has the last word on.
    fn forecast(change_site: impl Fn(&mut Site), change: impl Fn(usize, &mut Path)) -> Forecast {
        let mut sites = [0, 1].map(Site::made_up);
        sites.iter_mut().for_each(change_site);
        let healthy = Path {
            round_trip_us: 100,
            one_flow_mbit: 1600.0,
            many_flows_mbit: 1600.0,
            flows_mbit: vec![100.0; 16],
            ..Path::default()
        };
        let mut paths = vec![healthy; 8];
        paths.iter_mut().enumerate().for_each(|(number, path)| change(number, path));
        Forecast::of(&sites, &Vec::from_iter(&paths))
    }

    fn factors(forecast: &Forecast) -> (bool, f64, f64) {
        (forecast.braid_helps, forecast.expected_factor, forecast.expected_factor_over_tuned)
    }

    #[test]
    fn a_cap_helps_once_the_flows_of_stock_socket_cannot_fill_the_link() {
        let capped =
            |rate: f64, cloud| forecast(|site| site.cloud = cloud, |_, path| path.one_flow_mbit = rate);
        assert_eq!([960.0, 959.0].map(|rate| capped(rate, None).flows_are_capped), [false, true]);
        assert_eq!(factors(&capped(800.0, None)), (false, 1.0, 1.0));
        assert_eq!(factors(&capped(200.0, None)), (true, 4.0, 1.0));
        assert_eq!(factors(&capped(200.0, Some(Cloud::Google))), (false, 1.0, 1.0));
    }

    #[test]
    fn a_busy_processor_is_no_cap_and_helps_only_with_cores_to_spare() {
        let busy = |cpus| {
            forecast(|site| site.cpus = cpus, |_, it| (it.one_flow_mbit, it.one_flow_busy) = (800.0, 0.9))
        };
        assert!(busy(2).processor_is_the_limit && !busy(2).flows_are_capped);
        assert_eq!([factors(&busy(2)), factors(&busy(3))], [(false, 1.0, 1.0), (true, 2.0, 1.0)]);
    }

    #[test]
    fn slow_flows_are_found_among_many_even_if_no_single_flow_met_one() {
        let with =
            |slow: usize| forecast(|_| {}, |number, path| path.flows_mbit[..(slow + number) / 8].fill(20.0));
        assert_eq!(factors(&with(7)), (false, 1.0, 1.0));
        assert!(with(8).paths_are_unequal);
        assert_eq!(factors(&with(32)), (true, 3.0, 3.0));
    }

    #[test]
    fn one_dead_flow_is_chance_and_two_are_not() {
        let dying = |tries| forecast(|_| {}, |number, path| path.dead_flows = usize::from(number < tries));
        assert_eq!([1, 2].map(|tries| dying(tries).braid_helps), [false, true]);
    }

    #[test]
    fn losses_on_a_long_path_count_at_the_rate_that_they_lead_to() {
        let lossy = |round_trip_us, one_flow_mbit| {
            let path =
                Path { round_trip_us, one_flow_mbit, one_flow_loss: 1e-4, mtu: 1500, ..Path::default() };
            forecast(|_| {}, |_, it| *it = Path { many_flows_mbit: 1600.0, ..path.clone() }).expected_factor
        };
        assert_eq!([lossy(20_000, 800.0), lossy(2000, 800.0), lossy(20_000, 1500.0)], [10.9, 1.0, 1.0]);
    }

    #[test]
    fn on_a_long_path_nccls_own_window_bounds_the_gain() {
        let far = forecast(|_| {}, |_, path| (path.round_trip_us, path.one_flow_mbit) = (100_000, 320.0));
        assert_eq!(factors(&far), (false, 1.0, 1.0));
    }
}
