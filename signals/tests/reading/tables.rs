//! Tables as people type them and spreadsheets save them.

use ebbtide_signals::read_from_folder;

use crate::{accepted, assert_refused, assert_warns, fixture, options, outline};

const BERLIN: &str = "timezone = 'Europe/Berlin'";
const TWO_HOURS: &str = "EUR/MWh 2026-01-13T09:00:00Z 1h=1234.5 1h=-7";

/// Each table has `|` for its line ends.
#[track_caller]
pub fn assert_all_read(settings: &str, expected: &str, tables: &[&str]) {
    for table in tables {
        let reading = crate::try_read(table.replace('|', "\n") + "\n", settings);
        let seen = reading.map(|reading| (outline(&reading), reading.warnings));
        assert_eq!(seen, Ok((expected.into(), vec![])), "{table}");
    }
}

#[test]
fn separators_and_number_spellings_make_no_difference() {
    let tables = [
        "time,price (EUR/MWh)|2026-01-13 10:00,1234.5|2026-01-13 11:00,-7",
        "time;price (EUR/MWh)|2026-01-13 10:00;1.234,5|2026-01-13 11:00;-7",
        "time\tprice (EUR/MWh)|2026-01-13 10:00\t1 234,5|2026-01-13 11:00\t−7",
        "time, price (EUR/MWh)|2026-01-13 10:00, \"1,234.5\"|2026-01-13 11:00, (7)",
        "sep=;|time;ct/kWh|2026-01-13 10:00;123,45|2026-01-13 11:00;-0,7",
        "time,price_eur_per_kwh|2026-01-13 10:00,1.2345|2026-01-13 11:00,-7e-3",
        "time,price|2026-01-13 10:00,1234.5 €/MWh|2026-01-13 11:00,-7 €/MWh",
        "time,value,unit|2026-01-13 10:00,1234.5,EUR/MWh|2026-01-13 11:00,-7,EUR/MWh",
        "time,cents/kWh,currency|2026-01-13 10:00,123.45,EUR|2026-01-13 11:00,-0.7,EUR",
    ];
    assert_all_read(BERLIN, TWO_HOURS, &tables);
}

#[test]
fn times_may_be_spread_over_columns_in_any_order() {
    let tables = [
        "EUR/MWh,TIME,DATE|-7,11:00,13/01/2026|1234.5,10:00,13/01/2026",
        "date,hour,EUR/MWh|1/13/2026,0,|1/13/2026,10,1234.5|1/13/2026,11,-7",
        "date,time,EUR/MWh|13.01.26,10:00-11:00,1234.5|13.01.26,11:00-12:00,-7",
        "time,EUR/MWh|2026-01-13 10:00-11:00,1234.5|2026-01-13 11:00-12:00,-7",
        "time,EUR/MWh|2026-01-13 04:00-05:00,1234.5|2026-01-13 05:00-05:00,-7",
        "date,hours,EUR/MWh,note|2026-01-13,10 - 11,1234.5,|2026-01-13,11 - 12,-7,a 5\" pipe",
        "date,from,to,EUR/MWh|46035,10:00,10:59,1234.5|46035,11:00,11:59,-7",
        "end,start,EUR/MWh|2026-01-13 11:00,2026-01-13 10:00,1234.5|2026-01-13 12:00,2026-01-13 11:00,-7",
        "interval end,EUR/MWh|2026-01-13 11:00,1234.5|2026-01-13 12:00,-7",
        "updated,timestamp,EUR/MWh|2026-01-12 13:00Z,1768294800,1234.5|2026-01-12 13:00Z,1768298400,-7",
        ",EUR/MWh|2026-01-13 10:00:00+01:00,1234.5|2026-01-13 11:00:00+01:00,-7",
        "time,time zone,EUR/MWh|2026-01-13 04:00,EST,1234.5|2026-01-13 05:00,EST,-7",
    ];
    for table in tables {
        assert_eq!(outline(&accepted(table.replace('|', "\n"), BERLIN)), TWO_HOURS, "{table}");
    }
}

#[test]
fn an_end_at_which_the_next_row_starts_is_no_last_moment() {
    let read = |times: [&str; 3], expected: &str| {
        let [a, b, c] = times.map(|time| format!("2026-01-13T{time}Z"));
        let table = format!("start,end,EUR/MWh|{a},{b},1|{b},{c},2");
        assert_all_read("", &format!("EUR/MWh {a} {expected}"), &[&table]);
    };
    read(["10:00:00", "10:14:00", "10:30:00"], "14m=1 16m=2");
    read(["10:00:55", "10:00:59", "11:00:59"], "4s=1 1h=2");
    read(["10:00:00", "11:00:00", "11:59:59"], "1h=1 1h=2");
}

