//! Braid's settings. One table feeds parsing, the log, `braid check` and `docs/settings.md`.

mod inherited;
mod key_file;
mod settings;
mod values;

pub use inherited::{INHERITED, Inherited};
pub use key_file::read_key;
pub use settings::{Io, Settings, ZeroCopy};
pub use values::{cpu_list, duration};

use crate::protocol::{Compression, MAX_FLOWS};
use settings::Apply;

/// The prefix of Braid's own variables.
pub const PREFIX: &str = "NCCL_BRAID_";
/// More workers than this cannot be kept busy by the flows of one comm.
const MAX_WORKERS: usize = MAX_FLOWS;

/// 10 Tbit/s, so that the sum of a fused device's speeds fits NCCL's `int`.
const MAX_SPEED_MBIT: usize = 10_000_000;
/// A second, which no path on Earth takes.
const MAX_LATENCY_US: usize = 1_000_000;

#[derive(Debug)]
pub struct Setting {
    pub name: &'static str,
    pub default: &'static str,
    pub accepts: &'static str,
    pub purpose: &'static str,
    apply: Apply,
}

const ENCRYPT: &str = "NCCL_BRAID_ENCRYPT";
const SWITCH: &str = "1, 0, on, off, true or false";

pub static TABLE: &[Setting] = &[
    Setting {
        name: "NCCL_BRAID_ENABLE",
        default: "on",
        accepts: SWITCH,
        purpose: "Off makes Braid offer no device, so NCCL uses its own transports.",
        apply: |to, text| values::switch(text).map(|on| to.enable = on),
    },
    Setting {
        name: "NCCL_BRAID_TIMEOUT",
        default: "120",
        accepts: "seconds, a time such as 5m, or 0 to wait for ever",
        purpose: "How long a peer may be unreachable with work pending. A late or paused peer does not count.",
        apply: |to, text| values::seconds(text).map(|time| to.timeout = (!time.is_zero()).then_some(time)),
    },
    Setting {
        name: "NCCL_BRAID_PORT_RANGE",
        default: "any",
        accepts: "any, or low-high such as 50000-50100",
        purpose: "Ports to listen on. A process needs one for each interface that it uses.",
        apply: |to, text| values::or_word(text, "any", values::port_range).map(|range| to.port_range = range),
    },
    Setting {
        name: "NCCL_BRAID_CHECKSUM",
        default: "on",
        accepts: SWITCH,
        purpose: "Checks every payload, and resends one that is damaged. Headers are always checked. Off takes \
                  effect where both ranks have it.",
        apply: |to, text| values::switch(text).map(|on| to.checksum = on),
    },
    Setting {
        name: ENCRYPT,
        default: "auto",
        accepts: "auto, on or off",
        purpose: "Encrypts every flow. auto does where NCCL's own TLS may be on, or a key file is set. A comm is \
                  encrypted if either of its ranks wants that.",
        apply: |to, text| values::or_word(text, "auto", values::switch).map(|on| to.encrypt = on),
    },
    Setting {
        name: "NCCL_BRAID_KEY_FILE",
        default: "off",
        accepts: "off, or the path of a file of up to 64 KiB",
        purpose: "A secret that every rank has and NCCL's bootstrap never sees.",
        apply: |to, text| {
            to.key_file = (values::switch(text) != Some(false)).then(|| text.into());
            Some(())
        },
    },
    Setting {
        name: "NCCL_BRAID_COMPRESS",
        default: "auto",
        accepts: "auto, on or off",
        purpose: "Compresses without loss. auto does while the network is the limit, the data shrinks and both \
                  ranks have time, and never on an encrypted comm.",
        apply: |to, text| {
            values::or_word(text, "auto", values::switch).map(|on| {
                to.compression =
                    on.map_or(Compression::Auto, |on| if on { Compression::On } else { Compression::Off });
            })
        },
    },
    Setting {
        name: "NCCL_BRAID_MAX_FLOWS",
        default: "64",
        accepts: "1 to 64",
        purpose: "The most flows that a comm sends on. Braid finds the number up to this; a fused device has at \
                  least one on each interface.",
        apply: |to, text| values::number(text, 1..=MAX_FLOWS).map(|count| to.max_flows = count),
    },
    Setting {
        name: "NCCL_BRAID_WORKERS",
        default: "auto",
        accepts: "auto, or 0 to 64",
        purpose: "Threads that move large messages. auto is one less than the process's share of the CPUs, up to \
                  16, and none below 3 CPUs.",
        apply: |to, text| {
            values::or_word(text, "auto", |text| values::number(text, 0..=MAX_WORKERS))
                .map(|count| to.workers = count)
        },
    },
    Setting {
        name: "NCCL_BRAID_CPUS",
        default: "auto",
        accepts: "auto, or a list such as 4-7,12",
        purpose: "CPUs for the workers. auto takes the allowed CPUs on the NIC's NUMA node.",
        apply: |to, text| values::or_word(text, "auto", cpu_list).map(|cpus| to.cpus = cpus),
    },
    Setting {
        name: "NCCL_BRAID_PLACEMENT",
        default: "on",
        accepts: SWITCH,
        purpose: "Keeps a flow's workers on the NUMA node of its NIC.",
        apply: |to, text| values::switch(text).map(|on| to.placement = on),
    },
    Setting {
        name: "NCCL_BRAID_IO",
        default: "auto",
        accepts: "auto, uring or epoll",
        purpose: "The I/O driver. auto is epoll, which is also used where io_uring is denied.",
        apply: |to, text| {
            let choices =
                [("auto", Io::Auto), ("uring", Io::Uring), ("io_uring", Io::Uring), ("epoll", Io::Epoll)];
            values::choice(text, &choices).map(|io| to.io = io)
        },
    },
    Setting {
        name: "NCCL_BRAID_ZEROCOPY",
        default: "auto",
        accepts: "auto, on or off",
        purpose: "On sends large messages without copying them, where the kernel can pin the memory. auto copies, \
                  since no gain has been measured on a NIC.",
        apply: |to, text| {
            values::or_word(text, "auto", values::switch).map(|on| {
                to.zero_copy = on.map_or(ZeroCopy::Auto, |on| if on { ZeroCopy::On } else { ZeroCopy::Off });
            })
        },
    },
    Setting {
        name: "NCCL_BRAID_ZEROCOPY_MIN",
        default: "64K",
        accepts: "a size such as 65536, 128K or 4M",
        purpose: "The smallest message to send without copying. Those of up to 64K are always copied.",
        apply: |to, text| values::size(text).map(|size| to.zero_copy_min = size),
    },
    Setting {
        name: "NCCL_BRAID_STATS",
        default: "on",
        accepts: SWITCH,
        purpose: "Publishes counters in memory for braid top and braid metrics. It opens no port.",
        apply: |to, text| values::switch(text).map(|on| to.stats = on),
    },
    Setting {
        name: "NCCL_BRAID_RECORD_DIR",
        default: "off",
        accepts: "off, or the path of a folder",
        purpose: "Each process keeps a small file there of its counters and last events, which outlives it.",
        apply: |to, text| values::folder(text).map(|folder| to.record_dir = folder),
    },
    Setting {
        name: "NCCL_BRAID_SPEED_MBIT",
        default: "auto",
        accepts: "auto, Mbit/s, or a rate such as 100G, up to 10T",
        purpose: "The speed of each interface, as NCCL is told it. NCCL chooses algorithms and channels by it.",
        apply: |to, text| {
            values::or_word(text, "auto", |text| values::megabits(text, 1..=MAX_SPEED_MBIT))
                .map(|mbit| to.speed_mbit = mbit.map(|mbit| mbit as u32))
        },
    },
    Setting {
        name: "NCCL_BRAID_LATENCY_US",
        default: "auto",
        accepts: "auto, microseconds, or a time such as 2ms, up to 1s",
        purpose: "The network's one-way latency, by which NCCL chooses algorithms. All ranks must agree. NCCL is \
                  told it only if NCCL_PROTO rules out LL, which it would otherwise use for large messages.",
        apply: |to, text| {
            values::or_word(text, "auto", |text| values::microseconds(text, 0..=MAX_LATENCY_US))
                .map(|micros| to.latency_us = micros.map(|micros| micros as u32))
        },
    },
];

