//! Parsers for the kinds of value that settings take.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The size of the C library's CPU sets.
pub(super) const MAX_CPU: usize = 1023;

pub(super) fn tidy(text: &str) -> &str {
    text.trim().trim_matches(['"', '\'']).trim()
}

pub(super) fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Option<T> {
    choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|&(_, value)| value)
}

pub(super) fn switch(text: &str) -> Option<bool> {
    let on = choice(text, &["1", "on", "true", "yes"].map(|word| (word, true)));
    on.or_else(|| choice(text, &["0", "off", "false", "no"].map(|word| (word, false))))
}

/// `Some(None)` for off. A word for on names no folder. No shell has seen a value in nccl.conf or in a
/// pod's spec, so `~/` is expanded here, and another user's home or a variable is refused.
pub(super) fn folder(text: &str) -> Option<Option<PathBuf>> {
    match switch(text) {
        Some(on) => (!on).then_some(None),
        None if text.contains(char::is_control) => None,
        None => match Path::new(text).strip_prefix("~") {
            Ok(rest) => Some(Some(std::env::home_dir()?.join(rest))),
            Err(_) => (!text.starts_with(['~', '$'])).then(|| Some(text.into())),
        },
    }
}

/// `Some(None)` for `word`, which stands for no value.
pub(super) fn or_word<T>(text: &str, word: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Option<T>> {
    if text.eq_ignore_ascii_case(word) { Some(None) } else { parse(text).map(Some) }
}

pub(super) fn number(text: &str, allowed: RangeInclusive<usize>) -> Option<usize> {
    text.trim().parse().ok().filter(|number| allowed.contains(number))
}

/// A number and its unit, as in `1.5 h`. The unit is in lower case, and may be empty.
fn quantity(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, unit.trim().to_ascii_lowercase()))
}

/// A time such as `90s`, `5m`, `1.5h` or `1h30m`. A bare number counts in `bare_unit`.
fn time(text: &str, bare_unit: Duration) -> Option<Duration> {
    let (mut rest, mut seconds) = (text.trim(), 0.0);
    if let Some((number, unit)) = quantity(rest)
        && unit.is_empty()
    {
        return Duration::try_from_secs_f64(number * bare_unit.as_secs_f64()).ok();
    }
    loop {
        let unit_at = rest.find(char::is_alphabetic)?;
        let end = rest[unit_at..].find(|c: char| c.is_ascii_digit()).map_or(rest.len(), |at| unit_at + at);
        let (number, unit) = quantity(&rest[..end])?;
        seconds += number
            * match unit.as_str() {
                "us" | "µs" | "μs" | "usec" => 1e-6,
                "ms" | "msec" => 1e-3,
                "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
                "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
                "h" | "hr" | "hour" | "hours" => 3600.0,
                "d" | "day" | "days" => 86_400.0,
                "w" | "week" | "weeks" => 604_800.0,
                _ => return None,
            };
        rest = &rest[end..];
        if rest.is_empty() {
            return Duration::try_from_secs_f64(seconds).ok();
        }
    }
}

/// A time with its unit, or in seconds.
pub fn duration(text: &str) -> Option<Duration> {
    time(text, Duration::from_secs(1)).filter(|time| time.as_secs() <= u32::MAX.into())
}

/// The same in whole seconds, rounded up so that a short limit does not become none.
pub(super) fn seconds(text: &str) -> Option<Duration> {
    duration(text).map(|time| Duration::from_secs(time.as_secs_f64().ceil() as u64))
}

/// A time with its unit, or in microseconds.
pub(super) fn microseconds(text: &str, allowed: RangeInclusive<usize>) -> Option<usize> {
    let micros = time(text, Duration::from_micros(1))?.as_secs_f64() * 1e6;
    Some(micros.round() as usize).filter(|micros| allowed.contains(micros))
}

/// A rate such as `100G`, `2.5 Gbit/s` or `100GbE`, or in Mbit/s.
pub(super) fn megabits(text: &str, allowed: RangeInclusive<usize>) -> Option<usize> {
    let (number, unit) = quantity(text)?;
    let (prefix, rest) = if unit.is_empty() { ("m", "") } else { unit.split_at_checked(1)? };
    let factor = choice(prefix, &[("m", 1.0), ("g", 1e3), ("t", 1e6)])?;
    // GB/s would be eight times as much, and GBps may mean either.
    let is_bytes = text.contains("B/") || text.contains("Bp") || text.trim_end().ends_with('B');
    let is_bits =
        ["", "b", "be", "bit", "bits", "bps", "b/s", "bit/s", "bits/s"].contains(&rest) && !is_bytes;
    Some((number * factor).round() as usize).filter(|mbit| is_bits && allowed.contains(mbit))
}

pub(super) fn size(text: &str) -> Option<usize> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim().to_ascii_lowercase();
    let shift = choice(
        unit.trim_end_matches('b').trim_end_matches('i'),
        &[("", 0), ("k", 10), ("m", 20), ("g", 30)],
    )?;
    digits.parse::<usize>().ok()?.checked_mul(1 << shift)
}

fn range(text: &str, allowed: RangeInclusive<usize>) -> Option<RangeInclusive<usize>> {
    let (low, high) = text.split_once(['-', ':']).unwrap_or((text, text));
    Some(number(low, allowed.clone())?..=number(high, allowed)?).filter(|range| !range.is_empty())
}

pub(super) fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    range(text, 1..=u16::MAX.into()).map(|ports| *ports.start() as u16..=*ports.end() as u16)
}

/// Reads a list in the kernel's form, such as `0-3,8`, into ascending CPU numbers.
pub fn cpu_list(text: &str) -> Option<Vec<usize>> {
    let ranges = text.split(',').map(|part| range(part, 0..=MAX_CPU)).collect::<Option<Vec<_>>>()?;
    Some((0..=MAX_CPU).filter(|cpu| ranges.iter().any(|range| range.contains(cpu))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_never_named_for_what_a_shell_would_expand() {
        assert_eq!(folder("~/records"), Some(std::env::home_dir().map(|home| home.join("records"))));
        assert_eq!(["~other/records", "$HOME/records", "${HOME}"].map(folder), [None, None, None]);
    }

    #[test]
    fn times_and_rates_are_read_with_their_units() {
        let times = ["300", "300s", "5m", "5 Min", "4m 60s", "299.5", "300000ms"];
        assert_eq!(times.map(seconds), [Some(Duration::from_secs(300)); 7]);
        assert_eq!(["", "m", "5x", "-1", "1m30", "1e3", "5µ", "99999999999d"].map(seconds), [None; 8]);
        assert_eq!(
            ["1500", "1500us", "1500 µs", "1.5ms"].map(|it| microseconds(it, 0..=9999)),
            [Some(1500); 4]
        );
        let rate = |text| megabits(text, 1..=1_000_000);
        let rates = ["100000", "100G", "100g", "100 Gbit/s", "100Gbps", "100GbE", "0.1T", "100000Mb/s"];
        assert_eq!(rates.map(rate), [Some(100_000); 8]);
        assert_eq!(["", "G", "0", "2T", "100K", "12GB/s", "12GB", "1é"].map(rate), [None; 8]);
    }
}
