//! Clients that find the plugin's listener and have no business there.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use nccl_net_braid::protocol;
use nccl_net_braid::protocol::frame::Welcome;
use nccl_net_braid::protocol::handle::Handle as Decoded;

use crate::errors::decode;
use crate::harness::*;

fn call(listener: &Decoded, words: &[u8]) -> TcpStream {
    let mut client = TcpStream::connect(listener.addresses[0]).unwrap();
    client.set_read_timeout(Some(DEADLINE)).unwrap();
    client.write_all(words).unwrap();
    client
}

/// All that the listener says before it hangs up.
fn answer(mut client: TcpStream) -> Vec<u8> {
    let mut answer = Vec::new();
    if let Err(error) = client.read_to_end(&mut answer) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    answer
}

/// What a sender would say, were it in the listener's own process.
fn hello(listener: &Decoded) -> Decoded {
    Decoded { role: protocol::Role::Sender, ..listener.clone() }
}

#[test]
fn strays_are_turned_away_and_neither_stall_nor_join_a_comm() {
    let pair = Pair::on_loopback(&[]);
    let stale = decode(&pair.receiver.listen());
    pair.receiver.run((), |job, ()| job.listeners.pop().unwrap().close());
    let handle = pair.receiver.listen();
    let listener = decode(&handle);
    let mut future = hello(&listener).encode();
    future[4..6].copy_from_slice(&[9, 8]);
    let strays = || {
        let unknown = Welcome::UnknownToken.encode();
        assert_eq!(answer(call(&listener, b"GET /metrics HTTP/1.1\r\n\r\n")), b"");
        assert_eq!(answer(call(&listener, &[&b"BRAD\x01\x01"[..], &[0xff; 500]].concat())), b"");
        assert_eq!(answer(call(&listener, &hello(&stale).encode())), unknown);
        assert_eq!(
            answer(call(&listener, &Decoded { token: [7; 16], ..hello(&listener) }.encode())),
            unknown
        );
        assert_eq!(answer(call(&listener, &listener.encode())), unknown);
        assert!(matches!(
            Welcome::decode(answer(call(&listener, &future))[..].try_into().unwrap()),
            Some(Welcome::Incompatible { .. })
        ));
        [call(&listener, b""), call(&listener, &hello(&listener).encode()[..100])]
    };
    let _lingering = strays();
    pair.receiver.run((), |job, ()| assert!(job.listeners[0].try_accept().unwrap().is_none()));
    pair.sender.start_connect(handle).wait().unwrap();
    pair.receiver.accept();
    let pair = pair.streaming(Traffic::Mixed);
    let _lingering = strays();
    // Even the right token admits only the process that used it first.
    assert_eq!(answer(call(&listener, &hello(&listener).encode())), Welcome::UnknownToken.encode());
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
    let rank = Rank::on_loopback(&[]);
    let listener = decode(&rank.listen());
    let words = hello(&listener).encode();
    let mut peer = call(&listener, &words[..3]);
    for piece in words[3..].chunks(50) {
        sleep_ms(20);
        peer.write_all(piece).unwrap();
    }
    rank.accept();
    peer.write_all(&[0xff; 256]).unwrap();
    rank.run((), |job, ()| {
        let mut place = Buffer::new(KIB);
        assert_eq!(job.comms[0].post(&place).wait(), Err(NET_REMOTE_ERROR));
        place.assert_untouched();
    });
    assert_mentions(&rank.only_warning(), &["broke the protocol"]);
}
