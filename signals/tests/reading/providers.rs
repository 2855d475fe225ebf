//! One test for each layout.

use ebbtide_signals::Reading;

use crate::{accepted, assert_refused, assert_warns, fixture, fixture_text, outline};

#[track_caller]
fn check(file: &str, series: &str, provider: &str, expected: &str) -> Reading {
    let settings = if series.is_empty() { String::new() } else { format!("series = '{series}'") };
    let reading = accepted(fixture(file), &settings);
    assert_eq!((reading.provider, &outline(&reading)[..]), (provider, expected));
    reading
}

fn hours(count: u32, value: impl Fn(f64) -> f64) -> String {
    (1..=count).map(|hour| format!(" 1h={}", value(hour.into()))).collect()
}

#[test]
fn the_old_entsoe_csv_has_the_autumn_hour_twice_and_dashes_for_the_unpublished() {
    let expected = "EUR/MWh 2025-10-25T23:00:00Z 1h=11 1h=12 1h=13 1h=14";
    assert_eq!(check("entsoe_old.csv", "NL", "ENTSO-E", expected).warnings, [""; 0]);
}

#[test]
fn the_new_entsoe_csv_gives_sequence_1_unless_another_is_named() {
    let start = "EUR/MWh 2026-03-29T00:30:00Z";
    check("entsoe_new.csv", "", "ENTSO-E", &format!("{start} 15m=21 15m=22 15m=23"));
    check("entsoe_new.csv", "BZN|AT", "ENTSO-E", &format!("{start} 15m=21 15m=22 15m=23"));
    check("entsoe_new.csv", "sequence 2", "ENTSO-E", &format!("{start} 15m=31 15m=32 15m=33"));
}

#[test]
fn rows_without_a_sequence_belong_to_sequence_1() {
    let file = fixture_text("entsoe_new.csv");
    let changing = file.replacen("Sequence Sequence 1", "Without Sequence", 1);
    assert_eq!(accepted(changing, ""), accepted(file, ""));
}

#[test]
fn an_a44_document_repeats_omitted_points_at_each_periods_own_resolution() {
    let expected = "EUR/MWh 2025-09-30T18:00:00Z 1h=50 1h=50 1h=-5 1h=-5 15m=0 15m=70";
    check("entsoe_a44.xml", "", "ENTSO-E", expected);
    check("entsoe_a44.xml", "DE-LU", "ENTSO-E", expected);
}

#[test]
fn an_a44_documents_other_auctions_are_read_only_by_name() {
    check("entsoe_a44.xml", "sequence 2", "ENTSO-E", "EUR/MWh 2025-09-30T18:00:00Z 15m=91 15m=92");
    check("entsoe_a44.xml", "intraday", "ENTSO-E", "EUR/MWh 2025-09-30T18:00:00Z 1h=300");
}

#[test]
fn an_a44_curve_of_fixed_blocks_has_gaps_where_points_are_missing() {
    let document = fixture_text("entsoe_a44.xml").replace(">A03<", ">A01<");
    let expected = "EUR/MWh 2025-09-30T18:00:00Z 1h=50 (1h) 1h=-5 (1h) 15m=0 15m=70";
    assert_eq!(outline(&accepted(document, "")), expected);
}

#[test]
fn unnumbered_quarter_hours_that_overlap_hours_are_the_second_auction() {
    let numbered = fixture_text("entsoe_a44.xml");
    let unnumbered = numbered.replace("classificationSequence", "unknown");
    for settings in ["", "series = 'sequence 2'"] {
        assert_eq!(accepted(&unnumbered, settings), accepted(&numbered, settings));
    }
}

#[test]
fn german_smard_has_thousands_points_and_an_end_column_that_is_wrong_in_spring() {
    let expected = "EUR/MWh 2025-03-29T23:00:00Z 1h=1031.5 1h=-2.25 1h=33";
    check("smard_de.csv", "deutschland", "SMARD", expected);
    assert_refused(fixture("smard_de.csv"), "series = 'DE/AT/LU'", "holds no data");
}

#[test]
fn english_smard_has_a_twelve_hour_clock() {
    check("smard_en.csv", "DE-LU", "SMARD", "EUR/MWh 2021-02-03T10:00:00Z 1h=31.5 1h=32 1h=33");
}

#[test]
fn energy_charts_wall_clock_wins_over_a_stray_offset() {
    let expected = "EUR/MWh 2025-01-20T00:00:00Z 1h=61 1h=62 1h=63 1h=64";
    let reading = check("energy_charts.csv", "", "Energy-Charts", expected);
    assert_warns(&reading, "line 5: the UTC offset is wrong");
}

#[test]
fn energy_charts_json_may_move_from_hours_to_quarter_hours() {
    let expected = "EUR/MWh 2025-09-30T19:00:00Z 1h=71 1h=72 1h=73 15m=74 15m=75";
    check("energy_charts.json", "", "Energy-Charts", expected);
}

#[test]
fn nord_pool_prices_keep_their_currency_and_leave_out_blocks() {
    let expected = "SEK/MWh 2026-01-05T10:00:00Z 1h=801.5 1h=802";
    check("nord_pool_portal.json", "SE3", "Nord Pool", expected);
    check("nord_pool_v2.json", "", "Nord Pool", "EUR/MWh 2026-01-05T10:00:00Z 1h=81 1h=82");
    check("nord_pool.csv", "NO1", "Nord Pool", "NOK/MWh 2025-07-05T08:00:00Z 1h=501.5 1h=502");
}