impl Default for Settings {
    fn default() -> Self {
        let mut settings = Self {
            enable: false,
            timeout: None,
            port_range: None,
            max_flows: 0,
            checksum: true,
            encrypt: None,
            key_file: None,
            compression: Compression::Auto,
            workers: None,
            cpus: None,
            first_cpu: 0,
            placement: false,
            io: Io::Auto,
            zero_copy: ZeroCopy::Auto,
            zero_copy_min: 0,
            stats: false,
            record_dir: None,
            speed_mbit: None,
            latency_us: None,
        };
        for setting in TABLE {
            (setting.apply)(&mut settings, setting.default);
        }
        settings
    }
}

/// The settings in force, and what there is to say about how they were given.
#[derive(Debug, Default)]
pub struct Loaded {
    pub settings: Settings,
    /// Variables that changed something, with their values, in the order applied.
    pub changed: Vec<(&'static str, String)>,
    /// Variables of other transports that are set and have no effect.
    pub not_needed: Vec<&'static str>,
    /// One sentence for each value that was refused.
    pub warnings: Vec<String>,
}

impl Loaded {
    pub fn from_env() -> Self {
        Self::from_lookup(variable)
    }

    /// Braid's own variables win over the inherited ones.
    pub fn from_lookup(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let mut loaded = Self::default();
        let value =
            |name| lookup(name).map(|text| values::tidy(&text).to_owned()).filter(|text| !text.is_empty());
        for inherited in INHERITED {
            let Some(text) = value(inherited.name) else { continue };
            if inherited.apply.and_then(|apply| loaded.apply(inherited.name, apply, &text)).is_none() {
                loaded.not_needed.push(inherited.name);
            }
        }
        for &Setting { name, default, accepts, apply, .. } in TABLE {
            let Some(text) = value(name) else { continue };
            if loaded.apply(name, apply, &text).is_none() {
                // A slip of the finger must not put data in clear.
                let fallback = if name == ENCRYPT { "on" } else { default };
                if fallback != default {
                    loaded.apply(name, apply, fallback);
                }
                loaded
                    .warnings
                    .push(format!("{name}={text:?} is not valid: it accepts {accepts}; using {fallback}"));
            }
        }
        loaded
    }

