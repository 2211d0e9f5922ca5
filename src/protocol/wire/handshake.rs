//! How a flow begins: the dialer's hello, and the listener's welcome.
//!
//! Each proves with an HMAC that its writer knows the comm's secret. For an encrypted comm they also carry
//! the two messages of a Noise handshake, which gives the flow a key for each direction.

use ring::{hkdf, hmac};
use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};

use super::handle::{HANDLE_BYTES, Handle, Token};
use super::record::{KEY_BYTES, Protection, Records};
use super::{MAGIC, VERSION, get, put};
use crate::checksum::checksum;

/// Both are multiples of a header, which keeps the payloads after them aligned.
pub const HELLO_BYTES: usize = 224;
pub const WELCOME_BYTES: usize = 96;

const NOISE: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// A public key and a tag.
const NOISE_BYTES: usize = 48;
const MAC_BYTES: usize = 28;
const CHECKSUM_BYTES: usize = 4;
/// A hello and a welcome both end in a Noise message, a MAC and a checksum.
const TRAILER_BYTES: usize = NOISE_BYTES + MAC_BYTES + CHECKSUM_BYTES;

type Mac = [u8; MAC_BYTES];

/// Names a listen in public. The token cannot be worked out from it.
pub type ListenId = Token;
/// A sender draws it, to tell apart the comms of one listen.
pub type CommId = u64;

/// Which way a comm carries messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Sender,
    Receiver,
}

impl Role {
    pub fn opposite(self) -> Self {
        match self {
            Self::Sender => Self::Receiver,
            Self::Receiver => Self::Sender,
        }
    }
}

/// The keys of a listen, from its token and from the key file if there is one.
#[derive(Clone)]
pub struct Secret {
    pub id: ListenId,
    mac: hmac::Key,
    psk: [u8; KEY_BYTES],
}

/// What a dialer says of itself and of the flow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The dialer's own, with the listen's id in place of the token, and with the comm's protection.
    pub handle: Handle,
    pub role: Role,
    pub comm: CommId,
    pub rail: u8,
    /// Numbers the dialer's flows, so that the listener takes each hello once.
    pub serial: u32,
}

/// The listener's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Welcome {
    /// `queue` names the receive queue that the flow arrives on.
    Admitted {
        queue: u32,
    },
    UnknownComm,
    /// The listen exists, but the dialer has another key file.
    WrongKey,
}

/// Why bytes are no hello, or no welcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// Something other than this version of Braid wrote them.
    Foreign,
    Damaged,
}

/// The record layers of a flow that has opened.
pub struct Keys {
    pub reading: Records,
    pub writing: Records,
}

/// A dialer's half of a handshake that awaits the welcome.
pub struct Greeting {
    secret: Secret,
    protection: Protection,
    hello_mac: Mac,
    noise: Option<snow::HandshakeState>,
}

impl Secret {
    pub fn new(token: &Token, key_file: &[u8]) -> Self {
        let derive = |salt: &[u8], label: &[u8]| {
            let (mut key, root) = ([0; KEY_BYTES], hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(token));
            let filled = root.expand(&[label], hkdf::HKDF_SHA256).and_then(|it| it.fill(&mut key));
            filled.expect("a key is one hash long");
            key
        };
        Self {
            id: get(&derive(&[], b"braid listen id"), 0),
            mac: hmac::Key::new(hmac::HMAC_SHA256, &derive(key_file, b"braid handshake mac")),
            psk: derive(key_file, b"braid noise psk"),
        }
    }

    /// The MAC of a hello, or of a welcome together with the MAC of the hello that it answers.
    fn sign(&self, answered: &[u8], message: &[u8]) -> Mac {
        let mut context = hmac::Context::with_key(&self.mac);
        context.update(answered);
        context.update(&message[..message.len() - MAC_BYTES - CHECKSUM_BYTES]);
        get(context.sign().as_ref(), 0)
    }

