//! Finds the columns that tell a table's times.

use ebbtide_scheduler::Span;
use itertools::Itertools;
use jiff::tz::{Offset, TimeZone};

use super::headers::{self, Meaning};
use super::numbered::{self, Numbering, Part};
use super::repeated::Flag;
use super::rows::{is_date, stamp};
use super::{Column, Table};
use crate::time::zones::Suffix;
use crate::time::{self, Dash, SECONDS_A_DAY, Stamp, zones};
use crate::{Cause, DateOrder, Edge, number, words};

const TIME_NAMES: &str = "date time datum zeit fecha day tag jour start begin from end hour heure \
    utc epoch unix period mtu";
const START_WORDS: &str = "from start starts starting begin beginning beginn von hb";
const END_WORDS: &str = "end ends ending to until till bis ende fin hasta stop he";
const END_PARTS: &str = "endtime enddate endzeit intervalend periodend hourend";
const HOUR_WORDS: &str = "hour hours hr he stunde heure hora ora uur hourending deliveryhour \
    pricinghour";
const PERIOD_WORDS: &str = "period periodo periode interval quarter viertelstunde slot block isp \
    ptu mtu settlementperiod";
const MINUTE_WORDS: &str = "minute minuto";
/// Times that are about the record and not about the electricity.
const BOOKKEEPING: &str = "updat creat publi generat modif record export retriev issued";

/// Whether a column's name has a word for that edge of an interval.
pub fn names_edge(name: &str, edge: Edge) -> bool {
    match edge {
        Edge::Start => words::has_word(name, START_WORDS),
        Edge::End => {
            words::has_word(name, END_WORDS)
                || words::has_part(name, END_PARTS)
                || matches!(headers::meaning(name), Some(Meaning::End(_)))
        }
    }
}

#[derive(Clone)]
pub struct Clock {
    pub start: When,
    pub end: Option<When>,
    pub numbering: Option<Numbering>,
    /// A column of offsets or of abbreviations such as EDT.
    pub suffixes: Option<usize>,
    pub flag: Option<Flag>,
    /// Where the times lie in their intervals, if the table says.
    pub edge: Option<Edge>,
    /// The length of an interval that is alone in its file, if the header is known to have one.
    pub lone_length: Option<Span>,
    /// Whether the table is a known provider's, whose times start their intervals unless it says
    /// otherwise.
    pub is_providers: bool,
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
    Hour,
    Period,
    Minute,
}

struct TimeColumn<'a> {
    column: &'a Column<'a>,
    role: Role,
    /// `None` if its name does not say.
    edge: Option<Edge>,
    zone: Option<TimeZone>,
    /// That of its first time.
    suffix: Option<Suffix>,
    is_bookkeeping: bool,
}

/// The best ones first: those with local offsets, those in UTC, then those that name a zone.
struct TimeColumns<'a>(Vec<TimeColumn<'a>>);

impl Clock {
    pub fn find(table: &Table) -> Result<Self, Cause> {
        let mut found = TimeColumns::of(table)?;
        let zone_column = (table.column("timezone tz utcoffset offset zeitzone"))
            .or_else(|| table.columns.iter().find(|column| holds_seasons(column)));
        let flag = table.columns.iter().find_map(Flag::of);
        let columns = found.0.iter().map(|c| c.column).chain(zone_column).map(|c| c.index);
        let columns = columns.chain(flag.map(|flag| flag.column)).collect();
        found.0.retain(|column| !column.is_bookkeeping);

        let (date, time) = (found.better_end().map(|end| (end, None)))
            .or_else(|| found.timed(Edge::Start))
            .or_else(|| found.timed(Edge::End).filter(|_| found.only_ends_have_times()))
            .or_else(|| found.date(Edge::Start).map(|date| (date, None)))
            .ok_or(Cause::NoTable)?;
        let numbering = found.numbering().filter(|_| date.role == Role::Date && time.is_none());
        let finest = time.or(numbering.map(|(numbers, _)| numbers)).unwrap_or(date);
        let edge = finest.edge.filter(|_| finest.role != Role::Date);
        let edge = edge.or_else(|| found.ends_a_range(finest, table).then_some(Edge::End));

        let zone_name = zone_column.and_then(|c| c.sample.iter().all_equal_value().ok());
        let named_zone = zone_name.filter(|name| name.contains('/')).and_then(|n| zones::find(n));
        let suffixes = zone_column.filter(|_| named_zone.is_none());
        let zone = finest.zone.clone().or(date.zone.clone()).or(named_zone);
        Ok(Self {
            start: When::of(date, time),
            end: found.end(date).filter(|_| {
                edge != Some(Edge::End) && finest.side() == Edge::Start && numbering.is_none()
            }),
            numbering: numbering.map(|(_, numbering)| numbering),
            suffixes: suffixes.map(|column| column.index),
            flag,
            edge,
            lone_length: match headers::meaning(finest.column.name) {
                Some(Meaning::End(length)) => Some(length),
                _ => None,
            },
            is_providers: false,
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
        // A known end at midnight looks like a bare date. Beside other times, it is one.
        let is_alone = found.len() == 1;
        for column in found.iter_mut().filter(|column| column.role == Role::Date) {
            if let Some(Meaning::End(_)) = headers::meaning(column.column.name) {
                if is_alone { column.role = Role::DateAndTime } else { column.edge = None }
            }
        }
        // A provider works its UTC column out from the local one, and errs in the repeated hour.
        let is_local = |c: &TimeColumn| c.suffix.is_some_and(|s| s != Suffix::Offset(Offset::UTC));
        found.sort_by_key(|c| (!is_local(c), !c.is_exact(), c.zone.is_none()));
        Ok(Self(found))
    }

    fn all(&self, role: Role, edge: Edge) -> impl Iterator<Item = &TimeColumn<'a>> {
        self.0.iter().filter(move |column| column.role == role && column.side() == edge)
    }

    fn first(&self, role: Role, edge: Edge) -> Option<&TimeColumn<'a>> {
        self.all(role, edge).next()
    }