#[test]
fn awattars_zero_and_negative_prices_are_values() {
    check("awattar.json", "", "aWATTar", "EUR/MWh 2026-01-05T10:00:00Z 1h=-1.5 1h=0 1h=12");
}

#[test]
fn omie_counts_elapsed_hours_and_puts_portugal_first() {
    let start = "EUR/MWh 2025-03-29T23:00:00Z";
    check("omie_marginal.txt", "ES", "OMIE", &format!("{start}{}", hours(23, |h| h + 0.5)));
    check("omie_marginal.txt", "Portugal", "OMIE", &format!("{start}{}", hours(23, |h| h + 100.0)));
}

#[test]
fn omies_report_has_its_day_in_the_title() {
    let expected = format!("EUR/MWh 2025-02-04T23:00:00Z{}", hours(24, |h| h + 0.5));
    check("omie_report.txt", "ES", "OMIE", &expected);
}

#[test]
fn octopus_pence_include_vat_unless_asked_otherwise() {
    let start = "GBP/MWh 2026-01-05T10:00:00Z";
    check("octopus.json", "", "Octopus Energy", &format!("{start} 30m=-22.05 30m=210"));
    check("octopus.json", "excluding", "Octopus Energy", &format!("{start} 30m=-21 30m=200"));
}

#[test]
fn rte_has_rows_for_the_hour_that_spring_skips() {
    let expected = "gCO2/kWh 2026-03-29T00:30:00Z 15m=21 15m=22 15m=24";
    let reading = check("rte_eco2mix.xls", "", "RTE", expected);
    assert_warns(&reading, "line 4 and 1 more: a time that the clocks skipped");
}

#[test]
fn rtes_json_and_xml_are_read_too() {
    check("rte_odre.json", "", "RTE", "gCO2/kWh 2026-01-05T10:00:00Z 15m=31 15m=32");
    check("rte_prices.xml", "FR", "RTE", "EUR/MWh 2025-06-30T22:00:00Z 1h=40 1h=41");
}

#[test]
fn caisos_components_are_not_prices() {
    check("caiso.csv", "np15", "CAISO", "USD/MWh 2026-01-05T10:00:00Z 1h=31.125 1h=32.125");
    check("caiso.xml", "", "CAISO", "USD/MWh 2026-01-05T10:00:00Z 15m=31.5");
}

#[test]
fn nyisos_repeated_hour_is_resolved_within_each_zone() {
    let expected = "USD/MWh 2025-11-02T04:00:00Z 1h=30 1h=31 1h=32 1h=33";
    check("nyiso_day_ahead.csv", "west", "NYISO", expected);
}

#[test]
fn nyisos_real_time_stamps_end_their_intervals() {
    check("nyiso_real_time.csv", "", "NYISO", "USD/MWh 2026-01-05T05:00:00Z 5m=31 5m=32 5m=33");
}

#[test]
fn pjms_superseded_rows_are_passed_over() {
    check("pjm.csv", "", "PJM", "USD/MWh 2025-11-02T05:00:00Z 1h=41.5 1h=42.5");
}

#[test]
fn electricity_maps_gives_the_life_cycle_unless_asked_otherwise() {
    let (provider, start) = ("Electricity Maps", "gCO2/kWh 2026-01-05T10:00:00Z");
    check("electricity_maps.csv", "", provider, &format!("{start} 1h=710 1h=711"));
    check("electricity_maps.csv", "direct", provider, &format!("{start} 1h=610 1h=611"));
    check("electricity_maps.json", "PL", provider, &format!("{start} 1h=710 1h=711"));
}

#[test]
fn british_carbon_is_the_forecast_unless_asked_otherwise() {
    let (provider, start) = ("UK Carbon Intensity", "gCO2/kWh 2026-01-05T10:00:00Z");
    check("uk_national.json", "", provider, &format!("{start} 30m=101 30m=102"));
    check("uk_national.json", "actual", provider, &format!("{start} 30m=111"));
    check("uk_regions.json", "wales", provider, &format!("{start} 30m=51"));
}

#[test]
fn watttimes_pounds_are_converted_and_its_latest_forecast_wins() {
    let expected = "gCO2/kWh 2026-01-05T10:00:00Z 5m=453.59237 5m=226.796185";
    check("watttime.json", "", "WattTime", expected);
    let damage = fixture_text("watttime.json").replace("co2_moer", "health_damage");
    assert_refused(damage, "", "not prices or carbon");
}

#[test]
fn a_typed_table_may_have_titles_units_remarks_and_a_footer() {
    let expected = "EUR/MWh 2026-01-05T21:00:00Z 1h=215 1h=190 \
        and gCO2/kWh 2026-01-05T21:00:00Z 1h=310 1h=320";
    assert_eq!(check("typed.csv", "", "plain table", expected).warnings, [""; 0]);
}

#[test]
fn numbered_hours_count_elapsed_time() {
    let reading = accepted(fixture("numbered.csv"), "timezone = 'America/Chicago'");
    assert_eq!(outline(&reading), format!("USD/MWh 2025-11-02T05:00:00Z{}", hours(25, |h| h)));
}
