//! Draws the samples of the `window` benchmark as an SVG file: the link's speed, the sender's
//! window and the ack delay, as three charts over one time axis. `docs/links.md` shows the result.
//!
//! The window is the most bytes that a server may have sent to its peer and not yet had
//! acknowledged, and the ack delay is how long an acknowledgement takes. `link.rs` takes the
//! samples, and this file only writes the picture.

use std::path::Path;

use plotters::prelude::*;

use crate::link::Sample;

/// Picks the value of one chart from a sample.
type Measure = fn(&Sample) -> f64;

/// The title and the value of each chart, from top to bottom.
const CHARTS: [(&str, Measure); 3] = [
    ("Link speed (Mbit/s)", |sample| sample.link_mbit_per_s),
    ("Window (KiB)", |sample| sample.window_kib),
    ("Ack delay (ms); the round trip is 100", |sample| sample.ack_delay_ms),
];
const INK: RGBColor = RGBColor(0x1f, 0x6f, 0xb2);
const GRID: RGBColor = RGBColor(0xe4, 0xe4, 0xe4);

/// Writes the charts to the file `svg`. `samples` must be in the order of time, and not empty.
pub(crate) fn draw(samples: &[Sample], svg: &Path) {
    let page = SVGBackend::new(svg, (760, 600)).into_drawing_area();
    page.fill(&WHITE).unwrap();
    let end = samples.last().expect("the run has samples").seconds;
    for (area, (title, measure)) in page.split_evenly((CHARTS.len(), 1)).iter().zip(CHARTS) {
        let top = samples.iter().map(measure).fold(0.0, f64::max) * 1.1;
        let mut builder = ChartBuilder::on(area);
        builder
            .caption(title, ("sans-serif", 18))
            .margin(8)
            .x_label_area_size(22)
            .y_label_area_size(44);
        let mut chart = builder.build_cartesian_2d(0.0..end, 0.0..top).unwrap();
        let seconds = |x: &f64| format!("{x:.0} s");
        let whole = |y: &f64| format!("{y:.0}");
        let mut mesh = chart.configure_mesh();
        mesh.x_label_formatter(&seconds)
            .y_label_formatter(&whole)
            .y_labels(5)
            .label_style(("sans-serif", 14));
        mesh.max_light_lines(0).bold_line_style(GRID).draw().unwrap();
        chart
            .draw_series(LineSeries::new(
                samples.iter().map(|sample| (sample.seconds, measure(sample))),
                INK.stroke_width(2),
            ))
            .unwrap();
    }
    page.present().unwrap();
}
