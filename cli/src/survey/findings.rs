//! What the measurements say about the hosts and the network.
//!
//! Noise only ever lowers a rate, and so does a slow partner. So a host is judged by its best.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::forecast::Forecast;
use super::probe::Path;
use super::schedule::{Doubts, Pair};
use super::site::Site;

/// A host below this share of the median host's rate is tried again...
const DOUBTFUL_SHARE: f64 = 0.8;
/// ...and below this one it is named: midway between a sound host's worst and half speed.
const SLOW_SHARE: f64 = 0.7;
/// Two sound hosts whose rate stays below this share have a slow path between them.
const SLOW_PAIR_SHARE: f64 = 0.5;
/// The rest are in the JSON.
const LINES_SHOWN: usize = 20;

#[derive(Debug, Serialize)]
pub struct Suspect {
    pub rank: usize,
    pub host: String,
    pub reason: String,
    #[serde(skip)]
    name: String,
}

/// Rates, the round trip and the MTU are medians.
#[derive(Serialize)]
pub struct Findings<'a> {
    pub suspects: Vec<Suspect>,
    hosts: usize,
    round_trip_us: f64,
    mtu: f64,
    #[serde(flatten)]
    forecast: Forecast,
    notes: Vec<String>,
    paths: &'a [Path],
}

/// The upper one, so that of two the better sets the standard.
pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or_default()
}

/// The best rate of each key that has one.
pub fn best<Key: Ord>(paths: &[Path], key: impl Fn(&Path) -> Key) -> BTreeMap<Key, f64> {
    let mut rates = BTreeMap::new();
    for path in paths.iter().filter(|path| path.error.is_none()) {
        rates.entry(key(path)).and_modify(|it: &mut f64| *it = it.max(path.mbit())).or_insert(path.mbit());
    }
    rates
}

/// Each host that is below `share` of the median, with a verb and both rates.
fn slow_hosts(paths: &[Path], share: f64) -> Vec<(usize, &'static str, f64, f64)> {
    let sides = [("sends", best(paths, |path| path.from)), ("receives", best(paths, |path| path.to))];
    let slow = |(verb, rates): (_, BTreeMap<usize, f64>)| {
        let usual = median(rates.values().copied());
        rates
            .into_iter()
            .filter(move |it| it.1 < share * usual)
            .map(move |(host, rate)| (host, verb, rate, usual))
    };
    sides.into_iter().flat_map(slow).collect()
}

fn slow_pairs(paths: &[Path], is_excused: impl Fn(usize) -> bool) -> Vec<(Pair, f64)> {
    let rates = best(paths, |path| (path.from, path.to));
    let usual = median(rates.values().copied());
    let is_slow =
        |&((a, b), rate): &(Pair, f64)| rate < SLOW_PAIR_SHARE * usual && !is_excused(a) && !is_excused(b);
    rates.into_iter().filter(is_slow).collect()
}

/// The pairs that have had a fault at every attempt.
fn faults(paths: &[Path], fault: impl Fn(&Path) -> Option<String>) -> BTreeMap<Pair, Option<String>> {
    let mut pairs = BTreeMap::new();
    for path in paths {
        let known = pairs.entry((path.from, path.to)).or_insert(fault(path));
        *known = fault(path).filter(|_| known.is_some());
    }
    pairs
}

fn failure(path: &Path) -> Option<String> {
    Some(format!("cannot connect: {}", path.error.as_ref()?.replace(char::is_control, "?")))
}

fn lost_packets(path: &Path) -> Option<String> {
    path.is_black_hole
        .then(|| format!("loses packets above an MTU of {}, which is less than the hosts'", path.mtu))
}

