//! Plain TCP connections across emulated networks.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use braid_testkit::network::{Emulator, Preset, control};
use braid_testkit::skip;

const SPARED_PORT: u16 = 7000;
const PORT: u16 = 7001;
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

fn emulator(name: &str, changes: &str, hosts: usize) -> Emulator {
    let changes: Vec<_> = changes.split_whitespace().map(String::from).collect();
    let profile = Preset::named(name).unwrap().profile.changed(&changes).unwrap();
    Emulator::new(profile, hosts, Some(SPARED_PORT)).unwrap()
}

/// Both ends of a connection from host 0.
fn connect(emulator: &Emulator, to: usize, port: u16, timeout: Duration) -> anyhow::Result<[TcpStream; 2]> {
    let address = SocketAddr::from((Emulator::address(to), port));
    let listener = emulator.hosts()[to].enter(|| Ok(TcpListener::bind(address)?)).unwrap();
    let near = emulator.hosts()[0].enter(|| Ok(TcpStream::connect_timeout(&address, timeout)?))?;
    let ends = [near, listener.accept()?.0];
    ends.iter().try_for_each(|end| end.set_read_timeout(Some(PATIENCE)))?;
    Ok(ends)
}

fn assert_carries(ends: &[TcpStream; 2], bytes: usize) {
    let ([mut near, mut far], mut sent, mut received) = (ends.each_ref(), vec![0; bytes], vec![0; bytes]);
    fastrand::fill(&mut sent);
    std::thread::scope(|scope| {
        scope.spawn(|| near.write_all(&sent).unwrap());
        far.read_exact(&mut received).unwrap();
    });
    assert!(sent == received);
}

#[test]
fn the_switch_carries_every_byte_and_counts_it() {
    const BYTES: usize = 2 << 20;
    let Some(()) = skip::tun_devices() else { return };
    // A policer cuts packets short, and loss splits them.
    for (name, changes, drops) in
        [("zone", "buffer_kib=16384", false), ("policed", "mtu=1500 loss_ppm=10000", true)]
    {
        let emulator = emulator(name, changes, 3);
        for to in [1, 2] {
            assert_carries(&connect(&emulator, to, PORT, PATIENCE).unwrap(), BYTES);
        }
        let counts = emulator.counts().unwrap().unwrap();
        assert!((2 * BYTES..4 * BYTES).contains(&(counts.carried_bytes as usize)), "{counts}");
        assert_eq!((counts.dropped_share > 0.0, counts.dials), (drops, 2), "{counts}");
    }
}

#[test]
fn a_blackhole_begins_after_the_warm_up_and_spares_one_port() {
    let Some(()) = skip::tun_devices() else { return };
    for name in ["deadpath", "blackhole"] {
        let emulator = emulator(name, "every=1", 2);
        assert_carries(&connect(&emulator, 1, PORT, PATIENCE).unwrap(), 1);
        control::serve(&emulator, &b"disturb\n"[..], Vec::new()).unwrap();
        assert_carries(&connect(&emulator, 1, SPARED_PORT, PATIENCE).unwrap(), 1);
        assert!(connect(&emulator, 1, PORT + 1, Duration::from_millis(300)).is_err(), "{name}");
    }
}

#[test]
fn resets_spare_one_port() {
    let Some(()) = skip::namespaces() else { return };
    let emulator = emulator("reset", "", 2);
    let [spared, [_near, mut far]] =
        [SPARED_PORT, PORT].map(|port| connect(&emulator, 1, port, PATIENCE).unwrap());
    std::thread::scope(|scope| {
        let (orders, mut input) = std::io::pipe().unwrap();
        scope.spawn(|| control::serve(&emulator, std::io::BufReader::new(orders), Vec::new()).unwrap());
        input.write_all(b"disturb\n").unwrap();
        assert_eq!(far.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    });
    assert_carries(&spared, 1);
}

#[test]
fn hosts_are_set_up_as_the_profile_says() {
    let Some(()) = skip::tun_devices() else { return };
    for (changes, line, expected) in [
        ("", "tc qdisc show dev r0", "qdisc htb"),
        ("fifo=1", "tc qdisc show dev r0", "qdisc tbf"),
        ("congestion=reno", "ip route show", "congctl reno"),
        ("interfaces=2", "ip address show dev r1", "inet 10.77.1.2/24"),
    ] {
        let shown = emulator("lan", changes, 2).hosts()[1].run(line).unwrap();
        assert!(shown.contains(expected), "{shown}");
    }
}
