//! Reads a table of the meter's readings.

use std::collections::BTreeMap;

use ebbtide_scheduler::{Instant, Span};
use ebbtide_signals::{Edge, Moment, Row, names_edge, open_grids, plain_number};
use itertools::Itertools;
use jiff::tz::TimeZone;

use super::Reading;
use crate::centre::MAX_AMOUNT;

/// Each row's stated end and its watts, by its time.
type Values = BTreeMap<Instant, (Option<Instant>, Option<f64>)>;

/// A table with times in its first column. Each row has the mean power since the row before, unless
/// the header says that rows have a start or an end.
pub fn read(bytes: &[u8], zone: Option<&TimeZone>) -> Result<Vec<Reading>, String> {
    let grids = open_grids(bytes).map_err(|error| error.to_string())?;
    let grid = grids.first().ok_or("it is empty")?;
    let mut rows = grid.rows();
    let header = rows.find(|&row| !power_columns(row).is_empty());
    let header = header.ok_or("no column is headed W, kW or MW; begin it like `time,kW`")?;
    let [(column, factor)] = power_columns(header)[..] else {
        return Err("several columns hold a power; keep only that of the whole centre".into());
    };
    let mut rows = rows.collect_vec();
    let (starts, ends) = time_columns(header, &rows);
    let (times, ends) = (starts.or(ends).unwrap_or(0), starts.and(ends));
    // Only the order of the rows tells apart the passes of the hour that autumn repeats.
    let wall = |row: Option<&Row>| Some(Moment::parse(row?.cell(times)).ok()?.wall);
    if wall(rows.first()).zip(wall(rows.last())).is_some_and(|(first, last)| first > last) {
        rows.reverse();
    }
    let counts = rows.iter().counts_by(|row| row.cell(times));
    let (mark, mut values) = (grid.decimal_mark(), Values::new());
    for row in &rows {
        let at_line = |cause: String| format!("line {}: {cause}", row.line);
        let mut passes = instants(row.cell(times), zone).map_err(at_line)?;
        let end = ends.map(|ends| row.cell(ends)).filter(|cell| !cell.is_empty());
        let end = end.map(|cell| instants(cell, zone)).transpose().map_err(at_line)?;
        if counts[row.cell(times)] == 1 && end.is_some_and(|[end, _]| end > passes[1]) {
            passes.reverse();
        }
        let time = passes.into_iter().find(|time| !values.contains_key(time));
        let time = time.ok_or_else(|| at_line("its time is repeated".into()))?;
        let end = end.map(|ends| ends.into_iter().find(|&end| end > time).ok_or(()));
        let end =
            end.transpose().map_err(|()| at_line("it does not end after its start".into()))?;
        let cell = row.cell(column);
        let value = plain_number(cell, mark).map_err(|cause| at_line(cause.to_string()))?;
        let watts = value.map(|value| value * factor).filter(|it| it.abs() <= MAX_AMOUNT as f64);
        if watts.is_none() && !cell.is_empty() {
            return Err(at_line(format!("`{cell}` is not a power")));
        } else if row.cells().skip(header.width()).any(|cell| !cell.is_empty()) {
            return Err(at_line("it has more cells than the header".into()));
        }
        values.insert(time, (end, watts));
    }
    let readings = readings(&values, if starts.is_some() { Edge::Start } else { Edge::End });
    Some(readings).filter(|it| !it.is_empty()).ok_or("it holds no reading".into())
}

/// The columns of the rows' starts and of their ends, as far as the header names them.
fn time_columns(header: Row, rows: &[Row]) -> (Option<usize>, Option<usize>) {
    let wall = |row: usize, column| Some(Moment::parse(rows.get(row)?.cell(column)).ok()?.wall);
    // `kWh to date` holds no times, and `billing period end` the same one throughout.
    let has_times = |&column: &usize| wall(0, column).is_some_and(|it| Some(it) != wall(1, column));
    let named = |edge, other| {
        let is_named =
            |&it: &usize| names_edge(header.cell(it), edge) && !names_edge(header.cell(it), other);
        (0..header.width()).filter(is_named).find(has_times)
    };
    match (named(Edge::Start, Edge::End), named(Edge::End, Edge::Start)) {
        (None, Some(1)) if has_times(&0) && wall(0, 0) != wall(0, 1) => (Some(0), Some(1)),
        (None, Some(_)) if wall(0, 0).is_some() => (None, None),
        named => named,
    }
}

/// `edge` says where the times lie in their intervals.
fn readings(values: &Values, edge: Edge) -> Vec<Reading> {
    let gaps = values.keys().tuple_windows().map(|(&a, &b)| b - a).sorted().collect_vec();
    // A longer gap is a hole in the readings.
    let usual = gaps.get(gaps.len().saturating_sub(1) / 2).copied().unwrap_or(Span::from_mins(1));
    let reading = |(&time, &(end, watts)): (&Instant, &(Option<Instant>, Option<f64>))| {
        let is_near = |other: &Instant| time.max(*other) - time.min(*other) < usual * 1.5;
        let before = values.range(..time).next_back().map(|it| *it.0);
        let after = values.range(time..).nth(1).map(|it| *it.0);
        let (start, end) = match (edge, end) {
            (Edge::End, _) => (before.filter(is_near).unwrap_or(time - usual), time),
            (Edge::Start, None) => (time, after.filter(is_near).unwrap_or(time + usual)),
            // 10:14 may name the last minute of a quarter of an hour.
            (Edge::Start, Some(end)) => {
                let is_close = |it: &Instant| *it <= end + Span::from_mins(1).min(usual * 0.5);
                let as_usual = Some(end.max(time + usual)).filter(is_close);
                (time, after.filter(is_close).or(as_usual).unwrap_or(end))
            }
        };
        Some(Reading { start, end, watts: watts? })
    };
    values.iter().filter_map(reading).collect()
}

