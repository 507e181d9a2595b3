//! Draws the results of `compare` as an SVG bar chart. There is one panel for each workload that
//! the other systems ran too, and each panel has its own scale from zero. Lengths are in pixels.
//!
//! The SVG is returned as text, and the caller writes the file. A system that acknowledges before
//! it fsyncs gets a lighter bar and a remark, since it promises less than the others.

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::results::Results;
use super::work::{Timing, Work};
use crate::base::report::rounded;
use crate::systems::System;

const WIDTH: u32 = 760;
const PANEL_HEIGHT: u32 = 140;
const ROW_HEIGHT: i32 = 24;
/// The width of the labels to the left of the bars.
const BARS_START: i32 = 200;
const LONGEST_BAR: f64 = 460.0;
/// The colour of Tidepost.
const OURS: RGBColor = RGBColor(0x1f, 0x6f, 0xb2);
/// The colour of another system that fsyncs before it acknowledges.
const SYNCED: RGBColor = RGBColor(0x6b, 0x72, 0x7a);
/// The colour of a system that acknowledges before it fsyncs.
const UNSYNCED: RGBColor = RGBColor(0xc9, 0xcd, 0xd2);

/// Returns the text of the SVG file.
pub(super) fn draw(results: &Results) -> String {
    // A workload with `beside` is one that only Tidepost runs, so it would have a single bar.
    let works: Vec<_> = results.works().filter(|work| work.beside.is_none()).collect();
    let mut svg = String::new();
    {
        let page =
            SVGBackend::with_string(&mut svg, (WIDTH, PANEL_HEIGHT * works.len().max(1) as u32))
                .into_drawing_area();
        page.fill(&WHITE).unwrap();
        for (area, work) in page.split_evenly((works.len().max(1), 1)).iter().zip(works) {
            panel(area, work, results);
        }
        page.present().unwrap();
    }
    svg
}

/// Draws one workload, with a bar for each system.
fn panel(area: &DrawingArea<SVGBackend<'_>, Shift>, work: &Work, results: &Results) {
    let write = |text: &str, size, side, at| {
        let style = TextStyle::from(("sans-serif", size)).pos(Pos::new(side, VPos::Center));
        area.draw_text(text, &style, at).unwrap();
    };
    let is_latency = work.timing == Timing::Latency;
    let unit =
        if is_latency { "median µs until readable; less is better" } else { "records a second" };
    write(&format!("{} ({unit})", work.name), 19, HPos::Left, (10, 20));
    let values = System::PAIRS.map(|system| {
        results
            .of(work, system)
            .map(|figure| if is_latency { figure.latency_us()[0] } else { figure.per_s() })
    });
    let most = values.iter().flatten().copied().fold(0.0, f64::max);
    // The bars begin in row 2, below the panel's title.
    for (row, (system, value)) in (2..).zip(System::PAIRS.into_iter().zip(values)) {
        let (colour, remark) = match system {
            System::Tidepost => (OURS, ""),
            System::Nats => (UNSYNCED, " (no sync)"),
            System::NatsAlways | System::Rabbitmq | System::Electric => (SYNCED, ""),
        };
        let middle = row * ROW_HEIGHT;
        let end =
            BARS_START + value.map_or(0.0, |value| (value / most * LONGEST_BAR).ceil()) as i32;
        write(&format!("{}{remark}", system.name()), 17, HPos::Right, (BARS_START - 8, middle));
        area.draw(&Rectangle::new([(BARS_START, middle - 9), (end, middle + 9)], colour.filled()))
            .unwrap();
        let absent = if results.is_missing(system) { "missing" } else { "not run" };
        write(&value.map_or(absent.into(), rounded), 17, HPos::Left, (end + 6, middle));
    }
}