    /// A column of ends beside a column that is not named as the start, and may be the same end:
    /// because its times are the same, or are in another zone.
    fn better_end(&self) -> Option<&TimeColumn<'a>> {
        let other = self.first(Role::DateAndTime, Edge::Start).filter(|c| c.edge.is_none())?;
        self.all(Role::DateAndTime, Edge::End).find(|end| {
            end.column.sample == other.column.sample
                || (end.is_exact() && end.suffix.is_none() && !other.is_exact())
        })
    }

    /// Whether a column of ranges such as `00:00 - 00:15` shows that `times` are their ends.
    fn ends_a_range(&self, times: &TimeColumn, table: &Table) -> bool {
        let of_day = |stamp: Stamp| stamp.seconds.map(|seconds| seconds % SECONDS_A_DAY);
        let mut ranges = self.0.iter().filter(|c| c.role == Role::Time && c.zone == times.zone);
        times.role == Role::DateAndTime
            && ranges.any(|ranges| {
                table.rows().iter().take(3).all(|row| {
                    let range = time::parse(row.cell(ranges.column.index), Dash::Range);
                    let end = range.and_then(|(_, end)| of_day(end?));
                    end.is_some() && end == stamp(row.cell(times.column.index)).and_then(of_day)
                })
            })
    }

    /// Hours, perhaps with a column that divides them, or else periods.
    fn numbering(&self) -> Option<(&TimeColumn<'a>, Numbering)> {
        let with = |role| self.0.iter().find(|column| column.role == role);
        let (hours, periods) = (with(Role::Hour), with(Role::Period));
        // Periods that are numbered through the day do not need the hour.
        let hours = hours.filter(|hours| {
            periods.is_none_or(|periods| {
                let mut numbers = periods.column.sample.iter().filter_map(|c| numbered::count(c));
                periods.column.sample == hours.column.sample || numbers.all(|number| number <= 12)
            })
        });
        let parts = periods.filter(|p| hours.is_none_or(|h| h.column.sample != p.column.sample));
        let part = (with(Role::Minute).map(|minutes| Part::Minute(minutes.column.index)))
            .or(parts.map(|parts| Part::Interval(parts.column.index)));
        let numbers = hours.or(periods)?;
        let numbering = Numbering {
            column: numbers.column.index,
            counts_hours: hours.is_some(),
            length: periods.and_then(|periods| match headers::meaning(periods.column.name) {
                Some(Meaning::Period(length)) => Some(length),
                _ => None,
            }),
            part: part.filter(|_| hours.is_some()),
        };
        Some((numbers, numbering))
    }

    /// One column of dates may serve both the start and the end.
    fn date(&self, edge: Edge) -> Option<&TimeColumn<'a>> {
        self.first(Role::Date, edge).or(self.0.iter().find(|column| column.role == Role::Date))
    }

    /// A column of dates and times, or one of each.
    fn timed(&self, edge: Edge) -> Option<(&TimeColumn<'a>, Option<&TimeColumn<'a>>)> {
        let whole = self.first(Role::DateAndTime, edge).map(|whole| (whole, None));
        whole.or_else(|| {
            // A time in UTC may belong to another date than the local one.
            let date = self.date(edge)?;
            let time = self.all(Role::Time, edge).min_by_key(|time| time.zone != date.zone)?;
            Some((date, Some(time)))
        })
    }

    /// A start at midnight looks like a bare date, and is still the start beside a whole end.
    fn only_ends_have_times(&self) -> bool {
        self.first(Role::Date, Edge::Start).is_none() || self.first(Role::Time, Edge::End).is_some()
    }

    fn end(&self, start: &TimeColumn) -> Option<When> {
        // A wall clock in another zone than the start's would be misread.
        let is_comparable =
            |c: &TimeColumn| c.suffix.is_some() || c.zone.is_none() || c.zone == start.zone;
        let is_whole_end = |c: &TimeColumn| c.side() == Edge::End && c.role == Role::DateAndTime;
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
        let is_named = words::has_part(column.name, TIME_NAMES);
        let is_count = |cell: &str| numbered::count(cell).is_some_and(|count| count <= 300);
        let role = if Flag::of(column).is_some() {
            return None;
        } else if let Some(role) = counted(column.name).filter(|_| column.is_mostly(is_count)) {
            role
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
        Self {
            column,
            role,
            edge: [Edge::Start, Edge::End].into_iter().find(|&edge| names_edge(column.name, edge)),
            zone: zones::find(&column.heading()),
            suffix: first.and_then(|start| start.zone),
            is_bookkeeping: is_bookkeeping(column.name),
        }
    }

    /// A time that is not named as an end may be the start.
    fn side(&self) -> Edge {
        self.edge.unwrap_or(Edge::Start)
    }

    fn is_exact(&self) -> bool {
        self.suffix.is_some() || self.zone == Some(TimeZone::UTC)
    }

    fn has_date(&self) -> bool {
        matches!(self.role, Role::DateAndTime | Role::Date)
    }
}

