//! Each restriction against the draw that was recorded while it held.

use ebbtide_scheduler::{Instant, Watts};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use crate::amounts::{UNKNOWN, figure};
use crate::calendar::local;
use crate::{Report, Table};

#[derive(Clone, Debug, Serialize)]
pub struct RestrictionLine {
    pub id: u64,
    /// `None` if it was given by a command.
    pub file: Option<String>,
    /// Of the limit, the peak and the mean.
    pub unit: LimitUnit,
    pub limit: f64,
    pub start: Timestamp,
    pub end: Timestamp,
    pub seconds: f64,
    pub seconds_observed: f64,
    pub seconds_above: f64,
    pub peak: Option<f64>,
    pub mean: Option<f64>,
    pub estimated: bool,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LimitUnit {
    Gpus,
    Watts,
    /// Of whole nodes.
    SiteWatts,
}

impl Report {
    /// `None` if no restriction held.
    pub fn restriction_table(&self) -> Option<Table> {
        table(&self.restrictions, &self.zone)
    }
}

pub(crate) fn table(lines: &[RestrictionLine], zone: &TimeZone) -> Option<Table> {
    let row = |line: &RestrictionLine| {
        let amount = |value: f64| match line.unit {
            LimitUnit::Gpus => match (value * 100.0).round() / 100.0 {
                1.0 => "1 GPU".into(),
                gpus => format!("{gpus} GPUs"),
            },
            LimitUnit::Watts => Watts(value).to_string(),
            LimitUnit::SiteWatts => format!("{} at nodes", Watts(value)),
        };
        let mark = if line.estimated { " (estimate)" } else { "" };
        let drawn = |value: Option<f64>| value.map_or(UNKNOWN.into(), |it| amount(it) + mark);
        let time = |at| local(Instant::from(at), zone, "%F %H:%M");
        vec![
            line.file.clone().unwrap_or("command".into()),
            time(line.start),
            time(line.end),
            amount(line.limit),
            drawn(line.peak),
            drawn(line.mean),
            figure(line.seconds / 3600.0),
            format!("{:.0}%", 100.0 * line.seconds_observed / line.seconds),
            line.peak.map_or(UNKNOWN.into(), |_| format!("{:.0}", line.seconds_above.ceil())),
        ]
    };
    let header = [
        "Restriction from",
        "Start",
        "End",
        "Limit",
        "Peak",
        "Mean",
        "Hours",
        "Observed",
        "Above, s",
    ];
    let rows: Vec<_> = lines.iter().map(row).collect();
    (!rows.is_empty()).then(|| Table {
        header: header.map(Into::into).into(),
        rows,
        text_columns: 3,
    })
}
