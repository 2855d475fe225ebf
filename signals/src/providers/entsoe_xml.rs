//! ENTSO-E's A44 price document, as its API returns it.

use std::collections::BTreeMap;

use ebbtide_scheduler::{Instant, Span};
use itertools::Itertools;
use jiff::SignedDuration;

use super::{Found, entsoe_csv, grouped};
use crate::input::Node;
use crate::series::{Candidate, Entry, Label, Records};
use crate::time::Moment;
use crate::unit::UnitClues;
use crate::{Cause, Limit, ReadError};

const DAY_AHEAD: &str = "A01";
const INTRADAY: &str = "A07";
/// The curve type that omits a point whose price is that of the one before.
const VARIABLE_BLOCKS: &str = "A03";
const HOUR: Span = Span::from_hours(1);

/// Bidding zones whose code does not begin with `10Y` and their usual name.
const ZONES: [(&str, &str); 17] = [
    ("10Y1001A1001A82H", "DE-LU"),
    ("10Y1001A1001A63L", "DE-AT-LU"),
    ("10YDK-1--------W", "DK1"),
    ("10YDK-2--------M", "DK2"),
    ("10Y1001A1001A39I", "EE"),
    ("10Y1001A1001A59C", "IE(SEM)"),
    ("10Y1001A1001A73I", "IT-North"),
    ("10YNO-1--------2", "NO1"),
    ("10YNO-2--------T", "NO2"),
    ("10YNO-3--------J", "NO3"),
    ("10YNO-4--------9", "NO4"),
    ("10Y1001A1001A48H", "NO5"),
    ("10YCS-SERBIATSOV", "RS"),
    ("10Y1001A1001A44P", "SE1"),
    ("10Y1001A1001A45N", "SE2"),
    ("10Y1001A1001A46L", "SE3"),
    ("10Y1001A1001A47J", "SE4"),
];

struct Period<'a> {
    node: &'a Node,
    auction: Auction<'a>,
    currency: &'a str,
    measure: &'a str,
    omits_repeats: bool,
    start: Instant,
    end: Instant,
    resolution: Span,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Auction<'a> {
    zone: &'a str,
    contract: &'a str,
    sequence: u32,
}

pub fn in_tree(root: &Node) -> Found<'_> {
    let document = root.children.iter().find(|node| node.name.ends_with("_MarketDocument"))?;
    match document.text_of("type") {
        "A44" => Some(candidates(document)),
        // An acknowledgement, which gives the reason why there are no data.
        "" => None,
        other => Some(Err(Cause::OtherQuantity(format!("document {other}")[..].into()).into())),
    }
}

fn candidates(document: &Node) -> Result<Vec<Candidate<'_>>, ReadError> {
    let mut periods = Vec::new();
    for series in document.children.iter().filter(|node| &*node.name == "TimeSeries") {
        let auction = Auction::of(series);
        let [currency, measure, curve] =
            ["currency_Unit.name", "price_Measure_Unit.name", "curveType"]
                .map(|name| series.text_of(name));
        for node in series.children.iter().filter(|node| &*node.name == "Period") {
            let (start, end, resolution) = extent(node)?;
            let omits_repeats = curve == VARIABLE_BLOCKS;
            periods.push(Period {
                node,
                auction,
                currency,
                measure,
                omits_repeats,
                start,
                end,
                resolution,
            });
        }
    }
    number_second_auctions(&mut periods);
    let last_end = periods.iter().filter(|p| p.auction.contract == DAY_AHEAD);
    let last_end = last_end.map(|p| (p.auction.zone, p.end)).into_grouping_map().max();

    let auctions = grouped(periods.into_iter().map(|period| (period.auction, period)));
    let candidates = auctions.map(|(auction, periods)| {
        let unit = UnitClues::find(&format!("{}/{}", periods[0].currency, periods[0].measure));
        let outlasted = periods.iter().map(|p| p.end).max() < last_end.get(auction.zone).copied();
        Candidate::new(auction.label(), unit, move |_| {
            let mut records = Records::default();
            periods.iter().try_for_each(|period| period.add_entries(&mut records.entries))?;
            let warning = "for the last part of the file only another sequence is published, \
                which is not read";
            records.warnings.extend(outlasted.then(|| warning.into()));
            Ok(records)
        })
    });
    Ok(candidates.collect())
}

