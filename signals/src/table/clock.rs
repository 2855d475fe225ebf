//! Finds the columns that tell a table's times.

use itertools::Itertools;
use jiff::tz::TimeZone;

use super::{Column, Table};
use crate::time::{self, Dash, Stamp, zones};
use crate::{Cause, DateOrder, number, words};

const TIME_NAMES: &str = "date time datum zeit fecha day tag jour start begin from end hour heure \
    utc epoch unix period mtu";
const END_WORDS: &str = "end ends ending to until till bis ende fin hasta stop he";
const END_PARTS: &str = "endtime enddate endzeit intervalend periodend hourend";
const HOUR_WORDS: &str = "hour hours hr he stunde heure hora ora uur hourending";
const PERIOD_WORDS: &str = "period periodo periode";
/// Times that are about the record and not about the electricity.
const BOOKKEEPING: &str = "updat creat publi generat modif record export retriev issued";

#[derive(Clone)]
pub struct Clock {
    pub start: When,
    pub end: Option<When>,
    /// A column that numbers each day's hours or periods.
    pub numbers: Option<usize>,
    /// A column of offsets or of abbreviations such as EDT.
    pub suffixes: Option<usize>,
    pub times_are_ends: bool,
    pub zone: Option<TimeZone>,
    /// The provider's habit, for when no date in the column shows the order.
    pub order: Option<DateOrder>,
    /// Every column that has to do with time, in use or not.
    pub columns: Vec<usize>,
}

/// One column, or a column of dates and one of times of day.
#[derive(Clone, Copy)]
pub struct When {
    pub date: usize,
    pub time: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    DateAndTime,
    Date,
    Time,
    Number,
}

struct TimeColumn<'a> {
    column: &'a Column<'a>,
    role: Role,
    is_end: bool,
    zone: Option<TimeZone>,
    has_offset: bool,
}

impl Clock {
    pub fn find(table: &Table) -> Result<Self, Cause> {
        let mut found = table.columns.iter().filter_map(TimeColumn::new).collect_vec();
        if !found.iter().any(TimeColumn::has_date) {
            // Dates that are damaged, or numbers without a telling name: the reader will say.
            let first =
                table.columns.iter().find(|c| c.sample.iter().any(|cell| stamp(cell).is_some()));
            found.push(TimeColumn::with_role(first.ok_or(Cause::NoTable)?, Role::DateAndTime));
        }
        found.sort_by_key(|c| {
            let is_exact = c.has_offset || c.zone == Some(TimeZone::UTC);
            (!is_exact, c.zone.is_none())
        });
        let suffixes = table.column("timezone tz utcoffset offset zeitzone");
        let columns =
            found.iter().map(|c| c.column.index).chain(suffixes.map(|c| c.index)).collect();
        if found.iter().any(|c| c.has_date() && !c.is_bookkeeping()) {
            found.retain(|c| !c.is_bookkeeping());
        }

        let first = |role, is_end| found.iter().find(|c| c.role == role && c.is_end == is_end);
        let date = first(Role::Date, false).or(first(Role::Date, true));
        let timed = |is_end| {
            let whole = first(Role::DateAndTime, is_end).map(|whole| (whole, None));
            let date = first(Role::Date, is_end).or(date);
            whole.or(date.zip(first(Role::Time, is_end).map(Some)))
        };
        let times_are_ends =
            timed(false).is_none() && date.is_none_or(|_| first(Role::Time, true).is_some());
        let (lead, time) =
            timed(times_are_ends).or(date.map(|date| (date, None))).ok_or(Cause::NoTable)?;
        let numbers = found.iter().find(|c| c.role == Role::Number);
        let numbers = numbers.filter(|_| lead.role == Role::Date && time.is_none());

        // An end in another zone than the start's would be misread.
        let whole_end = found.iter().find(|c| {
            c.is_end
                && c.role == Role::DateAndTime
                && (c.has_offset || c.zone.is_none() || c.zone == lead.zone)
        });
        let end_time = first(Role::Time, true).map(|time| time.column.index);
        let end = match (whole_end, first(Role::Date, true), end_time) {
            (Some(end), ..) | (None, Some(end), None) => {
                Some(When { date: end.column.index, time: None })
            }
            (None, Some(date), time) => Some(When { date: date.column.index, time }),
            (None, None, time) => time.map(|date| When { date, time: None }),
        };
        let named_zone = suffixes.and_then(|c| c.sample.iter().all_equal_value().ok());
        let named_zone =
            named_zone.filter(|name| name.contains('/')).and_then(|name| zones::find(name));
        Ok(Self {
            start: When { date: lead.column.index, time: time.map(|time| time.column.index) },
            end: end.filter(|_| !times_are_ends && !lead.is_end && numbers.is_none()),
            numbers: numbers.map(|c| c.column.index),
            suffixes: suffixes.filter(|_| named_zone.is_none()).map(|c| c.index),
            times_are_ends: times_are_ends || numbers.is_some_and(|c| c.is_end),
            zone: (time.or(numbers).and_then(|c| c.zone.clone()))
                .or(lead.zone.clone())
                .or(named_zone)
                .or_else(|| zone_in_titles(table)),
            order: order_in_name(&lead.column.heading()),
            columns,
        })
    }

