//! Parsers for the kinds of value that settings take.

use std::ops::RangeInclusive;
use std::path::PathBuf;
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

/// `Some(None)` for off. A word for on names no folder.
pub(super) fn folder(text: &str) -> Option<Option<PathBuf>> {
    match switch(text) {
        Some(on) => (!on).then_some(None),
        None => (!text.contains(char::is_control)).then(|| Some(text.into())),
    }
}

/// `Some(None)` for `word`, which stands for no value.
pub(super) fn or_word<T>(text: &str, word: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Option<T>> {
    if text.eq_ignore_ascii_case(word) { Some(None) } else { parse(text).map(Some) }
}

pub(super) fn number(text: &str, allowed: RangeInclusive<usize>) -> Option<usize> {
    text.trim().parse().ok().filter(|number| allowed.contains(number))
}

pub(super) fn seconds(text: &str) -> Option<Duration> {
    number(text.strip_suffix(['s', 'S']).unwrap_or(text), 0..=u32::MAX as usize)
        .map(|n| Duration::from_secs(n as u64))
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
