//! When compression is used, and that it changes no byte.

use crate::faults::{Fault, capped, flows_once_there_are};
use crate::harness::*;

const COMPRESS: &str = "NCCL_BRAID_COMPRESS";

fn saved_share(pair: Pair) -> f64 {
    pair.finish();
    pair.sender.summary("saved") as f64 / pair.sender.summary("sent") as f64
}

#[test]
fn auto_compresses_on_a_slow_link_unless_either_rank_or_encryption_forbids_it() {
    require_root!();
    let network = Network::plain();
    network.near.run("tc qdisc add dev r0 root tbf rate 200mbit burst 32k limit 200k");
    for (modes, encrypt, compresses) in [
        (["auto", "auto"], "off", true),
        (["off", "auto"], "off", false),
        (["auto", "off"], "off", false),
        (["auto", "auto"], "on", false),
        (["on", "auto"], "on", true),
    ] {
        let rank = |side: usize| {
            Rank::on(network.hosts()[side], &[(COMPRESS, modes[side]), ("NCCL_BRAID_ENCRYPT", encrypt)])
        };
        let pair = Pair { sender: rank(0), receiver: rank(1) }.idle(Traffic::Large);
        pair.transfer(20);
        let share = saved_share(pair);
        assert!(
            if compresses { share > 0.05 } else { share == 0.0 },
            "{share} with {modes:?}, encryption {encrypt}"
        );
    }
}

#[test]
fn compressed_chunks_are_resent_like_any_other() {
    require_root!();
    for encrypt in ["off", "on"] {
        let network = capped();
        let pair = Pair::on(&network, &[(COMPRESS, "on"), ("NCCL_BRAID_ENCRYPT", encrypt)])
            .streaming(Traffic::Mixed);
        for fault in [Fault::Slowness, Fault::SilenceOutward, Fault::SilenceBack, Fault::ResetAtReceiver] {
            fault.strike(&network, &flows_once_there_are(&network, 2)[..1]);
            sleep_ms(20);
            network.heal();
            pair.advance();
        }
        assert!(saved_share(pair) > 0.1);
    }
}
