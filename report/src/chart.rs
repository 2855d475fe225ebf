//! Charts as inline SVG. The page's style sheet gives them their colours.

use askama::Template;
use itertools::Itertools;

use crate::amounts::decimals;

/// The characters of an axis's labels that fit side by side on a phone.
const ROOM_FOR_TICKS: usize = 32;

/// A range of values and its labelled ticks.
#[derive(Clone)]
pub struct Axis {
    pub min: f64,
    pub max: f64,
    pub ticks: Vec<(f64, String)>,
}

impl Axis {
    /// Round numbers that enclose all `values`.
    pub fn around(values: impl IntoIterator<Item = f64>) -> Self {
        let finite = values.into_iter().filter(|value| value.is_finite());
        let (min, max) = finite.minmax().into_option().unwrap_or((0.0, 0.0));
        let spread = [max - min, max.abs(), 1.0].into_iter().find(|&spread| spread > 1e-12);
        let rough = spread.unwrap_or(1.0) / 5.0;
        let decade = 10_f64.powf(rough.log10().floor());
        let step =
            [1.0, 2.0, 5.0].into_iter().find(|n| n * decade >= rough).unwrap_or(10.0) * decade;
        let first = (min / step).floor() as i64;
        let last = ((max / step).ceil() as i64).max(first.saturating_add(1));
        let decimals = if step >= 1.0 { 0 } else { decimals(step * 100.0) };
        let ticks = (first..=last).map(|n| n as f64 * step).map(|v| (v, format!("{v:.decimals$}")));
        Self { min: first as f64 * step, max: last as f64 * step, ticks: ticks.collect() }
    }

    fn share(&self, value: f64) -> f64 {
        if self.max > self.min {
            ((value - self.min) / (self.max - self.min)).clamp(0.0, 1.0)
        } else {
            0.0
        }
    }
}

/// A value over a range of the horizontal axis.
#[derive(Clone, Copy)]
pub struct Piece {
    pub from: f64,
    pub until: f64,
    pub value: f64,
}

struct Mark {
    shape: &'static str,
    colour: &'static str,
    path: String,
    /// Shown when the pointer rests on it.
    tip: String,
}

struct Label {
    /// Of the plot's width.
    percent: f64,
    y: f64,
    text: String,
}

#[derive(Template)]
#[template(path = "chart.html")]
pub struct Chart {
    title: String,
    size: (f64, f64),
    x: Axis,
    y: Axis,
    marks: Vec<Mark>,
    labels: Vec<Label>,
    /// Each name with its colour.
    legend: Vec<(String, &'static str)>,
}

impl Chart {
    /// `size` is the plot's, in pixels. The page stretches it to its own width.
    pub fn new(title: String, size: (f64, f64), x: Axis, y: Axis) -> Self {
        Self { title, size, x, y, marks: Vec::new(), labels: Vec::new(), legend: Vec::new() }
    }

    pub fn key(&mut self, name: impl Into<String>, colour: &'static str) {
        self.legend.push((name.into(), colour));
    }

    /// A line of steps, broken where pieces do not touch.
    pub fn steps(&mut self, pieces: &[Piece], colour: &'static str) {
        let runs = pieces.chunk_by(|a, b| a.until == b.from);
        let path = runs.map(|run| format!("M{}", self.outline(run))).join("");
        self.marks.push(Mark { shape: "line", colour, path, tip: String::new() });
    }

    /// The area between the steps and zero.
    pub fn area(&mut self, pieces: &[Piece], colour: &'static str) {
        let closed = |run: &[Piece]| {
            let ends = [run[0].from, run[run.len() - 1].until].map(|x| self.point(x, 0.0));
            format!("M{} {} {}Z", ends[0], self.outline(run), ends[1])
        };
        let path = pieces.chunk_by(|a, b| a.until == b.from).map(closed).join("");
        self.marks.push(Mark { shape: "area", colour, path, tip: String::new() });
    }

    /// A bar from `base` up to the piece's value.
    pub fn bar(&mut self, piece: Piece, base: f64, colour: &'static str, tip: String) {
        let gap = (piece.until - piece.from) * 0.08;
        let (left, right) = (piece.from + gap, piece.until - gap);
        let corners = [(left, base), (left, piece.value), (right, piece.value), (right, base)];
        let path = format!("M{}Z", corners.map(|(x, y)| self.point(x, y)).join(" "));
        self.marks.push(Mark { shape: "bar", colour, path, tip });
    }

    /// Dots with their tips, joined in their order.
    pub fn curve(&mut self, points: &[(f64, f64, String)], colour: &'static str) {
        let path = format!("M{}", points.iter().map(|&(x, y, _)| self.point(x, y)).join(" "));
        self.marks.push(Mark { shape: "line", colour, path, tip: String::new() });
        for (x, y, text) in points {
            let path = format!("M{}h0", self.point(*x, *y));
            self.marks.push(Mark { shape: "dot", colour, path, tip: text.clone() });
        }
    }

    /// Writes beside a point, unless another label is in the way.
    pub fn label(&mut self, x: f64, y: f64, text: String) {
        let (percent, y) = (self.percent_of(x), self.y_of(y));
        let overlaps =
            |other: &Label| (other.percent - percent).abs() < 11.0 && (other.y - y).abs() < 14.0;
        if !self.labels.iter().any(overlaps) {
            self.labels.push(Label { percent, y, text });
        }
    }

    fn outline(&self, run: &[Piece]) -> String {
        let level = run.chunk_by(|a, b| a.value == b.value);
        let corners = level.flat_map(|level| {
            [level[0].from, level[level.len() - 1].until].map(|x| self.point(x, level[0].value))
        });
        corners.collect_vec().join(" ")
    }

    fn is_crowded(&self) -> bool {
        self.x.ticks.iter().map(|(_, text)| text.len()).sum::<usize>() > ROOM_FOR_TICKS
    }

    fn percent_of(&self, x: f64) -> f64 {
        tenths(self.x.share(x) * 100.0)
    }

    fn point(&self, x: f64, y: f64) -> String {
        format!("{},{}", self.x_of(x), self.y_of(y))
    }

    fn x_of(&self, value: f64) -> f64 {
        tenths(self.x.share(value) * self.size.0)
    }

    fn y_of(&self, value: f64) -> f64 {
        tenths((1.0 - self.y.share(value)) * self.size.1)
    }
}

fn tenths(pixels: f64) -> f64 {
    (pixels * 10.0).round() / 10.0
}
