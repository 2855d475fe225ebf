//! Layouts of markets that have no provider of their own.

use itertools::Itertools;

use crate::tables::assert_all_read;
use crate::{accepted, assert_refused, fixture, outline};

const BERLIN: &str = "timezone = 'Europe/Berlin'";

#[test]
fn each_markets_file_gives_its_values_at_their_times() {
    let mut cases = csv::Reader::from_reader(&include_bytes!("markets.csv")[..]);
    for case in cases.deserialize::<(String, String, String, String, u32, String)>() {
        let (file, options, unit, start, minutes, values) = case.unwrap();
        let length = ebbtide_scheduler::Span::from_mins(minutes.into());
        let values = values.split(' ').map(|value| format!("{length}={value}")).join(" ");
        let reading = accepted(fixture(&file), &options.replace("; ", "\n"));
        assert_eq!(outline(&reading), format!("{unit} {start} {values}"), "{file}");
        assert_eq!(reading.series[0].doubts, [], "{file}");
    }
}

#[test]
fn several_lists_are_offered_by_name_and_none_is_taken_unasked() {
    assert_refused(fixture("json_zones.json"), "unit = 'EUR/MWh'", "`ee price`, `fi price`");
    assert_refused(fixture("json_price_kinds.json"), "unit = 'EUR/kWh'", "base_with_vat");
    let named_by_a_field = r#"{"areas": [
        {"area": "north", "unit": "EUR/MWh", "points": [{"time": "2026-01-13T09:00Z", "price": 5}]},
        {"area": "south", "unit": "ct/kWh", "points": [{"time": "2026-01-13T09:00Z", "price": 6}]}
    ]}"#;
    assert_refused(named_by_a_field, "", "several series");
    let south = accepted(named_by_a_field, "series = 'south'");
    assert_eq!(outline(&south), "EUR/MWh 2026-01-13T09:00:00Z 1h=60");
}

#[test]
fn no_option_turns_another_quantity_into_a_price() {
    assert_refused(fixture("power_limit_as_price.csv"), "unit = 'EUR/MWh'", "no column of prices");
    for header in ["load [MW]", "energy (kWh)", "temperature (°C)", "EUA (EUR/t)", "share (%)"] {
        let table = format!("time,{header}\n2026-01-13T09:00Z,50\n");
        assert_refused(table, "unit = 'EUR/MWh'", "no column of prices");
    }
}

#[test]
fn times_that_may_end_their_intervals_are_refused_until_the_user_says() {
    let rows =
        (1..=24).map(|hour| format!("2026-01-{}T{:02}:00Z,{hour}\n", 13 + hour / 24, hour % 24));
    let table = format!("time,EUR/MWh\n{}", rows.format(""));
    assert_refused(&table, "", "--stamps end or --stamps start");
    for (stamps, start) in [("end", "T00:00:00Z 1h=1 "), ("start", "T01:00:00Z 1h=1 ")] {
        assert!(outline(&accepted(&table, &format!("stamps = '{stamps}'"))).contains(start));
    }
}

#[test]
fn periods_of_unclear_length_are_refused_until_the_user_says() {
    let (file, london) = (fixture("half_day_periods.csv"), "timezone = 'Europe/London'");
    assert_refused(&file, london, "--interval");
    for length in ["30m", "1h"] {
        let reading = accepted(&file, &format!("{london}\ninterval = '{length}'"));
        let start = format!("GBP/MWh 2026-06-12T23:00:00Z {length}=61 {length}=62 ");
        assert!(outline(&reading).starts_with(&start), "{}", outline(&reading));
    }
    assert_refused("time,EUR/MWh\n2026-01-13T09:15Z,50\n", "", "--interval");
}

#[test]
fn hours_may_be_columns_or_be_divided_by_another_column() {
    let tables = [
        "day,00:00,00:30,01:00,01:30,mean|2026-01-13,11,12,13,14,12.5",
        "date,00:00,00:30,mean,01:00,01:30|2026-01-13,11,12,11.5,13,14",
        "date,hour,minute,price|2026-01-13,0,0,11|2026-01-13,0,30,12|2026-01-13,1,0,13|2026-01-13,1,30,14",
        "date,hour ending,interval,price|2026-01-13,1,1,11|2026-01-13,1,2,12|2026-01-13,2,1,13|2026-01-13,2,2,14",
    ];
    let expected = "EUR/MWh 2026-01-12T23:00:00Z 30m=11 30m=12 30m=13 30m=14";
    assert_all_read(&format!("{BERLIN}\nunit = 'EUR/MWh'"), expected, &tables);
}

#[test]
fn a_flag_or_a_label_tells_the_passes_of_the_repeated_hour_apart_in_any_order() {
    let tables = [
        "date,time,EUR/MWh|2026-10-25,01:00,11|2026-10-25,2B:00,13|2026-10-25,2A:00,12|2026-10-25,03:00,14",
        "time,DST,EUR/MWh|2026-10-25 01:00,yes,11|2026-10-25 02:00,no,13|2026-10-25 02:00,yes,12|2026-10-25 03:00,no,14",
        "time,repeated,EUR/MWh|2026-10-25 01:00,N,11|2026-10-25 02:00,Y,13|2026-10-25 02:00,N,12|2026-10-25 03:00,N,14",
        "time,zone,EUR/MWh|2026-10-25 01:00,CEST,11|2026-10-25 02:00,CET,13|2026-10-25 02:00,CEST,12|2026-10-25 03:00,CET,14",
    ];
    assert_all_read(BERLIN, "EUR/MWh 2026-10-24T23:00:00Z 1h=11 1h=12 1h=13 1h=14", &tables);
}