#[test]
fn an_end_just_before_the_next_start_is_a_last_moment() {
    let read = |rows: &str, expected: &str| {
        let table = format!("start,end,EUR/MWh|{rows}").replace('@', "2026-01-13T");
        assert_all_read("", &format!("EUR/MWh 2026-01-13T{expected}"), &[&table]);
    };
    read("@10:00Z,@10:04Z,1|@10:05Z,@10:09Z,2|@10:10Z,@10:14Z,3", "10:00:00Z 5m=1 5m=2 5m=3");
    read("@10:00:59Z,@10:59:59Z,1|@11:00Z,@11:59:59Z,2", "10:00:59Z 59m 1s=1 1h=2");
    read("@11:00+01:00,@11:14+01:00,1|@10:14Z,@10:30Z,2", "10:00:00Z 14m=1 16m=2");

    let spring = |end: fn(u8) -> String| {
        let rows = (0..23).map(|hour| format!("2026-03-29,{hour:02}:00-{},{hour}\n", end(hour)));
        outline(&accepted(format!("date,time,EUR/MWh\n{}", rows.collect::<String>()), BERLIN))
    };
    assert_eq!(spring(|it| format!("{it:02}:59")), spring(|it| format!("{:02}:00", it + 1)));
}

#[test]
fn a_table_may_begin_within_the_repeated_hour() {
    let table = "time,EUR/MWh|@02:30,1|@02:45,2|@02:00,3|@02:15,4|@02:30,5|@02:45,6|@03:00,7";
    let expected = "EUR/MWh 2026-10-25T00:30:00Z 15m=1 15m=2 15m=3 15m=4 15m=5 15m=6 15m=7";
    assert_all_read(BERLIN, expected, &[&table.replace('@', "2026-10-25 ")]);
}

#[test]
fn what_surrounds_the_table_is_passed_over() {
    let rows = "2026-01-13 10:00,1234.5|2026-01-13 11:00,-7";
    let tables = [
        format!(
            "Prices; January|Exported:,2026-01-12 13:00 UTC||time,EUR/MWh|,|{rows}|Total,1227.5"
        ),
        format!("Prices in EUR/MWh|time,value|{rows}||Source: the utility"),
        format!("When,What|time,price|,EUR/MWh|{rows}"),
        format!("time,EUR/MWh|{}", rows.replace('|', "|time,EUR/MWh|")),
        format!(
            "time,EUR/MWh,load (MW),cost (EUR),note|{}",
            rows.replace('|', ",5,6,peak|") + ",5,6,low"
        ),
        r#"[{"start": "2026-01-13T10:00", "eur_per_mwh": 1234.5},
            {"start": "2026-01-13T11:00", "eur_per_mwh": -7}]"#
            .into(),
    ];
    assert_all_read(BERLIN, TWO_HOURS, &tables.each_ref().map(String::as_str));
}

#[test]
fn encodings_and_line_ends_make_no_difference() {
    let text = "Zeit;Börsenpreis €/MWh\n13.01.2026 10:00;1234,5\n13.01.2026 11:00;-7\n";
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let files: [Vec<u8>; 5] = [
        text.replace('\n', "\r").into(),
        format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        encoding_rs::WINDOWS_1252.encode(text).0.into(),
        utf16(&format!("\u{feff}{text}"), u16::to_le_bytes),
        utf16(&format!("\u{feff}{text}"), u16::to_be_bytes),
    ];
    for file in files {
        let reading = accepted(file, BERLIN);
        assert_eq!(reading.series[0].name, "Börsenpreis €/MWh");
        assert_eq!(outline(&reading), TWO_HOURS);
    }
    let unmarked: Vec<u8> = utf16(text, u16::to_le_bytes);
    assert_refused(unmarked, BERLIN, "UTF-16 without a byte order mark");
}

