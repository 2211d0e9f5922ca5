//! Checksums and encryption, as seen from the wire.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use nccl_net_braid::protocol::wire::handle::Handle as Decoded;
use nccl_net_braid::protocol::wire::handshake::HELLO_BYTES;
use nccl_net_braid::protocol::wire::record::Protection;

use crate::errors::decode;
use crate::harness::*;
use crate::strays::{answer, call};

const ENCRYPT: &str = "NCCL_BRAID_ENCRYPT";
const KEY_FILE: &str = "NCCL_BRAID_KEY_FILE";
/// More than a test dials.
const CONNECTIONS: usize = 256;

/// What the sender wrote on each flow.
type Capture = Arc<Mutex<Vec<Vec<u8>>>>;

/// Connects a pair on loopback through a relay, which flips a bit at one offset of the first flow.
fn tap(pair: &Pair, flipped: Option<usize>) -> (Decoded, Capture) {
    let (handle, capture) = (decode(&pair.receiver.listen()), Capture::default());
    let (listener, upstream, shared) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), handle.addresses[0], capture.clone());
    let detour = Decoded { addresses: vec![listener.local_addr().unwrap()], ..handle.clone() };
    std::thread::spawn(move || {
        for (flow, client) in listener.incoming().take(CONNECTIONS).enumerate() {
            relay(client.unwrap(), upstream, flipped.filter(|_| flow == 0), &shared);
        }
    });
    pair.sender.start_connect(detour.encode().into()).wait().unwrap();
    pair.receiver.accept();
    (handle, capture)
}

fn relay(mut client: TcpStream, upstream: SocketAddr, flipped: Option<usize>, capture: &Capture) {
    let Ok(mut server) = TcpStream::connect(upstream) else { return };
    let (mut answers, mut back) = (server.try_clone().unwrap(), client.try_clone().unwrap());
    std::thread::spawn(move || {
        _ = std::io::copy(&mut answers, &mut back);
        _ = back.shutdown(Shutdown::Both);
    });
    let (flow, capture) = (capture.lock().unwrap().len(), capture.clone());
    capture.lock().unwrap().push(Vec::new());
    std::thread::spawn(move || {
        let (mut bytes, mut offset) = ([0; 16 * KIB], 0);
        while let Ok(count @ 1..) = client.read(&mut bytes) {
            capture.lock().unwrap()[flow].extend(&bytes[..count]);
            if let Some(at) = flipped.filter(|at| (offset..offset + count).contains(at)) {
                bytes[at - offset] ^= 1;
            }
            offset += count;
            if server.write_all(&bytes[..count]).is_err() {
                break;
            }
        }
        _ = server.shutdown(Shutdown::Both);
    });
}

fn pair_with(settings: [Settings; 2]) -> Pair {
    let [sender, receiver] = settings.map(|it| Rank::on_loopback(&[&[(ENCRYPT, "auto")], it].concat()));
    Pair { sender, receiver }
}

fn shows(capture: &Capture, part: &[u8]) -> bool {
    capture.lock().unwrap().iter().any(|flow| flow.windows(part.len()).any(|it| it == part))
}

#[test]
fn no_flow_shows_the_token_and_none_a_payload_if_either_rank_wants_encryption() {
    for wishes in [["auto", "auto"], ["on", "off"], ["off", "on"]] {
        let pair = pair_with([&[(ENCRYPT, wishes[0])], &[(ENCRYPT, wishes[1])]]);
        let (handle, capture) = tap(&pair, None);
        let pair = pair.idle(Traffic::Large);
        pair.transfer(1);
        pair.finish();
        let payload = shows(&capture, &Buffer::holding(0, 256).bytes()[128..]);
        assert_eq!((shows(&capture, &handle.token), payload), (false, wishes[0] == "auto"), "{wishes:?}");
    }
}

#[test]
fn a_replayed_flow_is_refused() {
    for encrypt in ["off", "on"] {
        let pair = Pair::on_loopback(&[(ENCRYPT, encrypt)]);
        let (handle, capture) = tap(&pair, None);
        let pair = pair.idle(Traffic::Small);
        pair.transfer(5);
        let first_flow = capture.lock().unwrap()[0].clone();
        assert_eq!(answer(call(&handle, &first_flow)), b"");
        pair.transfer(5);
        pair.finish();
    }
}

#[test]
fn damage_to_a_header_or_a_payload_is_mended_counted_and_reported_once() {
    let (message_number, payload) = (HELLO_BYTES + 2, HELLO_BYTES + 5000);
    for (settings, flipped) in [
        (&[][..], message_number),
        (&[], payload),
        (&[(ENCRYPT, "on")], message_number),
        (&[(ENCRYPT, "on")], payload),
        (&[("NCCL_BRAID_CHECKSUM", "off")], message_number),
    ] {
        let pair = pair_with([settings; 2]);
        tap(&pair, Some(flipped));
        let pair = pair.idle(Traffic::Large);
        pair.transfer(4);
        wait_until("the warning", || !pair.receiver.lines_with("WARN").is_empty());
        pair.receiver.destroy();
        assert_mentions(
            &pair.receiver.only_warning(),
            &["receiving from", &nccl_net_braid::host::name(), "damaged"],
        );
        assert_eq!(pair.receiver.summary("met"), 1, "{settings:?} at {flipped}");
    }
}

#[test]
fn a_link_that_damages_packets_both_ways_costs_no_byte() {
    require_root!();
    let network = Network::plain();
    network.hosts().iter().for_each(|host| host.damage(20_000));
    let pair = Pair::on(&network, &[]).idle(Traffic::Mixed);
    pair.transfer(300);
    pair.receiver.destroy();
    assert!(pair.receiver.summary("met") > 0);
}

#[test]
fn a_key_file_turns_encryption_on_and_must_be_the_same_on_both_ranks() {
    let folder = tempfile::tempdir().unwrap();
    let [key, saved_on_windows, other] =
        [("a", "secret"), ("b", "\u{feff}secret\r\n"), ("c", "other")].map(|(name, text)| {
            std::fs::write(folder.path().join(name), text).unwrap();
            folder.path().join(name).to_str().unwrap().to_owned()
        });
    let pair = pair_with([&[(KEY_FILE, &key)], &[(KEY_FILE, &saved_on_windows)]]);
    assert_eq!(decode(&pair.receiver.listen()).protection, Protection::Encryption);
    pair.streaming(Traffic::Mixed).finish();
    for (senders, cause) in
        [(&*other, "different keys"), ("off", "different keys"), ("/no/such/key", "No such file")]
    {
        let pair = pair_with([&[(KEY_FILE, senders)], &[(KEY_FILE, &key)]]);
        assert_eq!(pair.sender.start_connect(pair.receiver.listen()).wait(), Err(NET_INVALID_USAGE));
        assert_mentions(&pair.sender.only_warning(), &[KEY_FILE, cause]);
    }
}

/// This executable plays NCCL, and names OpenSSL as a build with TLS does.
#[test]
fn auto_encrypts_once_an_nccl_that_can_use_openssl_has_loaded_it() {
    let rank = Rank::on_loopback(&[(ENCRYPT, "auto")]);
    assert_eq!(decode(&rank.listen()).protection, Protection::Checksum);
    rank.run((), |job, ()| {
        // SAFETY: the name ends in a zero.
        assert!(!unsafe { libc::dlopen(c"libssl.so.3".as_ptr(), libc::RTLD_NOW) }.is_null());
        job.plugin = None;
    });
    assert_eq!(decode(&rank.listen()).protection, Protection::Encryption);
    assert_mentions(&rank.only_line_with("encrypted"), &["NCCL's own TLS"]);
}
