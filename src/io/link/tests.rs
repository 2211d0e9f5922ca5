use std::io::{self, ErrorKind};
use std::net::TcpListener;

use super::*;
use crate::config::Settings;
use crate::host::interfaces::Interface;
use crate::io::driver::Kind;
use crate::io::route::{Binding, Port};

#[test]
fn a_panic_fails_the_link_and_resets_its_flows() {
    let peer = TcpListener::bind("127.0.0.1:0").unwrap();
    let remote = peer.local_addr().unwrap();
    let interface =
        Interface { name: "lo".into(), index: 1, address: remote.ip(), netmask: [255, 0, 0, 0].into() };
    let route = Route { port: Port { interface, numa_node: None }, remote, binding: Binding::Address };
    let card =
        Card { role: Role::Sender, rail: 0, token: [7; 16], addresses: vec![remote], host: "a".into() };
    let reactor = Reactor::new(Settings::default(), Kind::Epoll, Vec::new()).unwrap();
    let link = Link::new(&reactor, card, vec![route], None);
    reactor.turn_common_lane();
    let (mut flow, _) = peer.accept().unwrap();
    flow.set_read_timeout(Some(Duration::from_secs(30))).unwrap();

    assert_eq!(link.inspect(|_| -> u8 { panic!("on purpose") }), None);
    assert!(link.may_have_failed());
    assert_eq!(link.inspect(Endpoint::posted), None, "the endpoint is never used again");
    assert_eq!(io::copy(&mut flow, &mut io::sink()).unwrap_err().kind(), ErrorKind::ConnectionReset);
    link.progress();
    link.close();
}