#[test]
fn a_currency_sign_survives_the_code_page_that_excel_saves_in() {
    use encoding_rs::{SHIFT_JIS, WINDOWS_1252};
    for (encoding, header, unit) in [
        (WINDOWS_1252, "time;€/MWh", "EUR/MWh"),
        (WINDOWS_1252, "time;price (€/MWh)", "EUR/MWh"),
        (WINDOWS_1252, "time;price (£/MWh)", "GBP/MWh"),
        (WINDOWS_1252, "time;£/MWh", "GBP/MWh"),
        (WINDOWS_1252, "time;price ¢/kWh", "USD/MWh"),
        (WINDOWS_1252, "tid;pris (öre/kWh)", "SEK/MWh"),
        (WINDOWS_1252, "tid;pris (NOK øre/kWh)", "NOK/MWh"),
        (WINDOWS_1252, "début;prix (c€/kWh)", "EUR/MWh"),
        (SHIFT_JIS, "日時;価格(円/kWh)", "JPY/MWh"),
    ] {
        let text = format!("{header}\n2026-01-13T09:00Z;50\n");
        let seen = crate::try_read(encoding.encode(&text).0, "");
        assert_eq!(
            seen.map(|r| r.series[0].signal.unit().to_string()),
            Ok(unit.into()),
            "{header}"
        );
    }
}

#[test]
fn a_zone_a_unit_and_the_order_of_day_and_month_are_never_guessed() {
    let table = "time,price\n01/02/2026 10:00,50\n";
    assert_refused(table, "", "line 2: `01/02/2026 10:00` may have the day or the month first");
    assert_refused(table, "date_order = 'dmy'", "--unit");
    assert_refused(table, "date_order = 'dmy'\nunit = 'EUR/MWh'", "--timezone");
    let reading = accepted(table, "date_order = 'mdy'\nunit = 'ct/kWh'\ntimezone = '-05:00'");
    assert_eq!(outline(&reading), "EUR/MWh 2026-01-02T15:00:00Z 1h=500");
}

#[test]
fn one_date_past_the_twelfth_settles_the_order_of_all() {
    let table = "time (UTC),EUR/MWh\n12/01/2026 23:00,50\n13/01/2026 00:00,60\n";
    assert_eq!(outline(&accepted(table, "")), "EUR/MWh 2026-01-12T23:00:00Z 1h=50 1h=60");
    assert_refused(format!("{table}01/14/2026 01:00,70\n"), "", "line 4");
}

#[test]
fn a_mark_before_three_digits_is_read_as_its_column_shows() {
    let table = |unit, a, b| format!("time;{unit}\n2026-01-13T09:00Z;{a}\n2026-01-13T10:00Z;{b}\n");
    let values = |table: String| outline(&accepted(table, "")).split_off(29);
    assert_eq!(values(table("EUR/MWh", "1.234", "99,5")), "1h=1234 1h=99.5");
    assert_eq!(values(table("EUR/MWh", "1.234", "99.5")), "1h=1.234 1h=99.5");
    assert_eq!(values(table("ct/kWh", "21,345", "19,125")), "1h=213.45 1h=191.25");
    assert_refused(table("EUR/MWh", "1.234", "990"), "", "line 2: `1.234` may have decimals or");
}

#[test]
fn what_a_file_states_wins_over_the_options_with_a_warning() {
    let table = "time (UTC),EUR/MWh\n2026-01-13 09:00,50\n";
    let reading = accepted(table, "timezone = 'Asia/Tokyo'\nunit = 'ct/kWh'");
    assert_eq!(outline(&reading), "EUR/MWh 2026-01-13T09:00:00Z 1h=50");
    assert_warns(&reading, "Asia/Tokyo is not applied");
    assert_warns(&reading, "ct/kWh is not applied");
}

#[test]
fn a_table_without_a_header_needs_the_options() {
    let rows = "2026-01-13 10:00,1234.5|2026-01-13 11:00,-7";
    assert_all_read(&format!("{BERLIN}\nunit = 'EUR/MWh'"), TWO_HOURS, &[rows]);
}

#[test]
fn bare_dates_last_until_the_next_local_midnight() {
    let table = "day,EUR/MWh|2026-03-28,1|2026-03-29,2|2026-03-30,3";
    assert_all_read(BERLIN, "EUR/MWh 2026-03-27T23:00:00Z 1day=1 23h=2 1day=3", &[table]);
}

#[test]
fn times_that_run_to_24_end_their_intervals() {
    let reading = accepted("time,EUR/MWh\n2026-01-13 23:00,5\n2026-01-13 24:00,6\n", BERLIN);
    assert_eq!(outline(&reading), "EUR/MWh 2026-01-13T21:00:00Z 1h=5 1h=6");
    assert_warns(&reading, "24:00");
}

#[test]
fn hours_that_could_count_from_0_or_from_1_are_refused() {
    assert_refused("date,hour,EUR/MWh\n2026-01-13,1,5\n2026-01-13,2,6\n", BERLIN, "do not fill");
}