    fn apply(&mut self, name: &'static str, apply: Apply, text: &str) -> Option<()> {
        let before = self.settings.clone();
        apply(&mut self.settings, text)?;
        if self.settings != before {
            self.changed.push((name, text.to_owned()));
        }
        Some(())
    }
}

/// An environment variable, without the quotes and blanks that job files leave around it.
pub fn variable(name: &str) -> Option<String> {
    let text = values::tidy(&std::env::var_os(name)?.to_string_lossy()).to_owned();
    (!text.is_empty()).then_some(text)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn load(pairs: &[(&str, &str)]) -> Loaded {
        Loaded::from_lookup(|name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
    }

    #[test]
    fn every_default_is_accepted_and_changes_nothing() {
        let loaded = load(&TABLE.iter().map(|setting| (setting.name, setting.default)).collect::<Vec<_>>());
        assert_eq!((loaded.warnings.len(), loaded.changed.len()), (0, 0));
        assert_eq!(loaded.settings.timeout, Some(Duration::from_secs(120)));
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        let loaded = load(&[
            ("NCCL_BRAID_STATS", " \"FALSE\"\r"),
            ("NCCL_BRAID_ZEROCOPY_MIN", "4 MiB"),
            ("NCCL_BRAID_TIMEOUT", "30s"),
            ("NCCL_BRAID_PORT_RANGE", "5000 - 5010"),
            ("NCCL_BRAID_CPUS", "4-6, 9"),
            ("NCCL_BRAID_IO", "EPoll"),
            ("NCCL_BRAID_WORKERS", " "),
        ]);
        let expected = Settings {
            stats: false,
            zero_copy_min: 4 << 20,
            timeout: Some(Duration::from_secs(30)),
            port_range: Some(5000..=5010),
            cpus: Some(vec![4, 5, 6, 9]),
            io: Io::Epoll,
            ..Settings::default()
        };
        assert_eq!((loaded.settings, loaded.warnings), (expected, vec![]));
    }

    #[test]
    fn paths_and_link_properties_are_read_and_listed() {
        let given = [("RECORD_DIR", "'/var/log/a b'"), ("SPEED_MBIT", " 25000"), ("LATENCY_US", "0")];
        let lookup = |name: &str| given.iter().find(|it| name.ends_with(it.0)).map(|it| it.1.to_owned());
        let loaded = Loaded::from_lookup(lookup);
        let record_dir = Some("/var/log/a b".into());
        let expected =
            Settings { record_dir, speed_mbit: Some(25_000), latency_us: Some(0), ..Settings::default() };
        assert_eq!(loaded.settings, expected);
        assert_eq!(loaded.changed.len(), 3);
    }

    #[test]
    fn a_bad_value_warns_and_keeps_the_default() {
        for pair in [
            ("NCCL_BRAID_MAX_FLOWS", "65"),
            ("NCCL_BRAID_TIMEOUT", "-1"),
            ("NCCL_BRAID_PORT_RANGE", "9-3"),
            ("NCCL_BRAID_CPUS", "0-99999999999"),
            ("NCCL_BRAID_ZEROCOPY_MIN", "99999999999999G"),
            ("NCCL_BRAID_ENABLE", "maybe"),
        ] {
            let loaded = load(&[pair]);
            assert_eq!(loaded.settings, Settings::default());
            assert!(loaded.warnings[0].contains(pair.0) && loaded.warnings[0].contains("accepts"));
        }
    }

    #[test]
    fn a_bad_value_never_turns_encryption_off() {
        let loaded = load(&[(ENCRYPT, "required")]);
        assert!(loaded.settings.encrypt == Some(true) && loaded.warnings[0].ends_with("using on"));
    }

    #[test]
    fn inherited_variables_are_honoured_or_named() {
        let loaded = load(&[
            ("NCCL_FAST_SOCKET_ENABLE", "0"),
            ("NCCL_SOCKET_NTHREADS", "4"),
            ("NCCL_QUEUE_SKIP", "8"),
        ]);
        assert_eq!(loaded.settings, Settings { enable: false, first_cpu: 8, ..Settings::default() });
        assert_eq!(loaded.not_needed, ["NCCL_SOCKET_NTHREADS"]);
        assert!(load(&[("NCCL_FAST_SOCKET_ENABLE", "0"), ("NCCL_BRAID_ENABLE", "1")]).settings.enable);
    }
}