/// What a column of this name counts, if it holds small whole numbers.
fn counted(name: &str) -> Option<Role> {
    if let Some(Meaning::Period(_)) = headers::meaning(name) {
        return Some(Role::Period);
    }
    // Neither `price per hour` nor `interval (minutes)` numbers anything.
    let is_amount = words::has_word(name, "per min mins minutes length duration")
        || crate::unit::kind_in_name(name).is_some();
    // A `quarter hour` is a period.
    let roles = [("quarter half", Role::Period), (HOUR_WORDS, Role::Hour)];
    let mut roles =
        roles.into_iter().chain([(PERIOD_WORDS, Role::Period), (MINUTE_WORDS, Role::Minute)]);
    roles.find(|(names, _)| !is_amount && words::has_word(name, names)).map(|(_, role)| role)
}

/// Whether a field of JSON or XML says when its record applies.
pub fn tells_time(name: &str, text: &str) -> bool {
    let may_be_time =
        || name.is_empty() || words::has_part(name, TIME_NAMES) || number::parse(text).is_none();
    let is_time = (stamp(text).is_some() && may_be_time())
        || (numbered::count(text).is_some() && counted(name).is_some());
    is_time && !is_bookkeeping(name)
}

pub fn is_bookkeeping(name: &str) -> bool {
    words::has_part(name, BOOKKEEPING)
}

/// Whether a column holds only names such as CET and CEST. By themselves, `WEST` and `EST` are more
/// likely places.
fn holds_seasons(column: &Column) -> bool {
    let is_season = |cell: &&str| cell.starts_with(char::is_alphabetic) && cell.len() > 1;
    let is_place =
        |cell: &&str| ["WEST", "EST"].iter().any(|place| place.eq_ignore_ascii_case(cell));
    column.sample.iter().all(|cell| is_season(cell) && Suffix::parse(cell).is_some())
        && !column.sample.iter().all(is_place)
}

/// From a title such as `All times in UTC`, but not from `Exported 2026-01-31 12:00 UTC`.
fn zone_in_titles(table: &Table) -> Option<TimeZone> {
    let titles = table.titles.iter().map(|row| row.cells().join(" "));
    titles
        .filter(|title| words::has_part(title, "timezone times hours zeitzone zeiten fuseau"))
        .find_map(|title| zones::find(&title))
}

fn order_in_name(name: &str) -> Option<DateOrder> {
    let name = words::fold(name);
    let orders = [("ddmmyy", DateOrder::DayFirst), ("mmddyy", DateOrder::MonthFirst)];
    orders.into_iter().find(|(pattern, _)| name.contains(pattern)).map(|(_, order)| order)
}