#[test]
fn a_series_is_chosen_by_its_exact_name_first_and_then_by_a_unique_part() {
    let table = "time,NO (EUR/MWh),NO2 (EUR/MWh),Sweden (EUR/MWh)\n2026-01-13T09:00Z,11,22,33\n";
    for (name, value) in [("no", 11.0), ("No2", 22.0), ("swe", 33.0)] {
        let reading = accepted(table, &format!("series = '{name}'"));
        assert_eq!(reading.series[0].signal.intervals()[0].value, value);
    }
    assert_refused(table, "", "`NO (EUR/MWh)`, `NO2 (EUR/MWh)`, `Sweden (EUR/MWh)`");
    assert_refused(table, "series = 'FI'", "no series `FI`");
    assert_refused(table, "series = ['NO', 'NO2']", "two series of one kind");
    assert_refused(fixture("smard_de.csv"), "series = 'danemark'", ": `Dänemark 1`, `Dänemark 2`");
}

#[test]
fn zones_may_have_rows_of_their_own() {
    let table = "time,market,EUR/MWh|2026-01-13 10:00,A,1|2026-01-13 10:00,B,1234.5|\
        2026-01-13 11:00,A,2|2026-01-13 11:00,B,-7";
    assert_all_read(&format!("{BERLIN}\nseries = 'b'"), TWO_HOURS, &[table]);
}

#[test]
fn a_file_gives_a_price_and_a_carbon_series_with_the_named_one_first() {
    let table =
        "time,usd_per_mwh,co2_direct_g_per_kwh,co2_lca_g_per_kwh\n2026-01-13T09:00Z,50,300,400\n";
    let names = |settings| accepted(table, settings).series.into_iter().map(|series| series.name);
    assert!(names("").eq(["usd_per_mwh", "co2_lca_g_per_kwh"]));
    assert!(names("series = 'carbon'").eq(["co2_lca_g_per_kwh", "usd_per_mwh"]));
    assert!(names("series = ['direct', 'usd']").eq(["usd_per_mwh", "co2_direct_g_per_kwh"]));
}

#[test]
fn a_second_signal_without_a_unit_is_left_out_aloud() {
    let reading = accepted("time,price,co2\n2026-01-13T09:00Z,50,300\n", "unit = 'EUR/MWh'");
    assert_eq!(outline(&reading), "EUR/MWh 2026-01-13T09:00:00Z 1h=50");
    assert_warns(&reading, "unit of `co2`");
}

#[test]
fn a_folders_series_setting_may_be_meant_for_other_files_but_not_for_other_price_zones() {
    let settings = options("series = ['DE-LU', 'Scotland']");
    let read = |name| read_from_folder(&fixture(name), &settings);
    for name in ["smard_de.csv", "entsoe_a44.xml", "awattar.json", "uk_national.json"] {
        assert_eq!(read(name).unwrap().warnings, [""; 0], "{name}");
    }
    assert_warns(&read("electricity_maps.json").unwrap(), "does not name this file's zone");
    assert!(read("nord_pool_v2.json").unwrap_err().to_string().contains("no series `DE-LU`"));
}

#[test]
fn a_zone_in_the_header_of_the_values_is_the_files_zone() {
    let table = |header| format!("time;{header}\n2026-01-01T00:00Z;50\n2026-01-01T01:00Z;60\n");
    for (header, zone) in [
        ("FR [EUR/MWh]", Some("FR")),
        ("Price FR (€/MWh)", Some("FR")),
        ("price_fr_eur_per_mwh", Some("FR")),
        ("Day-ahead price in France, EUR/MWh", Some("FR")),
        ("DE-LU hourly [EUR/MWh]", Some("DE-LU")),
        ("DE-AT-LU [EUR/MWh]", Some("DE-AT-LU")),
        ("Elspot DK1 (DKK/MWh)", Some("DK1")),
        ("PRIX DE MARCHÉ (EUR/MWh)", None),
        ("price at hub (USD/MWh)", None),
        ("price (EUR/MWh)", None),
    ] {
        let series = accepted(table(header), "").series.remove(0);
        assert_eq!(series.zone.first().map(String::as_str), zone, "{header}");
    }
    let ours = crate::options("series = 'DE-LU'");
    let dropped = |header| ebbtide_signals::read_from_folder(table(header).as_bytes(), &ours);
    assert!(dropped("FR [EUR/MWh]").unwrap_err().to_string().contains("DE-LU"));
    assert!(dropped("Germany [EUR/MWh]").is_ok() && dropped("price (EUR/MWh)").is_ok());
}