/// Each with the watts in its unit.
fn power_columns(header: Row) -> Vec<(usize, f64)> {
    let unit = |words: (&str, &str)| match words {
        (_, "kW" | "kw" | "KW") | ("k" | "K", "W" | "w") => Some(1e3),
        (_, "MW" | "mw") | ("M", "W") => Some(1e6),
        (_, "W" | "w") => Some(1.0),
        _ => None,
    };
    let unit_in = |cell: &str| {
        let words = cell.split(|it: char| !it.is_alphanumeric());
        [""].into_iter().chain(words).tuple_windows().find_map(unit)
    };
    header.cells().enumerate().filter_map(|(index, cell)| Some((index, unit_in(cell)?))).collect()
}

/// The two differ in the hour that a change of clocks repeats.
fn instants(text: &str, zone: Option<&TimeZone>) -> Result<[Instant; 2], String> {
    let moment = Moment::parse(text).map_err(|_| {
        format!("`{text}` is not a clear time; write it like 2026-01-15T17:00:00+01:00")
    })?;
    if let Some(instant) = moment.instant() {
        return Ok([instant; 2]);
    }
    let zone = zone.ok_or(format!("`{text}` has no offset; set `timezone` in site.toml"))?;
    let time = zone.to_ambiguous_timestamp(moment.wall);
    let (earlier, later) = time.earlier().ok().zip(time.later().ok()).ok_or("no such time")?;
    Ok([earlier.into(), later.into()])
}

#[cfg(test)]
mod tests {
    use super::super::tests::time;
    use super::*;

    #[test]
    fn a_table_reads_the_same_however_it_was_saved() {
        let clean = "time,kW\n2026-10-25T00:45Z,1.5\n2026-10-25T01:00Z,2\n2026-10-25T01:15Z,3\n";
        let typed = "\u{feff}Main meter\r\nZeit;Leistung [W];\r\n25.10.2026 02:45;1500,0;\r\n\
                     2026-10-25T01:00Z;2000\r\n2026-10-25T02:15+01:00;3000";
        let readings = read(clean.as_bytes(), None).unwrap();
        assert_eq!(
            readings[0],
            Reading { start: time("00:30"), end: time("00:45"), watts: 1500.0 }
        );
        assert_eq!(
            read(typed.as_bytes(), TimeZone::get("Europe/Berlin").ok().as_ref()),
            Ok(readings)
        );
    }

    /// In Berlin, on the day on which 03:00 becomes 02:00. `@` is that day, and `|` ends a line.
    fn assert_read(tables: &[&str], times: [&str; 3]) {
        let [a, b, c] = times.map(time);
        let expected = [(a, b, 1e3), (b, c, 2e3)];
        let expected = expected.map(|(start, end, watts)| Reading { start, end, watts });
        for table in tables {
            let text = table.replace('@', "2026-10-25 ").replace('|', "\n");
            let readings = read(text.as_bytes(), TimeZone::get("Europe/Berlin").ok().as_ref());
            assert_eq!(readings, Ok(expected.into()), "{table}");
        }
    }

    #[test]
    fn a_header_may_say_that_rows_have_a_start_or_an_end() {
        let uneven = [
            "start,end,kW|@10:00,@10:15,1|@10:15,@11:00,2",
            "time,until,kW|@10:00,@10:14,1|@10:15,@11:00,2",
            "K W,Bis,Von|2,@11:00,@10:15|1,@10:15,@10:00",
        ];
        assert_read(&uneven, ["09:00", "09:15", "10:00"]);
        let even = [
            "from,kW|@10:00,1|@10:15,2",
            "from,to,kW|@10:00,@10:14,1|@10:15,@10:29,2",
            "from,to,kW|@10:00,10:15,1|@10:15,10:30,2",
            "from,to,kW|@10:00,@10:15,1|@10:15,,2",
            "interval end,kW|@10:15,1|@10:30,2",
            "time,interval end,kW|@10:15,@10:15,1|@10:30,@10:30,2",
            "time (from May to June),kW|@10:15,1|@10:30,2",
            "time,kW,billing period end,kWh to date|@10:15,1,@23:00,5|@10:30,2,@23:00,6",
        ];
        assert_read(&even, ["09:00", "09:15", "09:30"]);
        let second_pass = ["from,to,kW|@02:45,@03:00,1|@03:00,@03:15,2"];
        assert_read(&second_pass, ["01:45", "02:00", "02:15"]);
        let newest_first = ["from,to,kW|@02:30,@02:00,2|@02:00,@02:30,1"];
        let sorted = ["from,to,kW|@02:00,@02:30,1|@02:30,@02:00,2"];
        assert_read(&[newest_first, sorted].concat(), ["00:00", "00:30", "01:00"]);
    }

    #[test]
    fn a_table_that_could_mean_something_else_is_refused() {
        for (text, cause) in [
            ("time,kWh\n2026-10-25T00:45Z,1\n", "no column is headed"),
            ("time,hall kW,cooling kW\n2026-10-25T00:45Z,1,2\n", "several columns"),
            ("time,kW\n2026-10-25 00:45,1\n", "line 2: `2026-10-25 00:45` has no offset"),
            ("time,kW\n2026-10-25T00:45Z,1\n2026-10-25T00:45Z,2\n", "line 3: its time"),
            ("time,kW\n2026-10-25T00:45Z,#REF!\n", "is not a power"),
            ("from,to,kW\n2026-10-25T00:45Z,2026-10-25T00:30Z,1\n", "does not end after"),
        ] {
            let refusal = read(text.as_bytes(), None).unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}
