//! Rate limits in a host's own kernel, for an interface and for each connection on it.
//!
//! New connections take numbered HTB classes in turn, dialled ones from the lower half and accepted
//! ones from the upper. The number is also the connection's conntrack mark.

use std::ops::RangeInclusive;

use anyhow::Result;

use super::host::Host;

#[derive(Clone, Copy)]
pub struct Shaper<'a> {
    pub interface: &'a str,
    pub link_mbit: u32,
    /// What a rested link may send at once.
    pub burst_kib: u32,
    pub classes: u32,
    /// The share of arriving packets to drop.
    pub loss_ppm: u32,
    /// Connections on this port are left alone, and take no class.
    pub spared_port: Option<u16>,
}

impl Shaper<'_> {
    /// The name of a class in `tc` and `nft`. 1:1 is the link.
    pub fn class_id(class: u32) -> String {
        format!("1:{:x}", class + 1)
    }

    pub fn all_classes(self) -> RangeInclusive<u32> {
        1..=self.classes
    }

    pub fn install(self, host: &Host, mbit_of_class: impl Fn(u32) -> u32) -> Result<()> {
        let Self { interface, link_mbit, burst_kib, classes, loss_ppm, spared_port } = self;
        host.tc(&format!(
            "qdisc add dev {interface} root handle 1: htb\n\
             class add dev {interface} parent 1: classid 1:1 htb rate {link_mbit}mbit \
             burst {burst_kib}k cburst {burst_kib}k quantum 65536"
        ))?;
        self.set_rates(host, self.all_classes().map(|class| (class, mbit_of_class(class))))?;

        let map: Vec<_> =
            self.all_classes().map(|class| format!("{class}: {}", Self::class_id(class))).collect();
        let (map, half, upper) = (map.join(", "), classes / 2, classes / 2 + 1);
        let spared = spared_port.map(|port| format!("tcp sport {port} accept\ntcp dport {port} accept"));
        let spared = format!("meta l4proto != tcp accept\n{}", spared.unwrap_or_default());
        host.nft(&format!(
            "table inet shaper_{interface} {{
                set silent {{ type mark; }}
                chain leaving {{
                    type filter hook output priority 0;
                    oifname != {interface} accept
                    {spared}
                    ct mark 0 ct mark set numgen inc mod {half} offset 1
                    meta priority set ct mark map {{ {map} }}
                }}
                chain arriving {{
                    type filter hook input priority 0;
                    iifname != {interface} accept
                    {spared}
                    ct mark 0 ct mark set numgen inc mod {half} offset {upper}
                    ct mark @silent drop
                    numgen random mod 1000000 < {loss_ppm} drop
                }}
            }}"
        ))
    }

    /// Adds or changes classes, each given with its rate in Mbit/s.
    pub fn set_rates(self, host: &Host, rates: impl IntoIterator<Item = (u32, u32)>) -> Result<()> {
        let line = |(class, mbit)| {
            format!(
                "class replace dev {} parent 1:1 classid {} htb rate 100kbit ceil {mbit}mbit \
                 burst 2k cburst 96k quantum 65536\n",
                self.interface,
                Self::class_id(class)
            )
        };
        host.tc(&rates.into_iter().map(line).collect::<String>())
    }

    /// Drops all that arrives on the connections of these classes, present and future.
    pub fn silence(self, host: &Host, classes: impl Iterator<Item = u32>) -> Result<()> {
        let marks: Vec<_> = classes.map(|class| class.to_string()).collect();
        host.nft(&format!("add element inet shaper_{} silent {{ {} }}", self.interface, marks.join(", ")))
    }
}
