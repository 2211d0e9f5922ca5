use std::io::{self, ErrorKind};
use std::net::TcpListener;

use std::time::Duration;

use super::connection::Ends;
use super::driver::Kind;
use super::reactor::Reactor;
use crate::config::Settings;
use crate::host::interfaces::Interface;
use crate::host::route::{Binding, Netdev, Rail, Reach, Route};
use crate::protocol::handle::{Handle, Trailer};
use crate::protocol::{Endpoint, Role};

#[test]
fn a_panic_fails_the_connection_and_resets_its_flows() {
    let peer = TcpListener::bind("127.0.0.1:0").unwrap();
    let remote = peer.local_addr().unwrap();
    let interface =
        Interface { name: "lo".into(), index: 1, address: remote.ip(), netmask: [255, 0, 0, 0].into() };
    let local = Netdev { interface: interface.clone(), numa_node: None };
    let routes = vec![Route { local, remote, binding: Binding::Address, reach: Reach::ThisHost }];
    let rails = vec![Rail { chosen: interface, routes }];
    let handle =
        Handle { role: Role::Sender, rail: 0, token: [7; 16], addresses: vec![remote], host: "a".into() };
    let reactor = Reactor::new(Settings::default(), Kind::Epoll, Vec::new()).unwrap();
    let connection = reactor.connection(Ends {
        handle,
        trailer: Trailer::default(),
        rails,
        label: String::new(),
        traffic_class: None,
    });
    while reactor.common.try_turn() == Some(true) {}
    let (mut flow, _) = peer.accept().unwrap();
    flow.set_read_timeout(Some(Duration::from_secs(30))).unwrap();

    assert_eq!(connection.inspect(|_| -> u8 { panic!("on purpose") }), None);
    assert!(connection.may_have_failed());
    assert_eq!(connection.inspect(Endpoint::posted), None, "the endpoint is never used again");
    reactor.common.try_turn();
    assert_eq!(io::copy(&mut flow, &mut io::sink()).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert!(connection.close() && !connection.holds_buffers());
}
