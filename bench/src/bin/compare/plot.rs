//! Draws figures against size as SVG, in panels side by side that share logarithmic axes.

use std::fmt::{self, Write};

use petasos_bench::summary::size;

/// Colours that stay apart for the colour-blind.
pub const BLUE: &str = "#0072b2";
pub const ORANGE: &str = "#d55e00";

const PANEL_WIDTH: f64 = 400.0;
const HEIGHT: f64 = 340.0;
/// The edges of the area that a panel draws in.
const LEFT: f64 = 60.0;
const RIGHT: f64 = 376.0;
const TOP: f64 = 52.0;
const BOTTOM: f64 = 278.0;

pub struct Panel {
    pub title: &'static str,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub label: String,
    pub colour: &'static str,
    pub dashed: bool,
    pub points: Vec<(u64, f64)>,
}

impl Line {
    fn stroke(&self) -> String {
        let dashes = if self.dashed { "5 4" } else { "none" };
        format!(
            r#"fill="none" stroke="{}" stroke-width="2" stroke-dasharray="{dashes}""#,
            self.colour
        )
    }
}

/// Maps a range of whole exponents to a range of pixels.
struct Axis {
    exponents: (i32, i32),
    pixels: (f64, f64),
}

impl Axis {
    fn covering(exponents: impl Iterator<Item = f64> + Clone, pixels: (f64, f64)) -> Self {
        let least = exponents.clone().reduce(f64::min).unwrap_or(0.0).floor() as i32;
        let most = exponents.reduce(f64::max).unwrap_or(0.0).ceil() as i32;
        Self { exponents: (least, most.max(least + 1)), pixels }
    }

    fn place(&self, exponent: f64) -> f64 {
        let ((least, most), (start, end)) = (self.exponents, self.pixels);
        (start + (end - start) * (exponent - f64::from(least)) / f64::from(most - least)).round()
    }

    fn ticks(&self, step: usize) -> impl Iterator<Item = (i32, f64)> {
        (self.exponents.0..=self.exponents.1).step_by(step).map(|it| (it, self.place(it.into())))
    }
}

pub fn draw(title: &str, panels: &[Panel]) -> Result<String, fmt::Error> {
    let points = panels.iter().flat_map(|panel| &panel.lines).flat_map(|line| &line.points);
    let across = Axis::covering(points.clone().map(|it| (it.0 as f64).log2()), (LEFT, RIGHT));
    let up = Axis::covering(points.map(|it| it.1.log10()), (BOTTOM, TOP));
    let width = PANEL_WIDTH * panels.len() as f64;
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{HEIGHT}" viewBox="0 0 {width} {HEIGHT}" font-family="sans-serif" font-size="12">
<rect width="{width}" height="{HEIGHT}" fill="white"/>
<text x="{LEFT}" y="20" font-size="14" font-weight="bold">{title}</text>
"#
    );
    for (index, panel) in panels.iter().enumerate() {
        writeln!(svg, r#"<g transform="translate({} 0)">"#, PANEL_WIDTH * index as f64)?;
        text(&mut svg, (LEFT, TOP - 8.0), "start", panel.title)?;
        grid(&mut svg, &across, &up)?;
        panel.lines.iter().try_for_each(|line| curve(&mut svg, line, &across, &up))?;
        writeln!(svg, "</g>")?;
    }
    let legend = panels.iter().map(|panel| &panel.lines).max_by_key(|lines| lines.len());
    for (index, line) in legend.into_iter().flatten().enumerate() {
        let (x, y) = (LEFT + 150.0 * index as f64, HEIGHT - 18.0);
        writeln!(svg, r#"<path d="M{x} {y}h23" {}/>"#, line.stroke())?;
        text(&mut svg, (x + 30.0, y + 4.0), "start", &line.label)?;
    }
    Ok(svg + "</svg>\n")
}

fn grid(svg: &mut String, across: &Axis, up: &Axis) -> fmt::Result {
    let step = ((across.exponents.1 - across.exponents.0) as usize).div_ceil(5);
    for (exponent, x) in across.ticks(step) {
        writeln!(svg, r##"<path d="M{x} {TOP}V{BOTTOM}" stroke="#ddd"/>"##)?;
        text(svg, (x, BOTTOM + 16.0), "middle", &size(1 << exponent))?;
    }
    for (exponent, y) in up.ticks(1) {
        writeln!(svg, r##"<path d="M{LEFT} {y}H{RIGHT}" stroke="#ddd"/>"##)?;
        let label = format!("{:.*}", (-exponent).max(0) as usize, 10_f64.powi(exponent));
        text(svg, (LEFT - 6.0, y + 4.0), "end", &label)?;
    }
    Ok(())
}

fn curve(svg: &mut String, line: &Line, across: &Axis, up: &Axis) -> fmt::Result {
    let mut path = String::new();
    for (size, figure) in &line.points {
        let (x, y) = (across.place((*size as f64).log2()), up.place(figure.log10()));
        write!(path, "{x},{y} ")?;
        writeln!(svg, r#"<circle cx="{x}" cy="{y}" r="2.5" fill="{}"/>"#, line.colour)?;
    }
    writeln!(svg, r#"<polyline points="{}" {}/>"#, path.trim_end(), line.stroke())
}

fn text(svg: &mut String, (x, y): (f64, f64), anchor: &str, words: &str) -> fmt::Result {
    writeln!(svg, r#"<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>"#)
}
