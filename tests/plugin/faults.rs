//! Broken flows, which must cost no byte and no warning.

use crate::harness::*;

pub const ONE_FLOW: Settings = &[("NCCL_BRAID_MAX_FLOWS", "1")];

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    ResetAtSender,
    ResetAtReceiver,
    Silence,
    /// Only the data is lost.
    SilenceOutward,
    /// Only acknowledgements and credits are lost.
    SilenceBack,
    Slowness,
}

impl Fault {
    pub const BREAKS: [Self; 5] =
        [Self::ResetAtSender, Self::ResetAtReceiver, Self::Silence, Self::SilenceOutward, Self::SilenceBack];

    /// `flows` are as the sender's host sees them. A flow that is not reset never recovers.
    pub fn strike(self, network: &Network, flows: &[Flow]) {
        match self {
            Self::ResetAtSender => network.near.reset(flows),
            Self::ResetAtReceiver => network.far.reset(
                &flows.iter().map(|it| Flow { local: it.remote, remote: it.local }).collect::<Vec<_>>(),
            ),
            Self::Silence => network.silence(flows),
            Self::SilenceOutward => network.far.discard(flows.iter().map(|flow| flow.outbound())),
            Self::SilenceBack => network.near.discard(flows.iter().map(|flow| flow.inbound())),
            Self::Slowness => network.near.throttle(flows),
        }
    }
}

/// A link that takes eight flows to fill, slow enough for two busy cores.
pub fn capped() -> Network {
    let network = Network::plain();
    network.near.shape("r0", 400, |_| 50);
    network
}

pub fn flows_once_there_are(network: &Network, count: usize) -> Vec<Flow> {
    wait_for(&format!("{count} flows"), || Some(network.near.flows()).filter(|flows| flows.len() >= count))
}

/// Strikes the flows that `choose` picks, and waits until the stream has left them behind.
fn survive(network: &Network, pair: &Pair, faults: &[Fault], choose: impl Fn() -> Vec<Flow>) {
    for fault in faults {
        let victims = choose();
        fault.strike(network, &victims);
        wait_until(&format!("new flows after {fault:?}"), || {
            !network.near.flows().iter().any(|flow| victims.contains(flow))
        });
        pair.advance();
    }
    pair.finish();
    assert!(pair.sender.summary("replaced") > 0);
}

#[test]
fn the_only_flow_is_replaced_whatever_breaks_it() {
    require_root!();
    for traffic in [Traffic::Small, Traffic::Large, Traffic::Mixed] {
        let network = Network::plain();
        let pair = Pair::on(&network, ONE_FLOW).streaming(traffic);
        survive(&network, &pair, &Fault::BREAKS, || flows_once_there_are(&network, 1));
    }
}

#[test]
fn one_flow_of_many_is_replaced_whatever_breaks_or_slows_it() {
    require_root!();
    let network = capped();
    let pair = Pair::on(&network, &[]).streaming(Traffic::Mixed);
    survive(&network, &pair, &[&Fault::BREAKS[..], &[Fault::Slowness]].concat(), || {
        flows_once_there_are(&network, 2)[..1].into()
    });
}

#[test]
fn all_flows_are_replaced_when_they_break_at_once() {
    require_root!();
    let network = capped();
    let pair = Pair::on(&network, &[]).streaming(Traffic::Mixed);
    survive(&network, &pair, &Fault::BREAKS, || flows_once_there_are(&network, 2));
}

#[test]
fn all_flows_are_replaced_when_they_turn_slow_at_once() {
    require_root!();
    let network = capped();
    let pair = Pair::on(&network, &[]).streaming(Traffic::Large);
    survive(&network, &pair, &[Fault::Slowness], || flows_once_there_are(&network, 2));
}

#[test]
fn the_only_flow_is_replaced_when_it_turns_slow() {
    require_root!();
    // Among several, a slow flow could keep up with its share of the small messages, and rightly stay.
    for (traffic, settings) in
        [(Traffic::Large, &[][..]), (Traffic::Small, ONE_FLOW), (Traffic::Large, ONE_FLOW)]
    {
        let network = Network::plain();
        network.near.shape("r0", 800, |_| 800);
        network.far.count("fast", "meta l4proto tcp");
        let pair = Pair::on(&network, settings).streaming(traffic);
        // A flow is slow only beside a rate that was measured.
        wait_until("a rate to be known", || network.far.counted("fast") > 4 * MIB as u64);
        survive(&network, &pair, &[Fault::Slowness], || flows_once_there_are(&network, 1));
    }
}

#[test]
fn lost_packets_in_either_direction_cost_no_byte() {
    require_root!();
    for settings in [ONE_FLOW, &[]] {
        let network = capped();
        let pair = Pair::on(&network, settings).streaming(Traffic::Mixed);
        network.hosts().iter().for_each(|host| host.discard(["numgen random mod 100 < 3"]));
        wait_until("losses", || network.hosts().iter().all(|host| host.discarded() >= 20));
        pair.advance();
        pair.finish();
    }
}

