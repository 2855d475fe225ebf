//! Writes random signals around both clock changes in local time, and reads them back.

use ebbtide_scheduler::{Instant, Interval, Span};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::try_read;

const ZONES: [&str; 5] =
    ["Europe/Berlin", "Europe/London", "America/New_York", "Australia/Sydney", "Europe/Helsinki"];
const FORMATS: [&str; 6] = [
    "%F %H:%M",
    "%d.%m.%Y %T",
    "%b %-d, %Y %-I:%M %p",
    "%-m/%-d/%Y %-I:%M:%S %p",
    "%F;%H:%M",
    "%FT%T%:z",
];

#[derive(Debug)]
struct Case {
    zone: &'static str,
    intervals: Vec<Interval>,
}

/// From at least two hours before a clock change to at least two hours after it.
fn cases(zones: &'static [&'static str]) -> impl Strategy<Value = Case> {
    let cents = prop::collection::vec(-50_000..400_000_i32, 160);
    let extent = (select(&[15, 30, 60][..]), 2..20_i64, 2..20_i64);
    (select(zones), 2008..2035_i16, 0..2_usize, extent, cents).prop_map(
        |(zone, year, change, (minutes, before, after), cents)| {
            let new_year: Timestamp = format!("{year}-01-01T00:00Z").parse().expect("a time");
            let rules = TimeZone::get(zone).expect("a zone");
            let change = rules.following(new_year).nth(change).expect("two changes a year");
            let first = Instant::from(change.timestamp()) - Span::from_hours(before);
            let intervals = (0..(before + after) * 60 / minutes).zip(cents).map(|(step, cents)| {
                let start = first + Span::from_mins(step * minutes);
                let value = f64::from(cents) / 100.0;
                Interval { start, end: start + Span::from_mins(minutes), value }
            });
            Case { zone, intervals: intervals.collect() }
        },
    )
}

impl Case {
    fn local(&self, instant: Instant, format: &str) -> String {
        let zone = TimeZone::get(self.zone).expect("a zone");
        instant.timestamp().to_zoned_datetime(zone).strftime(format).to_string()
    }

    fn check(&self, header: &str, rows: Vec<String>, settings: &str) -> Result<(), TestCaseError> {
        let file = format!("{header}\n{}\n", rows.join("\n"));
        let reading = try_read(&file, settings)?;
        prop_assert_eq!(reading.series[0].signal.intervals(), &self.intervals, "{}", file);
        Ok(())
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_table_of_starts_survives_in_either_row_order(
        case in cases(&ZONES),
        format in select(&FORMATS[..]),
        mark in select(&[".", ","][..]),
        newest_first: bool,
    ) {
        let row = |i: &Interval| {
            format!("{};{}", case.local(i.start, format), i.value.to_string().replace('.', mark))
        };
        let mut rows: Vec<_> = case.intervals.iter().map(row).collect();
        if newest_first {
            rows.reverse();
        }
        let header = if format.contains(';') { "date;time;EUR/MWh" } else { "time;EUR/MWh" };
        case.check(header, rows, &format!("timezone = '{}'\ndate_order = 'mdy'", case.zone))?;
    }

    #[test]
    fn a_table_with_offsets_survives_any_shuffle(
        case in cases(&ZONES),
        order in Just((0..160).collect::<Vec<usize>>()).prop_shuffle(),
    ) {
        let shuffled = order.into_iter().filter_map(|index| case.intervals.get(index));
        let rows = shuffled.map(|i| format!("{},{}", case.local(i.start, "%F %T%:z"), i.value));
        case.check("time,EUR/MWh", rows.collect(), "")?;
    }

    #[test]
    fn ranges_survive_whichever_clock_their_ends_are_read_from(
        case in cases(&ZONES[..1]),
        by_the_starts_clock: bool,
        format in select(&["%d.%m.%Y %H:%M", "%d/%m/%Y %T"][..]),
    ) {
        let row = |i: &Interval| {
            let start = case.local(i.start, format);
            let offset = TimeZone::get(case.zone).unwrap().to_offset(i.start.timestamp());
            let end = match by_the_starts_clock {
                true => offset.to_datetime(i.end.timestamp()).strftime(format).to_string(),
                false => case.local(i.end, format),
            };
            format!("{start} - {end},{},EUR", i.value)
        };
        let header = "MTU (CET/CEST),Day-ahead Price [EUR/MWh],Currency,BZN|FR";
        case.check(header, case.intervals.iter().map(row).collect(), "")?;
    }
}
