//! Finds the columns that tell a table's times.

use itertools::Itertools;
use jiff::tz::TimeZone;

use super::rows::{is_date, stamp};
use super::{Column, Table};
use crate::time::{Stamp, zones};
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

#[derive(Clone, Copy, PartialEq)]
enum Edge {
    Start,
    End,
}

struct TimeColumn<'a> {
    column: &'a Column<'a>,
    role: Role,
    edge: Edge,
    zone: Option<TimeZone>,
    has_offset: bool,
    is_bookkeeping: bool,
}

/// The best ones first: those in UTC or with offsets, then those that name a zone.
struct TimeColumns<'a>(Vec<TimeColumn<'a>>);

impl Clock {
    pub fn find(table: &Table) -> Result<Self, Cause> {
        let mut found = TimeColumns::of(table)?;
        let zone_column = table.column("timezone tz utcoffset offset zeitzone");
        let columns =
            found.0.iter().map(|c| c.column).chain(zone_column).map(|c| c.index).collect();
        found.0.retain(|column| !column.is_bookkeeping);

        let (date, time) = (found.timed(Edge::Start))
            .or_else(|| found.timed(Edge::End).filter(|_| found.only_ends_have_times()))
            .or_else(|| found.date(Edge::Start).map(|date| (date, None)))
            .ok_or(Cause::NoTable)?;
        let numbers = found.0.iter().find(|column| column.role == Role::Number);
        let numbers = numbers.filter(|_| date.role == Role::Date && time.is_none());
        let finest = time.or(numbers).unwrap_or(date);
        let times_are_ends = finest.edge == Edge::End && finest.role != Role::Date;

        let zone_name = zone_column.and_then(|c| c.sample.iter().all_equal_value().ok());
        let named_zone = zone_name.filter(|name| name.contains('/')).and_then(|n| zones::find(n));
        let suffixes = zone_column.filter(|_| named_zone.is_none());
        let zone = finest.zone.clone().or(date.zone.clone()).or(named_zone);
        Ok(Self {
            start: When::of(date, time),
            end: found.end(date).filter(|_| finest.edge == Edge::Start && numbers.is_none()),
            numbers: numbers.map(|numbers| numbers.column.index),
            suffixes: suffixes.map(|column| column.index),
            times_are_ends,
            zone: zone.or_else(|| zone_in_titles(table)),
            order: order_in_name(&date.column.heading()),
            columns,
        })
    }

    /// With the provider's zone, unless the table states another.
    pub fn or_in(self, zone: &'static str) -> Self {
        Self { zone: self.zone.or_else(|| Some(zones::named(zone))), ..self }
    }
}

impl When {
    fn of(date: &TimeColumn, time: Option<&TimeColumn>) -> Self {
        Self { date: date.column.index, time: time.map(|time| time.column.index) }
    }
}

impl<'a> TimeColumns<'a> {
    fn of(table: &'a Table) -> Result<Self, Cause> {
        let mut found = table.columns.iter().filter_map(TimeColumn::new).collect_vec();
        if !found.iter().any(|column| column.has_date() && !column.is_bookkeeping) {
            // Dates that are mostly damaged, or oddly named: reading them will tell.
            let first =
                table.columns.iter().find(|column| column.sample.iter().any(|c| is_date(c)));
            let first = TimeColumn::with_role(first.ok_or(Cause::NoTable)?, Role::DateAndTime);
            found.push(TimeColumn { is_bookkeeping: false, ..first });
        }
        let is_exact = |c: &TimeColumn| c.has_offset || c.zone == Some(TimeZone::UTC);
        found.sort_by_key(|column| (!is_exact(column), column.zone.is_none()));
        Ok(Self(found))
    }

    fn first(&self, role: Role, edge: Edge) -> Option<&TimeColumn<'a>> {
        self.0.iter().find(|column| column.role == role && column.edge == edge)
    }

    /// One column of dates may serve both the start and the end.
    fn date(&self, edge: Edge) -> Option<&TimeColumn<'a>> {
        self.first(Role::Date, edge).or(self.0.iter().find(|column| column.role == Role::Date))
    }

    /// A column of dates and times, or one of each.
    fn timed(&self, edge: Edge) -> Option<(&TimeColumn<'a>, Option<&TimeColumn<'a>>)> {
        let whole = self.first(Role::DateAndTime, edge).map(|whole| (whole, None));
        whole.or(self.date(edge).zip(self.first(Role::Time, edge).map(Some)))
    }

    /// A start at midnight looks like a bare date, and is still the start beside a whole end.
    fn only_ends_have_times(&self) -> bool {
        self.first(Role::Date, Edge::Start).is_none() || self.first(Role::Time, Edge::End).is_some()
    }

    fn end(&self, start: &TimeColumn) -> Option<When> {
        // A wall clock in another zone than the start's would be misread.
        let is_comparable =
            |c: &TimeColumn| c.has_offset || c.zone.is_none() || c.zone == start.zone;
        let is_whole_end = |c: &TimeColumn| c.edge == Edge::End && c.role == Role::DateAndTime;
        let whole = self.0.iter().find(|column| is_whole_end(column) && is_comparable(column));
        match (whole, self.first(Role::Date, Edge::End), self.first(Role::Time, Edge::End)) {
            (Some(only), ..) | (None, None, Some(only)) => Some(When::of(only, None)),
            (None, date, time) => date.map(|date| When::of(date, time)),
        }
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
        let first = column.sample.first().and_then(|cell| stamp(cell));
        let has_word = |words| words::has_word(column.name, words);
        let names_end = has_word(END_WORDS) || words::has_part(column.name, END_PARTS);
        Self {
            column,
            role,
            edge: if names_end && !has_word("from start von") { Edge::End } else { Edge::Start },
            zone: zones::find(&column.heading()),
            has_offset: first.is_some_and(|start| start.zone.is_some()),
            is_bookkeeping: words::has_part(column.name, BOOKKEEPING),
        }
    }

    fn has_date(&self) -> bool {
        matches!(self.role, Role::DateAndTime | Role::Date)
    }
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
