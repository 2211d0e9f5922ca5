//! The sentence that ends a table: how long the work takes on each transport that matters.

use super::results::Line;
use crate::size;

const STOCK: &str = "socket";

fn is_socket(line: &Line) -> bool {
    line.transport.to_lowercase().starts_with(STOCK)
}

fn name(line: &Line) -> String {
    match line.transport.to_lowercase().as_str() {
        "braid" => "Braid".into(),
        STOCK => "Socket as shipped".into(),
        _ => line.transport.into(),
    }
}

/// Three digits at most, which is more than runs repeat to.
fn figure(value: f64) -> String {
    let decimals = [20.0, 2.0].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

fn fastest<'a>(lines: impl Iterator<Item = &'a Line<'a>>) -> Option<&'a Line<'a>> {
    lines.min_by(|a, b| a.time_us.median.total_cmp(&b.time_us.median))
}

/// It is of the largest size at which the transport `subject` has a rival.
pub fn conclude(lines: &[Line], subject: usize) -> Option<String> {
    let (ours, point) = lines
        .chunk_by(|a, b| a.size == b.size)
        .rev()
        .filter(|point| point.len() > 1)
        .find_map(|point| Some((point.iter().find(|line| line.index == subject)?, point)))?;
    let units = [("s", 1e6), ("ms", 1e3)];
    let (unit, micros) = units.into_iter().find(|unit| ours.time_us.median >= unit.1).unwrap_or(("us", 1.0));
    let time = |line: &Line| figure(line.time_us.median / micros);

    let rivals = || point.iter().filter(|line| line.index != subject);
    let stock = rivals().find(|line| line.transport.eq_ignore_ascii_case(STOCK));
    let best_socket = fastest(rivals().filter(|line| is_socket(line)));
    let tuned = best_socket.filter(|best| stock.is_none_or(|stock| stock.index != best.index));
    let other = fastest(rivals().filter(|line| !is_socket(line)));

    let on = |line: &Line| format!("{} on {}", time(line), name(line));
    let mut clauses = vec![format!("{} {unit} on {}", time(ours), name(ours))];
    clauses.extend(stock.map(|stock| {
        let is_unbeaten = tuned.is_none() && rivals().filter(|line| is_socket(line)).count() > 1;
        on(stock) + if is_unbeaten { " (no tuning beats it)" } else { "" }
    }));
    clauses.extend(tuned.map(|tuned| match stock {
        Some(_) => format!("{} at its best ({})", time(tuned), tuned.transport),
        None => on(tuned),
    }));
    clauses.extend(other.map(on));
    let last = clauses.pop()?;

    let named: Vec<_> = [stock, tuned, other].into_iter().flatten().collect();
    let overlaps =
        |line: &&&Line| line.time_us.least <= ours.time_us.most && ours.time_us.least <= line.time_us.most;
    let alike: Vec<_> = named.iter().filter(overlaps).map(|line| name(line)).collect();
    let doubt = if !alike.is_empty() {
        format!("; the runs cannot tell {} from {}", name(ours), alike.join(" or "))
    } else if ours.runs.len() == 1 || named.iter().any(|line| line.runs.len() == 1) {
        "; a single run cannot tell that from noise".into()
    } else {
        String::new()
    };
    let work = ours.size.map_or("Your step".into(), |bytes| format!("At {} it", size::exact(bytes)));
    Some(format!("{work} takes {} and {last}{doubt}.", clauses.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::super::results::{Results, Sample};
    use super::*;

    fn sentence(size: Option<usize>, runs: &[(&str, &[f64])]) -> Option<String> {
        let mut results = Results::new(runs.iter().map(|(name, _)| name.to_string()).collect());
        for (transport, (_, times)) in runs.iter().enumerate() {
            for ms in *times {
                results.add("t", size, transport, Sample { time_us: ms * 1e3, ..Sample::default() });
            }
        }
        conclude(&results.all_lines(), 0)
    }

    #[test]
    fn it_names_stock_socket_and_its_best_tuning() {
        let runs: [(_, &[f64]); 4] = [
            ("braid", &[60.0, 62.0]),
            ("socket", &[90.0, 92.0]),
            ("socket-4x1", &[88.0, 89.0]),
            ("socket-1x16", &[83.0, 85.0]),
        ];
        assert_eq!(
            sentence(None, &runs).unwrap(),
            "Your step takes 61 ms on Braid, 91 on Socket as shipped and 84 at its best (socket-1x16)."
        );
        assert_eq!(sentence(None, &runs[..1]), None);
    }

    #[test]
    fn it_says_when_the_runs_cannot_tell() {
        assert_eq!(
            sentence(
                Some(16 << 20),
                &[("braid", &[5.0, 7.0]), ("socket", &[6.9, 7.1]), ("socket-2x8", &[9.0])]
            )
            .unwrap(),
            "At 16M it takes 6.0 ms on Braid and 7.0 on Socket as shipped (no tuning beats it); \
             the runs cannot tell Braid from Socket as shipped."
        );
        assert_eq!(
            sentence(Some(8), &[("new", &[0.025]), ("old", &[0.05, 0.06])]).unwrap(),
            "At 8 it takes 25 us on new and 55 on old; a single run cannot tell that from noise."
        );
    }
}
