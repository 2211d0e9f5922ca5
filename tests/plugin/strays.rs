//! Clients that find the plugin's listener and have no business there.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use nccl_net_braid::protocol;
use nccl_net_braid::protocol::wire::handle::Handle as Decoded;
use nccl_net_braid::protocol::wire::handshake::{HELLO_BYTES, Hello, Secret, WELCOME_BYTES, Welcome};
use nccl_net_braid::protocol::wire::record::{Check, HEADER_BYTES, Protection, Records};

use crate::errors::decode;
use crate::harness::*;

pub fn call(listener: &Decoded, words: &[u8]) -> TcpStream {
    let mut client = TcpStream::connect(listener.addresses[0]).unwrap();
    client.set_read_timeout(Some(DEADLINE)).unwrap();
    client.write_all(words).unwrap();
    client
}

/// All that the listener says before it hangs up.
pub fn answer(mut client: TcpStream) -> Vec<u8> {
    let mut answer = Vec::new();
    if let Err(error) = client.read_to_end(&mut answer) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    answer
}

/// What a sender would say, were it in the listener's own process.
fn hello(listener: &Decoded, role: protocol::Role, key: &[u8]) -> [u8; HELLO_BYTES] {
    let hello = Hello { handle: listener.clone(), role, comm: 1, rail: 0, serial: 0 };
    Secret::new(&listener.token, key).greet(&hello).unwrap().0
}

#[test]
fn strays_are_turned_away_and_neither_stall_nor_join_a_comm() {
    let pair = Pair::on_loopback(&[]);
    let stale = decode(&pair.receiver.listen());
    pair.receiver.run((), |job, ()| job.listeners.pop().unwrap().close());
    let handle = pair.receiver.listen();
    let listener = decode(&handle);
    let strays = || {
        let (unknown, sender) = (Welcome::UnknownComm.refusal(), protocol::Role::Sender);
        assert_eq!(answer(call(&listener, b"GET /metrics HTTP/1.1\r\n\r\n")), b"");
        assert_eq!(answer(call(&listener, &[&b"BRAD\x01\x01"[..], &[0xff; 500]].concat())), b"");
        assert_eq!(answer(call(&listener, &hello(&stale, sender, b""))), unknown);
        assert_eq!(
            answer(call(&listener, &hello(&Decoded { token: [7; 16], ..listener.clone() }, sender, b""))),
            unknown
        );
        assert_eq!(answer(call(&listener, &hello(&listener, protocol::Role::Receiver, b""))), unknown);
        let weaker = Decoded { protection: Protection::Headers, ..listener.clone() };
        assert_eq!(answer(call(&listener, &hello(&weaker, sender, b""))), unknown);
        [call(&listener, b""), call(&listener, &hello(&listener, sender, b"")[..100])]
    };
    let with_another_key = hello(&listener, protocol::Role::Sender, b"key");
    assert_eq!(answer(call(&listener, &with_another_key)), Welcome::WrongKey.refusal());
    let _lingering = strays();
    pair.receiver.run((), |job, ()| assert!(job.listeners[0].try_accept().unwrap().is_none()));
    pair.sender.start_connect(handle).wait().unwrap();
    pair.receiver.accept();
    let pair = pair.streaming(Traffic::Mixed);
    let _lingering = strays();
    // Even the right token makes no comm once the listen is closed.
    assert_eq!(
        answer(call(&listener, &hello(&listener, protocol::Role::Sender, b""))),
        Welcome::UnknownComm.refusal()
    );
    pair.advance();
    pair.finish();
}

#[test]
fn a_crowd_of_strays_takes_few_descriptors_and_few_lines_of_the_log() {
    const MOST_CALLERS: usize = 32;
    let pair = Pair::on_loopback(&[]);
    let listener = decode(&pair.receiver.listen());
    let before = pair.receiver.descriptors("socket").len();
    let mut crowd: Vec<_> = (0..300).map(|n| call(&listener, [&b""[..], b"BRA", b"GET /"][n % 3])).collect();
    assert_eq!(answer(crowd.pop().unwrap()), b"");
    assert!(pair.receiver.descriptors("socket").len() <= before + MOST_CALLERS + 1);
    let pair = pair.idle(Traffic::Mixed);
    pair.transfer(50);
    // The newest half-speaker, which no other has pushed out.
    assert_eq!(answer(crowd.pop().unwrap()), b"");
    assert_eq!(pair.receiver.lines_with("turned away").len(), 3);
    pair.finish();
}

#[test]
fn a_handshake_may_come_in_pieces_and_nonsense_after_it_is_a_remote_error() {
    let rank = Rank::on_loopback(&[("NCCL_BRAID_ENCRYPT", "off")]);
    let listener = decode(&rank.listen());
    let words = hello(&listener, protocol::Role::Sender, b"");
    let mut peer = call(&listener, &words[..3]);
    for piece in words[3..].chunks(50) {
        sleep_ms(20);
        peer.write_all(piece).unwrap();
    }
    rank.accept();
    peer.read_exact(&mut [0; WELCOME_BYTES]).unwrap();
    let mut records = Records::clear(true);
    records.next_frame();
    peer.write_all(&records.seal_header(&[0xff; _], Check::default())[..HEADER_BYTES]).unwrap();
    rank.run((), |job, ()| {
        let mut place = Buffer::new(KIB);
        assert_eq!(job.comms[0].post(&place).wait(), Err(NET_REMOTE_ERROR));
        place.assert_untouched();
    });
    assert_mentions(&rank.only_warning(), &["broke the protocol"]);
}
