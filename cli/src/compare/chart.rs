//! The comparison as SVG: curves over size, or bars where there is only one size. Marks are
//! medians, and whiskers span the runs.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::results::{Group, Line, Results, Spread};
use crate::size;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const WIDTH: u32 = 900;
const CURVES_HEIGHT: u32 = 356;
const BAR_HEIGHT: u32 = 30;
/// The margins and the horizontal axis.
const FRAME_HEIGHT: u32 = 76;
const TITLE_ROW: u32 = 24;
const LEGEND_ROW: u32 = 22;
const FONT: (&str, u32) = ("sans-serif", 16);
const TITLE_FONT: (&str, u32) = ("sans-serif", 18);
/// An upper estimate, since the viewer picks the font.
const CHARACTER_WIDTH: u32 = 8;
const TITLE_CHARACTER_WIDTH: u32 = 10;
const MAX_SIZE_LABELS: f64 = 10.0;
const GRID: RGBColor = RGBColor(228, 228, 228);
/// Okabe and Ito's colours, which stay apart under colour blindness.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(90, 90, 90),
];

fn colour(transport: usize) -> RGBColor {
    COLOURS[transport % COLOURS.len()]
}

/// Breaks a title into rows that fit, after a comma or a semicolon where it can.
fn title_rows(title: &str) -> Vec<String> {
    let room = (WIDTH / TITLE_CHARACTER_WIDTH) as usize;
    let mut rows: Vec<String> = Vec::new();
    for part in title.split_inclusive([',', ';']) {
        match rows.last_mut().filter(|row| row.chars().count() + part.chars().count() <= room) {
            Some(row) => *row += part,
            None => rows.extend(textwrap::wrap(part.trim_start(), room).into_iter().map(String::from)),
        }
    }
    rows
}

pub fn draw(results: &Results) -> Result<String> {
    let transports = results.transports.len() as u32;
    let plot_height = |group: &Group| match group.points.len() {
        1 => FRAME_HEIGHT + BAR_HEIGHT * transports,
        _ => CURVES_HEIGHT.max(FRAME_HEIGHT + LEGEND_ROW * transports),
    };
    let title_height = |group: &Group| TITLE_ROW * title_rows(&group.title).len() as u32;
    let height = |group: &Group| title_height(group) + plot_height(group);
    let longest_name = results.transports.iter().map(|name| name.chars().count() as u32).max().unwrap_or(0);
    let names_width = (longest_name * CHARACTER_WIDTH + 40).min(WIDTH / 2);
    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, (WIDTH, results.groups.iter().map(height).sum()))
            .into_drawing_area();
        canvas.fill(&WHITE)?;
        let mut rest = canvas.clone();
        for group in &results.groups {
            let (panel, below) = rest.split_vertically(height(group));
            rest = below;
            let (heading, panel) = panel.split_vertically(title_height(group));
            let centred = TextStyle::from(TITLE_FONT).pos(Pos::new(HPos::Center, VPos::Bottom));
            for (number, row) in (1..).zip(title_rows(&group.title)) {
                heading.draw_text(&row, &centred, (WIDTH as i32 / 2, number * TITLE_ROW as i32))?;
            }
            let lines = results.lines(group);
            let unit = if group.is_training() { "training steps a second" } else { "bus bandwidth (GB/s)" };
            if let (1, Some(first)) = (group.points.len(), lines.first()) {
                let at = first.size.map(|bytes| format!(" at {}", size::exact(bytes))).unwrap_or_default();
                bars(&panel, &lines, &format!("{unit}{at}"), names_width)?;
            } else {
                let (plot, side) = panel.split_horizontally(WIDTH - names_width);
                curves(&plot, &lines, unit)?;
                legend(&side, &results.transports)?;
            }
        }
        canvas.present()?;
    }
    Ok(svg)
}

/// The top of an axis, which is never zero.
fn fastest(lines: &[Line]) -> f64 {
    lines.iter().map(|line| line.speed.most).fold(1e-3, f64::max)
}