    /// With the provider's zone, unless the table states another.
    pub fn or_in(self, zone: &'static str) -> Self {
        Self { zone: self.zone.or_else(|| Some(zones::named(zone))), ..self }
    }
}

impl<'a> TimeColumn<'a> {
    fn new(column: &'a Column<'a>) -> Option<Self> {
        let is_numeric = column.is_mostly(|cell| number::parse(cell).is_some());
        let is_count = |cell: &str| cell.parse::<u16>().is_ok_and(|count| count <= 300);
        let counts = [HOUR_WORDS, PERIOD_WORDS].iter().any(|w| words::has_word(column.name, w));
        let is_named = words::has_part(column.name, TIME_NAMES);
        let role = if counts && column.is_mostly(is_count) && !words::has_word(column.name, "per") {
            Role::Number
        } else if (is_numeric && !is_named) || !column.is_mostly(|cell| stamp(cell).is_some()) {
            return None;
        } else {
            let stamps = column.sample.iter().filter_map(|cell| stamp(cell)).collect_vec();
            // Spreadsheets and databases spell a bare date as its midnight.
            let is_timed =
                |stamp: &Stamp| stamp.seconds.is_some_and(|s| s > 0) || stamp.zone.is_some();
            match (stamps.iter().any(|stamp| stamp.day.is_some()), stamps.iter().any(is_timed)) {
                (true, true) => Role::DateAndTime,
                (true, false) => Role::Date,
                (false, _) => Role::Time,
            }
        };
        Some(Self::with_role(column, role))
    }

    fn with_role(column: &'a Column<'a>, role: Role) -> Self {
        let first = column.sample.first().and_then(|cell| time::parse(cell, Dash::Range));
        let is_range = first.is_some_and(|(_, end)| end.is_some());
        let names_end =
            words::has_word(column.name, END_WORDS) || words::has_part(column.name, END_PARTS);
        Self {
            column,
            role,
            is_end: names_end && !(is_range && words::has_word(column.name, "from start von")),
            zone: zones::find(&column.heading()),
            has_offset: first.is_some_and(|(start, _)| start.zone.is_some()),
        }
    }

    fn has_date(&self) -> bool {
        matches!(self.role, Role::DateAndTime | Role::Date)
    }

    fn is_bookkeeping(&self) -> bool {
        words::has_part(self.column.name, BOOKKEEPING)
    }
}

fn stamp(cell: &str) -> Option<Stamp> {
    let parsed = time::parse(cell, Dash::Range).or_else(|| time::parse(cell, Dash::Offset));
    parsed.map(|(start, _)| start)
}

/// From a title such as `All times in UTC`, but not from `Exported 2026-01-31 12:00 UTC`.
fn zone_in_titles(table: &Table) -> Option<TimeZone> {
    let titles = table.titles.iter().map(|row| row.cells().join(" "));
    titles
        .filter(|title| words::has_part(title, "timezone times zeitzone zeiten fuseau"))
        .find_map(|title| zones::find(&title))
}

fn order_in_name(name: &str) -> Option<DateOrder> {
    let name = words::fold(name);
    let orders = [("ddmmyy", DateOrder::DayFirst), ("mmddyy", DateOrder::MonthFirst)];
    orders.into_iter().find(|(pattern, _)| name.contains(pattern)).map(|(_, order)| order)
}
