//! From what a provider's file offers to the signals that the user means.

mod choice;
mod doubts;
mod label;
mod timeline;
mod values;
mod warnings;

pub use choice::Audience;
use choice::Choice;
pub use doubts::{Doubt, compare, without_doubted};
use ebbtide_scheduler::{Signal, Span};
use itertools::Itertools;
use jiff::tz::TimeZone;
pub use label::Label;
pub use warnings::Tally;

use crate::input::Node;
use crate::time::Moment;
use crate::unit::{Conversion, UnitClues};
use crate::{Cause, Options, ReadError, Reading, Series};

/// The series in a file. Only those that are chosen get read, so a fault in another is harmless.
pub struct Offer<'a> {
    pub provider: &'static str,
    pub candidates: Vec<Candidate<'a>>,
}

pub struct Candidate<'a> {
    pub label: Label,
    pub unit: UnitClues,
    load: Load<'a>,
}

type Load<'a> = Box<dyn FnOnce(&Options) -> Result<Records<'a>, ReadError> + 'a>;

/// A series as the file has it, in the file's order.
#[derive(Default)]
pub struct Records<'a> {
    pub entries: Vec<Entry<'a>>,
    /// The zone of times without an offset, if the file or its provider fixes one.
    pub zone: Option<TimeZone>,
    /// The length of entries without an end, if the file states it.
    pub step: Option<Span>,
    /// Whether each entry's time is that at which its interval ends.
    pub times_are_ends: bool,
    /// Whether the ends were supplied for bare dates, and not stated.
    pub ends_are_assumed: bool,
    /// Whether the file may have been cut off within the last entry's value.
    pub last_may_be_cut: bool,
    /// Whether `1.234` might be over a thousand.
    pub point_may_group: bool,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub line: usize,
    pub start: Moment,
    pub end: Option<Moment>,
    pub value: &'a str,
    /// The entry's own unit or currency, if it has one. It must agree with the series'.
    pub unit: &'a str,
}

impl<'a> Candidate<'a> {
    pub fn new(
        label: Label,
        unit: UnitClues,
        load: impl FnOnce(&Options) -> Result<Records<'a>, ReadError> + 'a,
    ) -> Self {
        Self { label, unit, load: Box::new(load) }
    }

    /// A series with one entry for each item.
    pub fn from_items<T: 'a>(
        label: Label,
        unit: UnitClues,
        items: Vec<T>,
        entry: impl Fn(T) -> Result<Entry<'a>, ReadError> + 'a,
    ) -> Self {
        Self::new(label, unit, move |_| {
            let entries = items.into_iter().map(entry).collect::<Result<_, _>>()?;
            Ok(Records { entries, ..Records::default() })
        })
    }

    /// Lets a provider correct or add to the records, if they come to be read.
    pub fn amended(self, amend: impl FnOnce(&mut Records<'a>) + 'a) -> Self {
        Self::new(self.label, self.unit, move |options| {
            let mut records = (self.load)(options)?;
            amend(&mut records);
            Ok(records)
        })
    }
}

impl<'a> Entry<'a> {
    /// From a record of JSON or XML, given the names of its times. An absent value is missing.
    pub fn from_record(
        record: &Node,
        start: &'static str,
        end: Option<&'static str>,
        value: Option<&'a Node>,
    ) -> Result<Self, ReadError> {
        let end = end.and_then(|end| record.get(end)).filter(|end| !end.text.is_empty());
        Self::from_nodes(record.require(start)?, end, value)
    }

    pub fn from_nodes(
        start: &Node,
        end: Option<&Node>,
        value: Option<&'a Node>,
    ) -> Result<Self, ReadError> {
        let moment = |node: &Node| Moment::parse(&node.text).map_err(|cause| cause.at(node.line));
        Ok(Self {
            line: value.unwrap_or(start).line,
            start: moment(start)?,
            end: end.map(moment).transpose()?,
            value: value.map_or("", |value| &value.text),
            unit: "",
        })
    }
}

/// Reads at most one series of each kind.
pub fn read(offer: Offer, options: &Options, audience: Audience) -> Result<Reading, ReadError> {
    let mut reading = Reading { provider: offer.provider, series: vec![], warnings: vec![] };
    let choices = choice::choose(offer.candidates, options, audience, &mut reading.warnings)?;
    let any_asked_for = choices.iter().any(|choice| choice.asked_for);
    let mut left_out = Vec::new();
    for Choice { candidate, asked_for } in choices {
        let series = candidate
            .map_err(ReadError::from)
            .and_then(|candidate| read_one(candidate, options, &mut reading.warnings));
        match series {
            Ok(series) => reading.series.push(series),
            Err(error) if !asked_for && is_dispensable(&error, any_asked_for) => {
                left_out.push(error);
            }
            Err(error) => return Err(error),
        }
    }
    if reading.series.is_empty() {
        return Err(left_out.into_iter().next().unwrap_or(Cause::NoData.into()));
    }
    let left_out = left_out.iter().map(|error| format!("a second signal is left out: {error}"));
    reading.warnings = reading.warnings.into_iter().chain(left_out).unique().collect();
    Ok(reading)
}

/// Whether a file's prices are still of use when its carbon has this fault, or the reverse.
fn is_dispensable(error: &ReadError, other_was_asked_for: bool) -> bool {
    match error.cause {
        Cause::NoData | Cause::NoUnit(_) | Cause::OnlyOnRequest(_) => true,
        Cause::SeveralSeries(_) => other_was_asked_for,
        _ => false,
    }
}

fn read_one(
    candidate: Candidate,
    options: &Options,
    warnings: &mut Vec<String>,
) -> Result<Series, ReadError> {
    let mut records = (candidate.load)(options)?;
    if records.entries.iter().all(|entry| crate::number::is_missing(entry.value)) {
        return Err(Cause::NoData.into());
    }
    let name = candidate.label.name();
    let (unit, conversion) = settle_unit(candidate.unit, &name, options, &mut records.warnings)?;
    let values = values::read(&records, unit, &conversion)?;
    let placed = timeline::intervals(&mut records, &values, options)?;
    let signal = Signal::new(conversion.to.clone(), placed.iter().map(|p| p.interval).collect())
        .expect("the timeline has checked every interval");
    signal.coverage().ok_or(Cause::NoData)?;
    let doubts = doubts::find(&placed, &records, &conversion);
    warnings.extend(records.warnings);
    warnings.extend(warnings::gaps(&signal));
    warnings.extend(doubts.iter().map(|doubt| doubt.reason.clone()));
    Ok(Series { name, zone: candidate.label.zone_names(), signal, doubts })
}

fn settle_unit(
    stated: UnitClues,
    name: &str,
    options: &Options,
    warnings: &mut Vec<String>,
) -> Result<(UnitClues, Conversion), Cause> {
    let option = options.unit.as_ref().filter(|o| stated.kind.or(o.clues.kind) == o.clues.kind);
    let unit = stated.or(option.map(|option| option.clues).unwrap_or_default());
    let conversion = unit.conversion().ok_or_else(|| Cause::NoUnit(name.into()))?;
    match option {
        Some(option) if option.conversion.to != conversion.to => {
            let (file, option) = (conversion.to.to_string(), option.to_string());
            return Err(Cause::CurrencyMismatch { file, option });
        }
        Some(option) if option.conversion != conversion => {
            warnings.push(format!("the file states its own unit, so {option} is not applied"));
        }
        _ => {}
    }
    Ok((unit, conversion))
}