pub fn doubts(hosts: &[usize], paths: &[Path]) -> Doubts {
    let mut doubtful: BTreeSet<_> = slow_hosts(paths, DOUBTFUL_SHARE).iter().map(|it| it.0).collect();
    // A host that has only met faulty partners has shown nothing yet.
    let (senders, receivers) = (best(paths, |path| path.from), best(paths, |path| path.to));
    doubtful.extend(hosts.iter().filter(|host| !senders.contains_key(host) || !receivers.contains_key(host)));
    let failed =
        faults(paths, |path| failure(path).or(lost_packets(path))).into_iter().filter(|it| it.1.is_some());
    let slow = slow_pairs(paths, |host| doubtful.contains(&host));
    let pairs = failed.map(|it| it.0).chain(slow.into_iter().map(|it| it.0));
    let pairs = pairs.filter(|(a, b)| !doubtful.contains(a) && !doubtful.contains(b)).collect();
    Doubts { hosts: doubtful.into_iter().collect(), pairs }
}

/// A host that has a fault with all of several partners is blamed for it. Otherwise both ends are.
fn blame(sites: &[Site], pairs: &BTreeMap<Pair, Option<String>>) -> Vec<(usize, String)> {
    let mut blamed = BTreeMap::new();
    for (word, end) in [("to", (|pair| pair.1) as fn(&Pair) -> usize), ("from", |pair| pair.0)] {
        let mut by_host: BTreeMap<_, Vec<_>> = BTreeMap::new();
        pairs.iter().for_each(|(pair, fault)| by_host.entry(end(pair)).or_default().push(fault));
        for (host, faults) in by_host {
            if let [Some(fault), _, ..] = faults[..]
                && faults.iter().all(|it| it.is_some())
            {
                blamed.entry(host).or_insert(format!("every path {word} it {fault}"));
            }
        }
    }
    let (mut found, mut named) = (Vec::from_iter(blamed.clone()), BTreeSet::new());
    for (&(from, to), fault) in pairs.iter().filter_map(|(pair, fault)| Some((pair, fault.as_ref()?))) {
        if !blamed.contains_key(&from)
            && !blamed.contains_key(&to)
            && named.insert((from.min(to), from.max(to)))
        {
            found.push((from, format!("its path to {} {fault}", sites[to].name())));
            found.push((to, format!("its path from {} {fault}", sites[from].name())));
        }
    }
    found
}

fn odd_mtus(sites: &[Site], hosts: &[usize]) -> Vec<(usize, String)> {
    let mtus = || hosts.iter().filter_map(|&host| Some((host, sites[host].mtu?)));
    let usual = median(mtus().map(|it| it.1.into())) as u32;
    let reason = |host: usize, mtu| {
        format!("{} has an MTU of {mtu}, and the median host's is {usual}", sites[host].interface)
    };
    mtus().filter(|it| it.1 != usual).map(|(host, mtu)| (host, reason(host, mtu))).collect()
}

impl<'a> Findings<'a> {
    pub fn of(sites: &[Site], hosts: &[usize], paths: &'a [Path]) -> Self {
        let mut reasons = [failure, lost_packets].map(|fault| blame(sites, &faults(paths, fault))).concat();
        reasons.extend(odd_mtus(sites, hosts));
        reasons.extend(slow_hosts(paths, SLOW_SHARE).into_iter().map(|(host, verb, rate, usual)| {
            (host, format!("it {verb} at {rate:.0} Mbit/s at best, and the median host at {usual:.0}"))
        }));
        let is_suspect = |host| reasons.iter().any(|it| it.0 == host);
        let slow = slow_pairs(paths, is_suspect).into_iter().map(|((from, to), rate)| {
            format!(
                "The path from {} to {} carries only {rate:.0} Mbit/s.",
                sites[from].name(),
                sites[to].name()
            )
        });

        let mut sound: Vec<_> = paths.iter().filter(|path| path.error.is_none()).collect();
        if sound.iter().any(|path| !is_suspect(path.from) && !is_suspect(path.to)) {
            sound.retain(|path| !is_suspect(path.from) && !is_suspect(path.to));
        }
        let usual = |figure: fn(&Path) -> f64| median(sound.iter().map(|path| figure(path)));
        let forecast = Forecast::of(sites, &sound);
        let mut notes = forecast.notes.clone();
        notes.extend(slow);
        let suspect = |(rank, reason): (usize, _)| Suspect {
            rank,
            host: sites[rank].host.clone(),
            reason,
            name: sites[rank].name(),
        };
        Self {
            hosts: hosts.len(),
            round_trip_us: usual(|path| path.round_trip_us as f64),
            mtu: usual(|path| path.mtu.into()),
            forecast,
            notes,
            suspects: reasons.into_iter().map(suspect).collect(),
            paths,
        }
    }
}