    fn has_signed(&self, answered: &[u8], message: &[u8]) -> bool {
        use subtle::ConstantTimeEq;
        self.sign(answered, message).ct_eq(&mac_of(message)).into()
    }

    /// Whether a hello was written with this secret.
    pub fn admits(&self, hello: &[u8; HELLO_BYTES]) -> bool {
        self.has_signed(&[], hello)
    }

    fn noise<'a>(&'a self, hello: &'a [u8]) -> Result<snow::Builder<'a>, snow::Error> {
        let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
        let builder = snow::Builder::with_resolver(NOISE.parse()?, Box::new(resolver));
        builder.psk(0, &self.psk)?.prologue(&hello[..HELLO_BYTES - TRAILER_BYTES])
    }

    /// `None` if the system has no randomness to give.
    pub fn greet(&self, hello: &Hello) -> Option<([u8; HELLO_BYTES], Greeting)> {
        let (mut bytes, protection) = ([0; HELLO_BYTES], hello.handle.protection);
        put(&mut bytes, 0, &Handle { token: self.id, ..hello.handle.clone() }.encode());
        put(&mut bytes, HANDLE_BYTES, &[u8::from(hello.role == Role::Receiver), hello.rail]);
        put(&mut bytes, HANDLE_BYTES + 4, &hello.serial.to_le_bytes());
        put(&mut bytes, HANDLE_BYTES + 8, &hello.comm.to_le_bytes());
        let mut noise = None;
        if protection == Protection::Encryption {
            let initiator = noise.insert(self.noise(&bytes).and_then(snow::Builder::build_initiator).ok()?);
            write_noise(initiator, &mut bytes)?;
        }
        let hello_mac = self.sign(&[], &bytes);
        Some((finish(bytes, &hello_mac), Greeting { secret: self.clone(), protection, hello_mac, noise }))
    }

    /// Answers a hello that [`admits`](Self::admits) has passed. `None` if its Noise message is bad.
    pub fn welcome(
        &self,
        hello: &[u8; HELLO_BYTES],
        protection: Protection,
        queue: u32,
    ) -> Option<([u8; WELCOME_BYTES], Keys)> {
        let mut bytes = Welcome::Admitted { queue }.fields();
        let keys = if protection == Protection::Encryption {
            let mut responder = self.noise(hello).and_then(snow::Builder::build_responder).ok()?;
            responder.read_message(noise_of(hello), &mut []).ok()?;
            write_noise(&mut responder, &mut bytes)?;
            Keys::split(responder)
        } else {
            Keys::clear(protection)
        };
        Some((finish(bytes, &self.sign(&mac_of(hello), &bytes)), keys))
    }
}

impl Hello {
    /// Nothing in it may be trusted until the secret that it names [`admits`](Secret::admits) it.
    pub fn decode(bytes: &[u8; HELLO_BYTES]) -> Result<Self, Unreadable> {
        verify_checksum(bytes)?;
        Ok(Self {
            handle: Handle::decode(&get(bytes, 0)).map_err(|_| Unreadable::Foreign)?,
            role: if bytes[HANDLE_BYTES] == 0 { Role::Sender } else { Role::Receiver },
            rail: bytes[HANDLE_BYTES + 1],
            serial: u32::from_le_bytes(get(bytes, HANDLE_BYTES + 4)),
            comm: CommId::from_le_bytes(get(bytes, HANDLE_BYTES + 8)),
        })
    }
}

impl Welcome {
    fn fields(self) -> [u8; WELCOME_BYTES] {
        let (verdict, queue) = match self {
            Self::Admitted { queue } => (0, queue),
            Self::UnknownComm => (1, 0),
            Self::WrongKey => (2, 0),
        };
        let mut bytes = [0; WELCOME_BYTES];
        put(&mut bytes, 0, &MAGIC);
        put(&mut bytes, 4, &[VERSION, verdict]);
        put(&mut bytes, 8, &queue.to_le_bytes());
        bytes
    }

