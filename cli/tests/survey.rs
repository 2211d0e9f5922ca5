//! `braid survey`, on hosts with planted faults. Links are slow, so that the processor does not matter.

mod common;

use braid_testkit::network::{Emulator, Preset};
use common::*;
use serde_json::Value;
use tempfile::TempDir;

fn findings(outcome: &Outcome) -> (Value, Vec<(u64, String)>) {
    let findings: Value = serde_json::from_str(&outcome.out).unwrap_or_else(|_| panic!("{outcome:#?}"));
    let suspect = |it: &Value| (it["rank"].as_u64().unwrap(), it["reason"].as_str().unwrap().to_owned());
    let suspects: Vec<_> = findings["suspects"].as_array().unwrap().iter().map(suspect).collect();
    assert_eq!(outcome.code, Some((!suspects.is_empty()).into()), "{outcome:#?}");
    (findings, suspects)
}

/// Surveys four hosts as a launcher would, after `plant` has had its way with them.
fn survey_after(plant: impl FnOnce(&Emulator)) -> (Value, Vec<(u64, String)>) {
    let profile = Preset::named("capped").unwrap().profile.changed(&["link_mbit=100".into()]).unwrap();
    let network = Emulator::new(profile, 4, Some(29600)).unwrap();
    plant(&network);
    let rank = |rank: usize| {
        let mut command = braid("survey --json --rounds 3 --ranks 4 --rendezvous 10.77.0.1");
        network.hosts()[rank].place(command.env("JOB_COMPLETION_INDEX", rank.to_string())).unwrap();
        start(&mut command)
    };
    let [first, others @ ..] = [0, 1, 2, 3].map(rank).map(Running::finish);
    assert!(others.iter().all(|other| other.out.is_empty() && other.code == first.code), "{others:#?}");
    findings(&first)
}

fn filter(rule: &str) -> String {
    format!("table inet planted {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}")
}

#[test]
fn the_host_that_receives_at_half_speed_is_named_and_no_other() {
    let Some(()) = tun_devices() else { return };
    let folder = TempDir::new().unwrap();
    let words = "survey --ranks 6 --rounds 2 --net lan --slower 10 --slow-host 2:125 --json --svg map.svg";
    let outcome = run(braid(words).current_dir(&folder));
    let (findings, suspects) = findings(&outcome);
    assert!(matches!(&suspects[..], [(2, reason)] if reason.contains("receives")), "{outcome:#?}");
    assert!(findings["mtu"] == 1500.0 && findings["braid_helps"] == false && outcome.err.contains("[retry]"));
    let map = std::fs::read_to_string(folder.path().join("map.svg")).unwrap();
    assert!(
        roxmltree::Document::parse(&map).unwrap().descendants().filter(|it| it.has_tag_name("rect")).count()
            > 12
    );
}

#[test]
fn a_cap_on_each_flow_is_found_and_blames_no_host() {
    let Some(()) = tun_devices() else { return };
    let out = run(&mut braid("survey --rounds 2 --net zone --slower 10")).passed().out;
    assert!(
        ["cap on each flow", "Braid will help", "No host is suspect"].iter().all(|it| out.contains(it)),
        "{out}"
    );
}

#[test]
fn slow_paths_are_found_from_two_hosts() {
    let Some(()) = tun_devices() else { return };
    let outcome = run(&mut braid("survey --rounds 3 --net hotspot --slower 10 --set buffer_kib=64 --json"));
    let (findings, _) = findings(&outcome);
    assert!(findings["paths_are_unequal"] == true && findings["braid_helps"] == true, "{outcome:#?}");
    assert!(outcome.err.contains("Braid will help here: expect about"), "{outcome:#?}");
}

#[test]
fn a_pair_that_cannot_connect_is_named_and_the_rest_are_measured() {
    let Some(()) = namespaces() else { return };
    let rule = filter("ip saddr 10.77.0.2 tcp flags syn reject with tcp reset");
    let (findings, suspects) = survey_after(|network| network.hosts()[3].nft(&rule).unwrap());
    assert!(
        matches!(&suspects[..], [(1, to), (3, _)] if to.contains("to rank 3") && to.contains("refused")),
        "{suspects:?}"
    );
    assert!(
        findings["paths"].as_array().unwrap().iter().filter(|path| path["error"].is_null()).count() >= 10
    );
}

#[test]
fn both_kinds_of_mtu_mismatch_are_named() {
    let Some(()) = namespaces() else { return };
    let (_, suspects) = survey_after(|network| {
        network.hosts()[1].ip("link set r0 mtu 4000").unwrap();
        // Stands for a port of the switch, which sees each packet by itself.
        network.hosts().iter().for_each(|host| host.ip("link set r0 gso_max_segs 1").unwrap());
        network.hosts()[2].nft(&filter("meta length > 1500 drop")).unwrap();
    });
    let has = |rank, text| suspects.iter().any(|it| it.0 == rank && it.1.contains(text));
    assert!(
        has(1, "MTU of 4000") && has(2, "every path to it loses packets above an MTU of 1500"),
        "{suspects:?}"
    );
    assert!(suspects.iter().all(|it| it.0 == 1 || it.0 == 2), "{suspects:?}");
}
