//! Which values are held back until someone confirms them, and which pass.

use itertools::Itertools;

use crate::accepted;
use crate::faults::hourly;

/// The values that may be used, and the reasons for which the others may not.
fn sifted(table: &str, settings: &str) -> (Vec<f64>, String) {
    let series = accepted(table, settings).series.remove(0);
    let trusted = series.trusted().intervals().iter().map(|interval| interval.value).collect();
    (trusted, series.doubts.iter().map(|doubt| &doubt.reason).join("; "))
}

#[track_caller]
fn assert_doubts(table: &str, reason: &str, trusted: &[f64]) {
    let (values, reasons) = sifted(table, "");
    assert!(reasons.contains(reason), "{reasons}");
    assert_eq!(values, trusted);
}

#[track_caller]
fn assert_passes(table: &str, settings: &str) {
    assert_eq!(sifted(table, settings).1, "", "{table}");
}

#[test]
fn values_in_the_wrong_unit_are_all_doubted() {
    for (unit, values) in [
        ("EUR/MWh", ["0.08", "0.082", "0.11"]),
        ("EUR/kWh", ["80", "2", "110"]),
        ("EUR/MWh", ["0.0812", "-0.0013", "0"]),
        ("gCO2/kWh", ["0.4", "0.38", "0.41"]),
        ("kg/kWh", ["400", "380", "410"]),
    ] {
        assert_doubts(&hourly(unit, &values), "implausible", &[]);
    }
}

#[test]
fn a_day_in_another_unit_is_doubted_and_the_day_before_it_is_not() {
    for wrong in ["0.085", "85000"] {
        let next_day = hourly("EUR/MWh", &[wrong; 24]).replace("-13T", "-14T");
        assert_doubts(&(hourly("EUR/MWh", &["80"; 24]) + &next_day), "implausible", &[80.0; 24]);
    }
}

#[test]
fn a_placeholder_is_doubted_alone() {
    assert_doubts(&hourly("EUR/MWh", &["80", "99999", "90"]), "99999", &[80.0, 90.0]);
    assert_doubts(&hourly("EUR/MWh", &["80", "-9999", "90"]), "-9999", &[80.0, 90.0]);
    assert_doubts(&hourly("gCO2/kWh", &["80", "-1", "90"]), "-1", &[80.0, 90.0]);
}

#[test]
fn real_spikes_negative_prices_and_days_of_surplus_pass() {
    for (unit, values) in [
        ("EUR/MWh", ["90", "4000", "2987.78", "120"]),
        ("EUR/MWh", ["12", "-500", "-399", "-0.01"]),
        ("EUR/MWh", ["0.01", "0", "-0.05", "0.4"]),
        ("USD/MWh", ["9000", "9000", "8999.5", "9000"]),
        ("AUD/MWh", ["80", "17500", "-1000", "95"]),
        ("HUF/MWh", ["45000", "52000", "39000", "41000"]),
    ] {
        assert_passes(&hourly(unit, &values), "");
    }
}

#[test]
fn one_hour_at_zero_does_not_excuse_prices_by_the_kwh() {
    let table = hourly("EUR/MWh", &["0.12", "0.00", "0.08", "0.24", "0.19", "0.11"]);
    assert!(!accepted(table, "").series[0].doubts.is_empty());
}

#[test]
fn hours_of_zeros_are_doubted_only_at_the_end() {
    let tail = hourly("EUR/MWh", &["50", "0", "0", "0", "0"]);
    assert_doubts(&tail, "zero from 2026-01-13T01:00:00Z to the end", &[50.0]);
    assert_passes(&hourly("EUR/MWh", &["50", "0", "0"]), "");
    assert_passes(&hourly("EUR/MWh", &["50", "0", "0", "0", "0", "0", "40"]), "");
}

#[test]
fn a_last_value_that_looks_cut_is_doubted_unless_its_line_ends() {
    for values in [["81.5", "82.25", "83.5", "8"], ["81", "82", "83", "8"]] {
        let table = hourly("EUR/MWh", &values);
        let before = values[..3].iter().map(|value| value.parse().unwrap()).collect_vec();
        assert_doubts(table.trim_end(), "line 5: the file may be truncated", &before);
        assert_passes(&table, "");
    }
    assert_passes(hourly("EUR/MWh", &["81", "82", "83", "84"]).trim_end(), "");
}

#[test]
fn a_value_that_fills_far_more_time_than_the_others_is_doubted() {
    let far_apart = "time,EUR/MWh\n2026-01-13T09:00Z,50\n2026-02-12T09:00Z,60\n";
    assert_doubts(far_apart, "fills all of 2026-01-13T09:00:00Z to 2026-02-12T09:00:00Z", &[]);
    assert_passes(far_apart, "interval = '30d'");

    let bare_date = "day (UTC),EUR/MWh\n2026-01-13,50\n";
    assert_doubts(bare_date, "fills all of", &[]);
    assert_passes(bare_date, "interval = '1d'");

    let mistyped_end = "start,end,EUR/MWh\n2026-01-13T09:00Z,2026-01-13T10:00Z,50\n\
        2026-01-13T10:00Z,2026-01-13T11:00Z,60\n2026-01-13T11:00Z,2026-02-13T12:00Z,70\n";
    assert_doubts(mistyped_end, "fills all of", &[50.0, 60.0]);
}

#[test]
fn a_value_is_weighed_against_those_in_force() {
    let series = |table: &str| accepted(table, "").series.remove(0);
    let mut daily = series("day (UTC),EUR/MWh\n2026-01-12,50\n2026-01-13,60\n2026-01-14,70\n");
    daily.compare_with(&series(&hourly("EUR/MWh", &["80"; 24])).signal);
    assert_eq!(daily.trusted().intervals().iter().map(|i| i.value).collect_vec(), [50.0, 70.0]);

    let mut again = series(&hourly("EUR/MWh", &["80", "99999", "90"]));
    again.compare_with(&again.signal.clone());
    assert_eq!(again.doubts, []);
}
