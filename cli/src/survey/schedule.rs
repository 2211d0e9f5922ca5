//! Who measures with whom, and when. Hosts are named by their ranks.

use std::collections::{HashMap, HashSet};

use super::probe::Path;
use super::site::Site;

pub type Pair = (usize, usize);

/// Fewer flows than these rounds bring would not show unequal paths. More partners than these tell
/// nothing new of a host, so a survey of any size takes about as long.
const USUAL_ROUNDS: std::ops::RangeInclusive<usize> = 4..=8;
/// Bounds the time of a survey whose hosts are all on one machine.
const MOST_WAVES: usize = 4;

/// The first rank at each address. If there is only one address, every rank is taken for a host.
pub fn one_rank_a_host(sites: &[Site]) -> Vec<usize> {
    let mut seen = HashSet::new();
    let firsts = sites.iter().filter(|site| seen.insert((&site.boot_id, site.listener.ip())));
    let firsts: Vec<_> = firsts.map(|site| site.rank).collect();
    if firsts.len() > 1 { firsts } else { (0..sites.len()).collect() }
}

/// Rounds of a round-robin tournament, spread over the whole of it, so that partners are near and far.
pub fn rounds(hosts: &[usize], asked: Option<usize>) -> Vec<Vec<Pair>> {
    // One seat stays put while the others turn. With an odd number of hosts it is empty.
    let turning = hosts.len().next_multiple_of(2) - 1;
    let count = asked.unwrap_or(turning.clamp(*USUAL_ROUNDS.start(), *USUAL_ROUNDS.end()));
    let round = |number: usize| {
        let turn = if count < turning { number * turning / count } else { number % turning };
        let facing =
            (1..=turning / 2).map(|step| ((turn + step) % turning, (turn + turning - step) % turning));
        facing.chain([(turn, turning)]).filter_map(|(a, b)| Some((hosts[a], *hosts.get(b)?))).collect()
    };
    (0..count).map(round).collect()
}

/// Pairs that share a machine would measure each other's load, so they take turns.
pub fn waves(sites: &[Site], pairs: &[Pair]) -> Vec<Vec<Pair>> {
    let (mut waves, mut next) = (vec![Vec::new(); MOST_WAVES], HashMap::new());
    for &(a, b) in pairs {
        let machines = [&sites[a].boot_id, &sites[b].boot_id];
        let wave = machines.iter().map(|it| next.get(it).copied().unwrap_or(0)).max().unwrap_or(0);
        next.extend(machines.map(|machine| (machine, wave + 1)));
        waves[wave % MOST_WAVES].push((a, b));
    }
    waves.retain(|wave| !wave.is_empty());
    waves
}

/// What needs a second look.
#[derive(Default)]
pub struct Doubts {
    pub hosts: Vec<usize>,
    pub pairs: Vec<Pair>,
}

/// Gives each doubtful host the sound partner that it has met least, and tries doubtful pairs again.
pub fn retry(hosts: &[usize], doubts: &Doubts, paths: &[Path]) -> Vec<Pair> {
    let (mut busy, mut pairs) = (HashSet::new(), Vec::new());
    let mut meetings: HashMap<Pair, usize> = HashMap::new();
    paths.iter().for_each(|path| *meetings.entry((path.from, path.to)).or_default() += 1);
    let doubtful: HashSet<_> = doubts.hosts.iter().collect();
    for &host in &doubts.hosts {
        let free = hosts.iter().filter(|&&other| other != host && !busy.contains(&other));
        let partner = free.min_by_key(|&&other| (doubtful.contains(&other), meetings.get(&(host, other))));
        if let Some(&partner) = partner.filter(|_| !busy.contains(&host)) {
            busy.extend([host, partner]);
            pairs.push((host, partner));
        }
    }
    for &(a, b) in &doubts.pairs {
        if !busy.contains(&a) && !busy.contains(&b) {
            busy.extend([a, b]);
            pairs.push((a, b));
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_are_few_disjoint_and_give_each_host_new_partners() {
        for (count, expected_rounds, expected_pairs) in
            [(2, 4, 1), (3, 4, 3), (6, 5, 15), (7, 7, 21), (1000, 8, 4000)]
        {
            let rounds = rounds(&Vec::from_iter(0..count), None);
            for round in &rounds {
                let busy: HashSet<_> = round.iter().flat_map(|&(a, b)| [a, b]).collect();
                assert_eq!((busy.len(), round.len()), (count / 2 * 2, count / 2));
            }
            let pairs: HashSet<_> = rounds.iter().flatten().map(|&(a, b)| (a.min(b), a.max(b))).collect();
            assert_eq!((rounds.len(), pairs.len()), (expected_rounds, expected_pairs));
        }
    }

    #[test]
    fn a_doubtful_host_gets_a_sound_partner_that_is_new_to_it() {
        let met = [Path { from: 0, to: 2, ..Path::default() }];
        let doubts = Doubts { hosts: vec![0, 1], pairs: vec![(2, 4), (4, 5)] };
        assert_eq!(retry(&[0, 1, 2, 3, 4, 5], &doubts, &met), [(0, 3), (1, 2), (4, 5)]);
    }
}