fn bars(area: &Area, lines: &[Line], unit: &str, names_width: u32) -> Result<()> {
    /// Room for the figure beside the longest bar.
    const HEADROOM: f64 = 1.15;
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .margin_left(names_width)
        .x_label_area_size(46)
        .build_cartesian_2d(0.0..fastest(lines) * HEADROOM, 0.0..lines.len() as f64)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .x_desc(unit)
        .label_style(FONT)
        .draw()?;
    let label = |side| TextStyle::from(FONT).pos(Pos::new(side, VPos::Center));
    for (row, line) in lines.iter().rev().enumerate() {
        let (middle, Spread { median, least, most }) = (row as f64 + 0.5, line.speed);
        let plot = chart.plotting_area();
        plot.draw(&Rectangle::new(
            [(0.0, middle - 0.35), (median, middle + 0.35)],
            colour(line.index).filled(),
        ))?;
        plot.draw(&PathElement::new([(least, middle), (most, middle)], BLACK))?;
        plot.draw(
            &(EmptyElement::at((0.0, middle))
                + Text::new(line.transport.to_owned(), (-8, 0), label(HPos::Right))),
        )?;
        plot.draw(
            &(EmptyElement::at((most, middle))
                + Text::new(format!("{median:.3}"), (8, 0), label(HPos::Left))),
        )?;
    }
    Ok(())
}

fn curves(area: &Area, lines: &[Line], unit: &str) -> Result<()> {
    let position = |line: &Line| (line.size.unwrap_or(1) as f64).log2();
    let (left, right) =
        lines.iter().map(position).fold((f64::MAX, 0.0_f64), |(a, b), x| (a.min(x), b.max(x)));
    let (left, right) = (left.floor(), right.ceil());
    let ticks = (left as u32..=right as u32).step_by(((right - left) / MAX_SIZE_LABELS) as usize + 1);
    let top = fastest(lines) * 1.05;
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .margin_right(24)
        .x_label_area_size(46)
        .y_label_area_size(66)
        .build_cartesian_2d(left..right, 0.0..top)?;
    // Sizes are labelled at powers of two, which the library's own ticks would miss.
    let mut mesh = chart.configure_mesh();
    mesh.x_labels(0)
        .max_light_lines(0)
        .bold_line_style(GRID)
        .x_desc("size (bytes)")
        .y_desc(unit)
        .label_style(FONT)
        .draw()?;
    for power in ticks {
        let (x, below) = (f64::from(power), TextStyle::from(FONT).pos(Pos::new(HPos::Center, VPos::Top)));
        let label = Text::new(size::exact(2_usize.saturating_pow(power)), (0, 8), below);
        chart.plotting_area().draw(&PathElement::new([(x, 0.0), (x, top)], GRID))?;
        chart.plotting_area().draw(&(EmptyElement::at((x, 0.0)) + label))?;
    }
    for transport in (0..=lines.iter().map(|line| line.index).max().unwrap_or(0)).rev() {
        let (own, colour) = (lines.iter().filter(|line| line.index == transport), colour(transport));
        let median = |line: &Line| (position(line), line.speed.median);
        let whisker = |line: &Line| [(position(line), line.speed.least), (position(line), line.speed.most)];
        chart.draw_series(
            LineSeries::new(own.clone().map(median), colour.filled().stroke_width(2)).point_size(3),
        )?;
        chart.draw_series(own.map(|line| PathElement::new(whisker(line), colour)))?;
    }
    Ok(())
}

fn legend(area: &Area, transports: &[String]) -> Result<()> {
    for (index, name) in transports.iter().enumerate() {
        let y = (index as i32 + 1) * LEGEND_ROW as i32;
        area.draw(&Rectangle::new([(0, y - 2), (16, y + 2)], colour(index).filled()))?;
        area.draw(&Text::new(
            name.as_str(),
            (22, y),
            TextStyle::from(FONT).pos(Pos::new(HPos::Left, VPos::Center)),
        ))?;
    }
    Ok(())
}