    /// A refusal has no MAC, since its writer shares no secret with the dialer.
    pub fn refusal(self) -> [u8; WELCOME_BYTES] {
        finish(self.fields(), &[0; _])
    }
}

impl Greeting {
    /// The keys come with an admission.
    pub fn finish(self, bytes: &[u8; WELCOME_BYTES]) -> Result<(Welcome, Option<Keys>), Unreadable> {
        verify_checksum(bytes)?;
        match bytes[5] {
            0 if self.secret.has_signed(&self.hello_mac, bytes) => {}
            1 => return Ok((Welcome::UnknownComm, None)),
            2 => return Ok((Welcome::WrongKey, None)),
            _ => return Err(Unreadable::Foreign),
        }
        let keys = match self.noise {
            Some(mut initiator) => {
                initiator.read_message(noise_of(bytes), &mut []).map_err(|_| Unreadable::Foreign)?;
                Keys::split(initiator)
            }
            None => Keys::clear(self.protection),
        };
        Ok((Welcome::Admitted { queue: u32::from_le_bytes(get(bytes, 8)) }, Some(keys)))
    }
}

impl Keys {
    pub fn clear(protection: Protection) -> Self {
        let records = || Records::clear(protection != Protection::Headers);
        Self { reading: records(), writing: records() }
    }

    /// Noise's own transport messages end at 64 KiB and cannot be opened in place, so its keys go to [`Records`].
    fn split(mut noise: snow::HandshakeState) -> Self {
        let (dialers, listeners) = noise.dangerously_get_raw_split();
        let [writing, reading] =
            if noise.is_initiator() { [dialers, listeners] } else { [listeners, dialers] };
        Self { reading: Records::encrypted(&reading), writing: Records::encrypted(&writing) }
    }
}

/// The serials of the hellos that a comm has taken lately, as in IPsec's anti-replay window.
#[derive(Debug, Default)]
pub struct ReplayWindow {
    newest: u32,
    /// Bit `n` stands for `newest - n`.
    seen: u128,
}

impl ReplayWindow {
    /// Returns whether the serial is new. One from before the window counts as old.
    pub fn admit(&mut self, serial: u32) -> bool {
        if serial > self.newest {
            self.seen = self.seen.checked_shl(serial - self.newest).unwrap_or(0);
            self.newest = serial;
        }
        let bit = 1u128.checked_shl(self.newest - serial).unwrap_or(0);
        let is_new = bit & !self.seen != 0;
        self.seen |= bit;
        is_new
    }
}

fn noise_of(message: &[u8]) -> &[u8] {
    &message[message.len() - TRAILER_BYTES..][..NOISE_BYTES]
}

fn write_noise(noise: &mut snow::HandshakeState, message: &mut [u8]) -> Option<usize> {
    let at = message.len() - TRAILER_BYTES;
    noise.write_message(&[], &mut message[at..]).ok()
}

fn mac_of(message: &[u8]) -> Mac {
    get(message, message.len() - MAC_BYTES - CHECKSUM_BYTES)
}

fn finish<const N: usize>(mut message: [u8; N], mac: &Mac) -> [u8; N] {
    put(&mut message, N - MAC_BYTES - CHECKSUM_BYTES, mac);
    let sum = checksum(&message[..N - CHECKSUM_BYTES]);
    put(&mut message, N - CHECKSUM_BYTES, &sum);
    message
}

