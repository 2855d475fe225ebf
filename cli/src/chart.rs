//! Values over time, drawn with block characters.

use ebbtide_scheduler::{Instant, Interval, Span};
use itertools::Itertools;
use jiff::tz::TimeZone;

use crate::output;

/// The characters to the left of the first column, where labels go.
pub const GUTTER: usize = 10;

const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const ESTIMATE: char = '░';
const COLUMNS_A_TICK: usize = 12;
const SECONDS_A_TICK: [usize; 15] =
    [3, 6, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200];

/// A stretch of time cut into columns. Whatever is drawn on the same chart lines up.
#[derive(Clone, Copy)]
pub struct Chart {
    pub from: Instant,
    pub until: Instant,
    /// In columns, without the gutter.
    pub width: usize,
}

impl Chart {
    /// Fits the terminal, with ticks a round time apart. That may move `until` a little later.
    pub fn new(from: Instant, until: Instant) -> Self {
        let room = output::terminal_width().map_or(usize::MAX, usize::from).saturating_sub(GUTTER);
        let ticks = room.clamp(24, 96) / COLUMNS_A_TICK;
        let seconds = ((until - from).secs().ceil() as usize).max(1);
        let least = seconds.div_ceil(ticks);
        let round = SECONDS_A_TICK.into_iter().find(|&tick| tick >= least);
        let column_millis = 1000 * round.unwrap_or(least.next_multiple_of(86_400)) / COLUMNS_A_TICK;
        let width = (1000 * seconds).div_ceil(column_millis);
        Self { from, until: from + Span::from_millis((width * column_millis) as i64), width }
    }

    /// The start and end of each column.
    pub fn columns(self) -> impl Iterator<Item = (Instant, Instant)> {
        (0..=self.width).map(move |column| self.edge(column)).tuple_windows()
    }

    /// `height` lines of bars, each the mean of its column. A column without a value stays empty,
    /// and one that holds an estimate is shaded. The `intervals` are in order.
    pub fn curve(
        self,
        intervals: &[Interval],
        height: usize,
        is_estimate: impl Fn(&Interval) -> bool,
    ) -> String {
        let bar = |(from, until): (Instant, Instant)| {
            let later = &intervals[intervals.partition_point(|interval| interval.end <= from)..];
            let within = &later[..later.partition_point(|interval| interval.start < until)];
            let seconds = |i: &Interval| (i.end.min(until) - i.start.max(from)).secs();
            let covered: f64 = within.iter().map(seconds).sum();
            let mean: f64 = within.iter().map(|i| i.value * (seconds(i) / covered)).sum();
            (covered > 0.0).then(|| (mean, within.iter().any(&is_estimate)))
        };
        let bars = self.columns().map(bar).collect_vec();
        let means = || bars.iter().flatten().map(|&(mean, _)| mean);
        let (low, high) = (means().fold(0.0, f64::min), means().fold(0.0, f64::max));
        let high = if high == low { 1.0 } else { high };

        let line = |row: usize| {
            let label = [(height - 1, high), (0, low)].into_iter().find(|&(at, _)| at == row);
            let label = label.map_or(String::new(), |(_, value)| short(value));
            let cells = bars.iter().map(|bar| {
                let Some((mean, is_estimate)) = *bar else { return ' ' };
                let eighths =
                    (((mean - low) / (high - low)) * (8 * height) as f64).round() as usize;
                match eighths.max(1).saturating_sub(8 * row).min(8) {
                    1.. if is_estimate => ESTIMATE,
                    filled => EIGHTHS[filled],
                }
            });
            let line = format!("{label:>0$} │{1}", GUTTER - 2, String::from_iter(cells));
            line.trim_end().to_owned()
        };
        (0..height).rev().map(line).join("\n")
    }

    /// A rule with ticks, and under it their times in `zone`.
    pub fn axis(self, zone: &TimeZone) -> String {
        let format = match (self.until - self.from).hours() {
            ..1.0 => "%T",
            ..=26.0 => "%H:%M",
            ..168.0 => "%a %H:%M",
            _ => "%F",
        };
        let ticks = (0..self.width).map(|at| if at % COLUMNS_A_TICK == 0 { '┬' } else { '─' });
        let labels = (0..self.width).step_by(COLUMNS_A_TICK).map(|column| {
            let time = zone.to_datetime(self.edge(column).timestamp()).strftime(format).to_string();
            format!("{time:COLUMNS_A_TICK$}")
        });
        let name = self.from.timestamp().to_zoned_datetime(zone.clone()).strftime("%Z").to_string();
        let (rule, labels) = (String::from_iter(ticks), String::from_iter(labels));
        format!("{:>GUTTER$}{rule}\n{name:>1$}  {2}", "└", GUTTER - 2, labels.trim_end())
    }

    fn edge(self, column: usize) -> Instant {
        let millis = (self.until - self.from).millis() * column as i64 / self.width as i64;
        self.from + Span::from_millis(millis)
    }
}

/// A label that fits the gutter.
fn short(value: f64) -> String {
    match value.abs() {
        ..1e3 => ((value * 100.0).round() / 100.0).to_string(),
        ..1e7 => format!("{value:.0}"),
        _ => format!("{value:.1e}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hour(hour: i64, value: f64) -> Interval {
        let start = Instant::from_secs(hour * 3600);
        Interval { start, end: start + Span::from_hours(1), value }
    }

    fn chart(hours: i64, width: usize) -> Chart {
        Chart { from: Instant::EPOCH, until: Instant::from_secs(hours * 3600), width }
    }

    #[test]
    fn the_lowest_value_a_gap_and_an_estimate_all_look_different() {
        let intervals = [hour(0, -10.0), hour(1, 30.0), hour(3, 20.0), hour(4, 10.0)];
        let curve = chart(5, 5).curve(&intervals, 2, |interval| interval.value == 10.0);
        assert_eq!(curve, "      30 │ █ ▄\n     -10 │▁█ █░");
    }

    #[test]
    fn a_column_shows_the_mean_of_its_time() {
        let curve = chart(2, 1).curve(&[hour(0, 10.0), hour(1, 30.0)], 1, |_| false);
        assert_eq!(curve, "      20 │█");
    }

    #[test]
    fn a_curve_of_zeros_still_has_a_scale() {
        assert_eq!(chart(1, 1).curve(&[hour(0, 0.0)], 2, |_| false), "       1 │\n       0 │▁");
    }

    #[test]
    fn ticks_fall_on_whole_hours_even_on_a_day_of_23() {
        let chart = Chart::new(Instant::EPOCH, Instant::from_secs(23 * 3600));
        assert_eq!(chart.edge(COLUMNS_A_TICK).millis() % 3_600_000, 0);
    }

    #[test]
    fn each_time_stands_under_its_tick() {
        let axis = chart(24, 24).axis(&TimeZone::UTC);
        assert_eq!(axis, "         └┬───────────┬───────────\n     UTC  00:00       12:00");
    }
}