impl fmt::Display for Findings<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { hosts, round_trip_us, mtu, forecast, .. } = self;
        let Forecast { one_flow_mbit, many_flows_mbit, .. } = forecast;
        if self.paths.iter().any(|path| path.error.is_none()) {
            writeln!(
                f,
                "{hosts} hosts: round trip {:.2} ms, path MTU {mtu}, one flow {one_flow_mbit:.0} Mbit/s, many flows {many_flows_mbit:.0} Mbit/s.",
                round_trip_us / 1e3
            )?;
            self.notes.iter().take(LINES_SHOWN).try_for_each(|note| writeln!(f, "{note}"))?;
            writeln!(f, "{forecast}")?;
        }
        self.suspects
            .iter()
            .take(LINES_SHOWN)
            .try_for_each(|it| writeln!(f, "Suspect: {}: {}.", it.name, it.reason))?;
        match self.suspects.len() {
            0 => writeln!(f, "No host is suspect."),
            count if count > LINES_SHOWN => writeln!(f, "{} more are listed by --json.", count - LINES_SHOWN),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::schedule;
    use super::*;

    /// Surveys made-up hosts, on which `change` has the last word on each measurement.
    fn survey<T>(count: usize, change: impl Fn(usize, &mut Path), look: impl Fn(Findings) -> T) -> T {
        let (sites, hosts): (Vec<_>, Vec<_>) = (0..count).map(|rank| (Site::made_up(rank), rank)).unzip();
        let pairs = schedule::rounds(&hosts, None).concat().into_iter().flat_map(|(a, b)| [(a, b), (b, a)]);
        let path =
            |(from, to)| Path { from, to, one_flow_mbit: 1000.0, many_flows_mbit: 1000.0, ..Path::default() };
        let mut paths: Vec<_> = pairs.map(path).collect();
        paths.iter_mut().enumerate().for_each(|(number, path)| change(number, path));
        look(Findings::of(&sites, &hosts, &paths))
    }

    fn ranks(findings: Findings) -> Vec<usize> {
        findings.suspects.iter().map(|suspect| suspect.rank).collect()
    }

    #[test]
    fn a_host_is_named_below_seven_tenths_of_the_median_and_its_partners_are_not() {
        for (rate, expected) in [(699.0, &[77][..]), (700.0, &[])] {
            for end in [|path: &Path| path.from, |path: &Path| path.to] {
                let slow = |_, it: &mut Path| {
                    _ = (end(it) == 77).then(|| (it.one_flow_mbit, it.many_flows_mbit) = (rate, rate))
                };
                assert_eq!(survey(1000, slow, ranks), expected);
            }
        }
    }

    #[test]
    fn a_failure_falls_on_the_host_that_has_it_with_everyone_or_else_on_the_pair() {
        let failing = |fails: fn(&Path) -> bool| {
            survey(6, |_, it| it.error = fails(it).then(|| "refused".into()), ranks)
        };
        assert_eq!(failing(|path| path.to == 4), [4]);
        assert_eq!(failing(|path| path.to == 4 || path.from == 4), [4]);
        assert_eq!(failing(|path| path.to.min(path.from) == 1 && path.to.max(path.from) == 3), [1, 3]);
    }

    #[test]
    fn a_cap_on_each_flow_blames_no_host() {
        let look = |it: Findings| (it.forecast.flows_are_capped, it.suspects.len());
        assert_eq!(survey(6, |_, path| path.one_flow_mbit = 100.0, look), (true, 0));
    }
}