/// Older documents have no sequence numbers: EXAA's quarter-hours simply overlap the main hours.
fn number_second_auctions(periods: &mut [Period]) {
    let hourly = periods.iter().filter(|period| period.resolution == HOUR);
    let hourly: BTreeMap<_, _> = hourly.map(|p| ((p.auction, p.start), p.end)).collect();
    for period in periods.iter_mut().filter(|p| p.resolution < HOUR && p.auction.sequence == 1) {
        let mut before =
            hourly.range((period.auction, Instant::DAWN)..(period.auction, period.end));
        if before.next_back().is_some_and(|(_, &end)| end > period.start) {
            period.auction.sequence = 2;
        }
    }
}

fn extent(period: &Node) -> Result<(Instant, Instant, Span), ReadError> {
    let not_a_time = |node: &Node| Cause::NotATime(node.text[..].into()).at(node.line);
    let instant = |name| {
        let node = period.require("timeInterval")?.require(name)?;
        Moment::parse(&node.text).ok().and_then(Moment::instant).ok_or_else(|| not_a_time(node))
    };
    let resolution = period.require("resolution")?;
    let minutes = resolution.text.parse().ok().map(|length: SignedDuration| length.as_mins());
    let minutes = minutes.filter(|minutes| (1..=1440).contains(minutes));
    let minutes = minutes.ok_or_else(|| not_a_time(resolution))?;
    Ok((instant("start")?, instant("end")?, Span::from_mins(minutes)))
}

impl<'a> Auction<'a> {
    fn of(series: &'a Node) -> Self {
        let sequence = series.text_of("classificationSequence_AttributeInstanceComponent.position");
        Self {
            zone: series.text_of("in_Domain.mRID"),
            contract: series.get("contract_MarketAgreement.type").map_or(DAY_AHEAD, |c| &c.text),
            sequence: sequence.parse().unwrap_or(1),
        }
    }

    fn label(self) -> Label {
        let listed = ZONES.iter().find(|&&(code, _)| code == self.zone).map(|&(_, name)| name);
        let country = self.zone.get(3..6).and_then(|part| part.strip_suffix('-'));
        let zone = listed.or(country).unwrap_or(self.zone);
        let label = match self.contract {
            DAY_AHEAD => entsoe_csv::label(zone, self.sequence),
            INTRADAY => Label::new(zone, &format!("intraday {}", self.sequence)).on_request(true),
            other => {
                Label::new(zone, &format!("contract {other} {}", self.sequence)).on_request(true)
            }
        };
        label.zone_alias(self.zone)
    }
}

impl<'a> Period<'a> {
    fn add_entries(&self, entries: &mut Vec<Entry<'a>>) -> Result<(), ReadError> {
        let count = (self.end - self.start).millis() / self.resolution.millis();
        let point = |point: &'a Node| {
            let position = point.require("position")?;
            let index = position.text.parse::<i64>().ok().filter(|p| (1..=count).contains(p));
            let outside = || Cause::BadPosition(position.text[..].into()).at(position.line);
            Ok::<_, ReadError>((index.ok_or_else(outside)? - 1, point.require("price.amount")?))
        };
        let mut points: Vec<_> = self.node.named("Point").map(point).try_collect()?;
        points.sort_by_key(|&(index, _)| index);
        let nexts = points.iter().skip(1).map(|&(index, _)| index).chain([count]);
        for (&(first, price), next) in points.iter().zip(nexts) {
            let until = if self.omits_repeats { next.max(first + 1) } else { first + 1 };
            Limit::Rows.check(entries.len() + (until - first) as usize)?;
            entries.extend((first..until).map(|index| {
                let start = self.start + Span::from_millis(self.resolution.millis() * index);
                let (start, end) = (start.into(), Some((start + self.resolution).into()));
                Entry { line: price.line, start, end, value: &price.text, unit: self.currency }
            }));
        }
        Ok(())
    }
}
