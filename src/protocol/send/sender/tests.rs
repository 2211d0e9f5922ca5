use super::*;
use crate::protocol::flow::Stage;
use crate::protocol::host::{Host, TcpInfo};
use crate::protocol::session::tests::Zeros;
use crate::protocol::wire::frame::Ask;

const NOW: Time = Time::from_secs(1);

fn sender() -> (Sender<Zeros>, Flows) {
    (Sender::new(1, 16, Compression::Off, Arc::default(), Arc::default()), Flows::default())
}

fn open(sender: &mut Sender<Zeros>, flows: &mut Flows, handshake_ms: u64) -> FlowId {
    let id = flows.add(0, Stage::Open, NOW);
    sender.handle_opened(flows, id, Some(Duration::from_millis(handshake_ms)), NOW);
    id
}

#[test]
fn where_paths_differ_a_few_slow_handshakes_in_a_row_are_closed() {
    let kept = |paths_differ| {
        let (mut sender, mut flows) = sender();
        sender.share.paths_differ = paths_differ;
        [2, 40, 2, 40, 40, 40, 40, 40].map(|handshake_ms| {
            let id = open(&mut sender, &mut flows, handshake_ms);
            flows.get(id).is_some()
        })
    };
    assert_eq!(kept(true), [true, false, true, false, false, false, false, true]);
    assert_eq!(kept(false), [true; _]);
}

#[test]
fn a_longer_route_is_learnt_while_another_flow_is_dialled() {
    let (mut sender, mut flows) = sender();
    sender.loss.round_trip = Duration::from_millis(100);
    let working = open(&mut sender, &mut flows, 200);
    let dialling = flows.add(0, Stage::Dialing { patient_until: None }, NOW);
    let stale = Some(Duration::from_micros(200));
    let tcp = TcpInfo { min_round_trip: stale, round_trip: sender.loss.round_trip, ..TcpInfo::default() };
    let host = Host { flows: vec![(working, tcp), (dialling, TcpInfo::default())], ..Host::default() };
    sender.review(&mut flows, &host, &mut Tally::default(), NOW);
    assert_eq!(sender.path.round_trip, Duration::from_millis(90));
}

#[test]
fn an_idled_flow_s_chunk_is_left_over_though_another_flow_s_acknowledgement_covers_it() {
    let ((mut sender, mut flows), mut tally) = (sender(), Tally::default());
    let (active, idled) = (open(&mut sender, &mut flows, 2), open(&mut sender, &mut flows, 2));
    sender.post(Zeros(3 * BULK), NOW);
    sender.queue.admit();
    for (id, len) in [(idled, BULK), (active, 2 * BULK)] {
        let chunk = sender.queue.take(sender.queue.peek().unwrap(), len as u32);
        flows.send(id, Frame::Data { chunk, wire_len: chunk.len, ask: Ask::default() }, NOW);
        let flow = flows.get_mut(id).unwrap();
        flow.outbox.take();
        sender.handle_written(flow, len);
    }
    sender.share.working = 1;
    let ack = Ack { aside_for: None, frames: 1, received: 1, posted: 1, has_spare_time: false, fan_in: 1 };
    sender.handle_ack(&mut flows, active, ack, &mut tally, NOW).unwrap();
    assert_eq!([sender.leftover, sender.unreported], [BULK as u64, 3 * BULK as u64]);
}

#[test]
fn a_tiny_message_follows_the_chunk_before_it_unless_it_is_a_resend() {
    let ((mut sender, mut flows), mut tally) = (sender(), Tally::default());
    sender.wanted = 2;
    let ids = [(); 2].map(|()| open(&mut sender, &mut flows, 2));
    let mut messages_after = |sender: &mut Sender<Zeros>, now| {
        sender.pump(&mut flows, &mut tally, now);
        ids.map(|id| flows.get(id).unwrap().outbox.chunks().map(|it| it.message).collect::<Vec<_>>())
    };
    [BULK, 0].into_iter().for_each(|size| sender.post(Zeros(size), NOW));
    assert_eq!(messages_after(&mut sender, NOW), [vec![0, 1], vec![]]);
    sender.queue.requeue(&Chunk { message: 1, offset: 0, len: 0, total: 0 });
    assert_eq!(messages_after(&mut sender, 2 * NOW), [vec![0, 1], vec![1]]);
}

#[test]
fn a_standing_queue_makes_no_path_long() {
    let (mut sender, mut flows) = sender();
    sender.post(Zeros(0), NOW);
    for millis in [1, 40] {
        let (id, round_trip) = (open(&mut sender, &mut flows, 2), Duration::from_millis(millis));
        sender.loss.round_trip = round_trip;
        let min_round_trip = Some(round_trip);
        let tcp = TcpInfo { min_round_trip, round_trip, is_loss_limited: true, ..TcpInfo::default() };
        sender.review(
            &mut flows,
            &Host { flows: vec![(id, tcp)], ..Host::default() },
            &mut Tally::default(),
            NOW,
        );
        assert_eq!(flows.get(id).unwrap().outbox.met_queue, Some(millis == 40));
    }
    assert!(!sender.is_on_long_path() && !sender.is_loss_limited);
}

#[test]
fn a_tiny_message_takes_over_what_the_chunk_before_it_asks_so_that_no_answer_crosses_it() {
    let (mut sender, mut flows) = sender();
    let id = open(&mut sender, &mut flows, 2);
    [2 * BULK, 0].into_iter().for_each(|size| sender.post(Zeros(size), NOW));
    sender.pump(&mut flows, &mut Tally::default(), NOW);
    let outbox = &mut flows.get_mut(id).unwrap().outbox;
    assert_eq!([(); 2].map(|()| outbox.take().unwrap().wants_ack()), [false, true]);
    assert!(!outbox.crossing.is_possible());
}

#[test]
fn an_acknowledgement_that_overtakes_the_writer_s_report_still_counts() {
    let ((mut sender, mut flows), mut tally) = (sender(), Tally::default());
    let [id, aside] = [(); 2].map(|()| open(&mut sender, &mut flows, 2));
    sender.post(Zeros(2 * BULK), NOW);
    sender.pump(&mut flows, &mut tally, NOW);
    assert!(flows.get_mut(id).unwrap().outbox.take().unwrap().wants_ack());
    let aside_for = Some(flows.get(id).unwrap().name(Role::Sender));
    let ack = Ack { aside_for, frames: 1, received: 1, posted: 1, has_spare_time: false, fan_in: 1 };
    sender.handle_ack(&mut flows, aside, ack, &mut tally, NOW).unwrap();
    let flow = flows.get_mut(id).unwrap();
    sender.handle_written(flow, 2 * BULK);
    assert_eq!((flow.outbox.backlog(), flow.outbox.awaited()), (0, None));
}