/// The sender makes no call from its last `test` until the messages have arrived.
#[test]
fn small_messages_that_are_done_are_resent_while_nccl_is_not_polling() {
    /// A send is done only once TCP has sent it, and BBR's window may be as small as four packets.
    const WITHIN_WINDOW: u64 = 3;
    require_root!();
    let network = Network::plain();
    let pair = Pair::on(&network, &[]).idle(Traffic::Small);
    for fault in Fault::BREAKS {
        pair.transfer(5);
        let victims = flows_once_there_are(&network, 1);
        network.far.discard([""]);
        let sent = pair.sender.allow(WITHIN_WINDOW);
        pair.sender.wait_until_done(sent);
        fault.strike(&network, &victims);
        network.far.heal();
        network.silence(&victims);
        pair.receiver.wait_until_done(pair.receiver.allow(WITHIN_WINDOW));
    }
    pair.finish();
}

#[test]
fn a_large_message_arrives_through_a_fault_while_neither_side_polls() {
    require_root!();
    for fault in Fault::BREAKS {
        let network = Network::plain();
        let pair = Pair::on(&network, &[]);
        pair.connect();
        fault.strike(&network, &network.near.flows());
        network.far.count("data", "");
        let post_and_look_away: fn(&mut Job, Role) = |job, role| {
            let buffer = if role == Role::Send { Buffer::holding(1, MIB) } else { Buffer::new(MIB) };
            job.request = Some(job.comms[0].post(job.buffer.insert(buffer)));
        };
        pair.receiver.run(Role::Receive, post_and_look_away);
        pair.sender.run(Role::Send, post_and_look_away);
        wait_until(&format!("the message after {fault:?}"), || network.far.counted("data") >= MIB as u64);
        for rank in pair.ranks() {
            rank.run((), |job, ()| {
                assert_eq!(job.request.unwrap().wait(), Ok(MIB));
                job.buffer.as_mut().unwrap().assert_holds(1, MIB);
            });
        }
    }
}

#[test]
fn a_comm_whose_flow_broke_while_it_was_idle_carries_on() {
    require_root!();
    for traffic in [Traffic::Small, Traffic::Large] {
        let network = Network::plain();
        let pair = Pair::on(&network, &[]).idle(traffic);
        for fault in Fault::BREAKS {
            fault.strike(&network, &network.near.flows());
            pair.transfer(10);
        }
        pair.finish();
    }
}

#[test]
fn a_lost_credit_is_recovered() {
    require_root!();
    let network = Network::plain();
    let pair = Pair::on(&network, &[]).idle(Traffic::Large);
    pair.sender.allow(4);
    sleep_ms(200);
    Fault::SilenceBack.strike(&network, &network.near.flows());
    pair.receiver.wait_until_done(pair.receiver.allow(4));
    pair.finish();
}

/// The kernel's own retries come from the same port, so only new dials can get through.
#[test]
fn connecting_survives_lost_handshakes_and_dead_paths() {
    require_root!();
    let (syn, answer, data) =
        ("tcp flags syn / syn,ack", "tcp flags syn,ack / syn,ack", "tcp flags & syn == 0");
    for (side, packets) in [(1, syn), (0, answer), (1, data), (0, data)] {
        let network = Network::plain();
        let (host, pair) = (network.hosts()[side], Pair::on(&network, &[]));
        host.discard([
            "ct mark 0 ct mark set numgen inc mod 1000 offset 1 ct mark 1001",
            &format!("ct mark 1-3 {packets}"),
        ]);
        pair.streaming(Traffic::Mixed).finish();
        assert!(host.discarded() >= 3, "{packets}");
    }
}

#[test]
fn an_outage_is_ridden_out_with_few_redials() {
    const SYN_BYTES: u64 = 60;
    require_root!();
    for traffic in [Traffic::Mixed, Traffic::Small] {
        let network = capped();
        let pair = Pair::on(&network, &[("NCCL_BRAID_MAX_FLOWS", "8")]).streaming(traffic);
        network.cut();
        sleep_ms(1000);
        let since = now();
        network.far.count("dials", "tcp flags syn / syn,ack");
        wait_until("redials", || network.far.counted("dials") >= 3 * SYN_BYTES);
        // Without back-off there would be a hundred a second.
        let (dials, seconds) = (network.far.counted("dials") / SYN_BYTES, (now() - since).as_secs() + 1);
        assert!(dials < 30 * seconds, "{dials} dials in {seconds} s");
        network.heal();
        pair.advance();
        pair.finish();
    }
}

#[test]
fn an_interface_that_goes_down_or_loses_its_address_is_waited_for() {
    require_root!();
    let network = Network::plain();
    let pair = Pair::on(&network, &[]).streaming(Traffic::Mixed);
    for (host, address) in network.hosts().into_iter().zip(["192.0.2.1/24 dev r0", "192.0.2.2/24 dev r0"]) {
        for [lose, regain] in [
            ["link set r0 down".into(), "link set r0 up".into()],
            [format!("addr del {address}"), format!("addr add {address}")],
        ] {
            host.ip(&lose);
            sleep_ms(600);
            host.ip(&regain);
            pair.advance();
        }
    }
    pair.finish();
}
