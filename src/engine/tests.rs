use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use super::buffer::Buffer;
use super::connection::Connection;
use super::driver::Kind;
use super::link::Ends;
use super::run_queue::RunQueue;
use crate::config::Settings;
use crate::host::cpus::Placement;
use crate::host::interfaces::Interface;
use crate::host::route::{Binding, Netdev, Rail, Reach, Route};
use crate::protocol::wire::handle::Handle;
use crate::protocol::wire::handshake::Secret;
use crate::protocol::wire::record::Protection;
use crate::protocol::{Endpoint, MAX_CHUNK, Role};
use crate::sys::clock;

/// A sender with one flow, whose dial the peer has yet to accept.
fn dialled() -> (Arc<Engine>, Arc<Connection>, TcpListener) {
    let peer = TcpListener::bind("127.0.0.1:0").unwrap();
    let remote = peer.local_addr().unwrap();
    let interface =
        Interface { name: "lo".into(), index: 1, address: remote.ip(), netmask: [255, 0, 0, 0].into() };
    let local = Netdev { interface: interface.clone(), numa_node: None };
    let routes = vec![Route { local, remote, binding: Binding::Address, reach: Reach::ThisHost }];
    let (token, protection, addresses) = ([7; _], Protection::Checksum, vec![remote]);
    let engine =
        Engine::new(Settings::default(), Kind::Epoll, vec![Placement { node: None, cpus: vec![0] }]).unwrap();
    let connection = engine.connection(Ends {
        role: Role::Sender,
        comm: 1,
        handle: Handle { token, protection, addresses, host: "a".into(), latency_us: 0, further: Vec::new() },
        secret: Secret::new(&token, &[]),
        rails: vec![Rail { chosen: interface, routes }],
        label: String::new(),
        traffic_class: None,
    });
    engine.timers.fire(clock::now() + Duration::from_secs(1));
    engine.run_callers_flows(true);
    (engine, connection, peer)
}

#[test]
fn a_caller_that_waits_takes_a_flow_only_when_no_worker_is_free() {
    let mut message = vec![0; MAX_CHUNK];
    let (engine, connection, _peer) = dialled();
    // Its one worker is gone, and so never free.
    engine.pools[0].start(|| 1, Kind::Epoll);
    engine.pools[0].stop();
    // SAFETY: the message outlives the engine, which has no thread.
    connection.post(unsafe { Buffer::new(message.as_mut_ptr(), message.len()) });
    let queue = &engine.pools[0].executor().unwrap().queue;
    let waiting_after_a_poll = || {
        connection.poll();
        queue.len()
    };

    let _ = queue.begin_sleep();
    assert_eq!(waiting_after_a_poll(), 1);
    queue.end_sleep();
    assert_eq!(waiting_after_a_poll(), 0);
}

#[test]
fn a_panic_fails_the_connection_and_resets_its_flows() {
    let (engine, connection, peer) = dialled();
    let (mut flow, _) = peer.accept().unwrap();
    flow.set_read_timeout(Some(Duration::from_secs(30))).unwrap();

    assert_eq!(connection.inspect(|_| -> u8 { panic!("on purpose") }), None);
    assert!(connection.completions.has_failed());
    assert_eq!(connection.inspect(Endpoint::posted), None, "the endpoint is never used again");
    engine.run_callers_flows(true);
    assert_eq!(io::copy(&mut flow, &mut io::sink()).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert!(connection.close() && !connection.holds_buffers());
}

#[test]
fn a_caller_takes_only_the_flows_that_the_workers_are_too_busy_for() {
    let queue = RunQueue::default();
    (0..4).for_each(|flow| queue.push(flow));
    _ = queue.begin_sleep();
    assert_eq!(queue.pop_surplus(3), None);
    queue.end_sleep();
    assert_eq!([(); 3].map(|()| queue.pop_surplus(3)), [Some(0), Some(1), None]);
}
