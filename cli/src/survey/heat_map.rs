//! The rates as an SVG matrix: a row for each sender, and a column for each receiver.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::findings::best;
use super::probe::Path;
use super::site::Site;

/// Cells shrink to keep the matrix within this, but stay visible.
const SIDE: usize = 960;
const CELL_SIDES: (usize, usize) = (2, 60);
/// A smaller cell has no room for its number, or for a label of its own.
const LEGIBLE_CELL: i32 = 40;
const LEFT: i32 = 260;
const TOP: i32 = 80;
const LONGEST_NAME: usize = 28;
/// The ends of a scale that survives colour blindness.
const SLOW: [f64; 3] = [213.0, 94.0, 0.0];
const FAST: [f64; 3] = [190.0, 225.0, 245.0];

pub fn draw(sites: &[Site], hosts: &[usize], paths: &[Path]) -> Result<String> {
    let cell = (SIDE / hosts.len()).clamp(CELL_SIDES.0, CELL_SIDES.1) as i32;
    let rates = best(paths, |path| (path.from, path.to));
    let (fastest, side) = (rates.values().copied().fold(1.0, f64::max), cell * hosts.len() as i32);
    let place = |rank: usize| cell * hosts.partition_point(|&host| host < rank) as i32;
    let style = |across| TextStyle::from(("sans-serif", 14)).pos(Pos::new(across, VPos::Center));
    let mut svg = String::new();
    {
        let size = ((LEFT + side + 20).max(720) as u32, (TOP + side + 20) as u32);
        let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        area.fill(&WHITE)?;
        area.draw_text(
            "Mbit/s from the host of each row to the rank of each column",
            &style(HPos::Left),
            (10, 16),
        )?;
        let legend =
            format!("Blue is {fastest:.0} and orange 0. Black cannot connect, and white was not measured.");
        area.draw_text(&legend, &style(HPos::Left), (10, 36))?;
        for path in paths {
            let (x, y, rate) =
                (LEFT + place(path.to), TOP + place(path.from), rates.get(&(path.from, path.to)));
            let mix = |rate: f64, at: usize| (SLOW[at] + (FAST[at] - SLOW[at]) * rate / fastest) as u8;
            let colour = rate.map_or(BLACK, |&rate| RGBColor(mix(rate, 0), mix(rate, 1), mix(rate, 2)));
            area.draw(&Rectangle::new([(x, y), (x + cell, y + cell)], colour.filled()))?;
            if let Some(rate) = rate.filter(|_| cell >= LEGIBLE_CELL) {
                area.draw_text(&format!("{rate:.0}"), &style(HPos::Center), (x + cell / 2, y + cell / 2))?;
            }
        }
        for &rank in hosts.iter().step_by((LEGIBLE_CELL as usize).div_ceil(cell as usize)) {
            let (middle, name) = (place(rank) + cell / 2, sites[rank].host.chars().take(LONGEST_NAME));
            area.draw_text(
                &format!("{}  {rank}", String::from_iter(name)),
                &style(HPos::Right),
                (LEFT - 8, TOP + middle),
            )?;
            area.draw_text(&rank.to_string(), &style(HPos::Center), (LEFT + middle, TOP - 12))?;
        }
        area.present()?;
    }
    Ok(svg)
}