/// The checksum keeps damage from passing for a refusal or a wrong key, either of which ends a comm.
fn verify_checksum(message: &[u8]) -> Result<(), Unreadable> {
    let (body, sum) = message.split_at(message.len() - CHECKSUM_BYTES);
    if !message.starts_with(&MAGIC) || message[MAGIC.len()] != VERSION {
        Err(Unreadable::Foreign)
    } else if checksum(body) != sum {
        Err(Unreadable::Damaged)
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::handle::tests::handle;
    use super::*;

    const TOKEN: Token = *b"a secret token!!";
    const MODES: [Protection; 3] = [Protection::Headers, Protection::Checksum, Protection::Encryption];

    fn greet(secret: &Secret, protection: Protection) -> ([u8; HELLO_BYTES], Greeting) {
        let handle = Handle { token: TOKEN, protection, ..handle(&["127.0.0.1:1"], "gpu-7") };
        secret.greet(&Hello { handle, role: Role::Receiver, comm: 5, rail: 2, serial: 9 }).unwrap()
    }

    fn first_header(records: &mut Records) -> Vec<u8> {
        records.next_frame();
        records.seal_header(&[1; _], [0; _])[..records.header_bytes()].into()
    }

    #[test]
    fn both_ends_agree_and_the_token_is_never_sent() {
        for protection in MODES {
            let secret = Secret::new(&TOKEN, b"key");
            let (bytes, greeting) = greet(&secret, protection);
            let hello = Hello::decode(&bytes).unwrap();
            assert_eq!((hello.handle.token, hello.role, hello.comm), (secret.id, Role::Receiver, 5));
            assert_eq!((hello.handle.protection, hello.rail, hello.serial), (protection, 2, 9));
            assert!(secret.admits(&bytes));
            let (answer, mut listener) = secret.welcome(&bytes, protection, 3).unwrap();
            let (welcome, dialer) = greeting.finish(&answer).unwrap();
            assert_eq!(welcome, Welcome::Admitted { queue: 3 });
            let header = first_header(&mut dialer.unwrap().writing);
            listener.reading.next_frame();
            assert!(listener.reading.open_header(&header).is_some());
            assert!([&bytes[..], &answer].concat().windows(TOKEN.len()).all(|it| it != TOKEN));
        }
    }

    #[test]
    fn each_flow_and_direction_has_its_own_key_even_after_a_replayed_hello() {
        let secret = Secret::new(&TOKEN, b"");
        let (hello, _) = greet(&secret, Protection::Encryption);
        let flows = [(); 2].map(|()| secret.welcome(&hello, Protection::Encryption, 0).unwrap().1);
        let records = flows.into_iter().flat_map(|keys| [keys.reading, keys.writing]);
        let headers: std::collections::HashSet<_> = records.map(|mut it| first_header(&mut it)).collect();
        assert_eq!(headers.len(), 4);
    }

    #[test]
    fn another_key_file_finds_the_listen_and_is_not_admitted() {
        let [own, other] = [b"one", b"two"].map(|key| Secret::new(&TOKEN, key));
        assert!(own.id == other.id && !own.admits(&greet(&other, Protection::Encryption).0));
    }

    #[test]
    fn no_altered_hello_or_welcome_passes_even_with_its_checksum_mended() {
        let secret = Secret::new(&TOKEN, b"");
        let (hello, _) = greet(&secret, Protection::Checksum);
        for at in 0..HELLO_BYTES - CHECKSUM_BYTES {
            let mut altered = hello;
            altered[at] ^= 1;
            assert!(Hello::decode(&altered).is_err() && !secret.admits(&altered), "byte {at}");
        }
        for at in 0..WELCOME_BYTES - CHECKSUM_BYTES {
            let mut altered = secret.welcome(&hello, Protection::Checksum, 0).unwrap().0;
            altered[at] ^= 1;
            assert!(greet(&secret, Protection::Checksum).1.finish(&altered).is_err(), "byte {at}");
            let outcome = greet(&secret, Protection::Checksum).1.finish(&finish(altered, &mac_of(&altered)));
            assert!(!matches!(outcome, Ok((Welcome::Admitted { .. }, _))), "byte {at}");
        }
    }

    #[test]
    fn a_serial_is_taken_once_in_any_order() {
        let mut window = ReplayWindow::default();
        let admitted =
            [0, 0, 5, 3, 3, 5, 130, 2, 3, 4, 1000, 130].map(|serial| u8::from(window.admit(serial)));
        assert_eq!(admitted, [1, 0, 1, 1, 0, 0, 1, 0, 0, 1, 1, 0]);
    }
}
