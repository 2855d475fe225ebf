//! Bad files: each is refused, or draws a warning, with its line and cause.

use crate::{accepted, assert_refused, assert_warns, fixture, fixture_text, outline};

pub fn hourly(unit: &str, values: &[&str]) -> String {
    let row = |(hour, value)| format!("2026-01-13T{hour:02}:00Z,{value}\n");
    format!("time,{unit}\n{}", values.iter().enumerate().map(row).collect::<String>())
}

#[test]
fn a_cell_that_is_not_a_number_is_refused_with_its_line() {
    for cell in ["twelve", "12.5.1", "NaN", "inf", "#REF!", "1e999"] {
        let cause = format!("line 3: `{cell}` is not a number");
        assert_refused(hourly("EUR/MWh", &["1", cell, "3"]), "", &cause);
        assert_refused(hourly("EUR/MWh", &[cell]), "", "line 2");
    }
    let json = fixture_text("awattar.json").replace("-1.5", "\"cheap\"");
    assert_refused(json, "", "line 7: `cheap` is not a number");
    let xml = fixture_text("entsoe_a44.xml").replace(">-5<", ">low<");
    assert_refused(xml, "", "line 15: `low` is not a number");
}

#[test]
fn lines_are_counted_through_blank_lines_and_quoted_line_breaks() {
    let table =
        "\r\ntime,EUR/MWh,note\r\n2026-01-13T00:00Z,1,\"a\r\nb\"\r\n\r\n2026-01-13T01:00Z,x,\r\n";
    assert_refused(table, "", "line 6: `x`");
}

#[test]
fn a_fault_in_another_zone_does_no_harm() {
    let file = fixture_text("smard_de.csv").replace("42,00", "oops");
    assert_eq!(accepted(&file, "series = 'DE-LU'").warnings, [""; 0]);
    assert_refused(&file, "series = 'Dänemark 1'", "line 3: `oops`");
}

#[test]
fn a_damaged_time_is_refused_wherever_it_stands() {
    for (line, hour) in [(2, "T00"), (3, "T01"), (4, "T02")] {
        for damage in ["2026-01-32", "soon"] {
            let table = hourly("EUR/MWh", &["5", "6", "7"]);
            let table = table.replace(&format!("2026-01-13{hour}"), &format!("{damage}{hour}"));
            assert_refused(table, "", &format!("line {line}: `{damage}"));
        }
    }
}

#[test]
fn a_row_of_nonsense_between_data_is_refused() {
    let table = hourly("EUR/MWh", &["5", "6", "7"]).replace("2026-01-13T01:00Z,6", "abc,def");
    assert_refused(table, "", "line 3: `abc`");
}

#[test]
fn a_decimal_comma_that_splits_a_cell_is_refused() {
    assert_refused(hourly("EUR/MWh", &["11", "12,5"]), "", "line 3: the row has more cells");
}

#[test]
fn two_values_for_one_instant_are_refused_but_one_value_twice_is_not() {
    let table = hourly("EUR/MWh", &["5", "6"]);
    let cause = "line 4: there are two values for 2026-01-13T00:00:00Z, here and on line 2";
    assert_refused(format!("{table}2026-01-13T01:00+01:00,7\n"), "", cause);
    assert_warns(&accepted(format!("{table}2026-01-13T00:00Z,5\n"), ""), "given twice");
}

#[test]
fn intervals_that_overlap_or_run_backwards_are_refused() {
    let table =
        |end| format!("date,from,to,EUR/MWh\n2026-01-13,10:30,{end},5\n2026-01-13,11:00,12:00,6\n");
    assert_refused(table("11:30"), "timezone = 'UTC'", "line 3: there are two values");
    assert_refused(table("10:15"), "timezone = 'UTC'", "line 2: the interval does not end after");
}

#[test]
fn a_saved_login_page_is_named_as_one() {
    for page in ["<!DOCTYPE html>\n<title>Sign in</title>", "<?xml version='1.0'?><HTML><body>"] {
        assert_refused(page, "", "web page");
    }
}

#[test]
fn what_is_no_signal_file_at_all_is_named() {
    assert_refused(" \n", "", "it is empty");
    assert_refused(b"\x1f\x8b\x08\x00", "", "gzip");
    assert_refused([7, 0, 1, 200].repeat(300), "", "binary data");
    assert_refused("Dear all,\nthe prices follow tomorrow.\n", "", "no row has both a date");
    assert_refused("time,load (MW)\n2026-01-13T00:00Z,5\n", "", "no column of prices");
    assert_refused(fixture_text("entsoe_a44.xml").replace("A44", "A65"), "", "`document A65`");
}

#[test]
fn json_and_xml_are_refused_wherever_they_are_cut() {
    for name in ["awattar.json", "caiso.xml"] {
        let file = fixture(name);
        for length in 1..file.len() - 1 {
            assert_refused(&file[..length], "", "truncated");
        }
    }
}

#[test]
fn a_table_that_is_cut_within_a_line_is_refused() {
    let cut = |name: &str, after: &str| {
        let text = fixture_text(name);
        text[..text.rfind(after).unwrap() + after.len()].to_owned()
    };
    assert_refused(cut("entsoe_old.csv", "\"14."), "", "line 5: it is truncated");
    assert_refused(cut("nyiso_day_ahead.csv", "61752,3"), "", "line 9: it is truncated");
    assert_refused(cut("smard_de.csv", "30.03.2"), "", "line 4: it is truncated");
    assert_refused(cut("omie_marginal.txt", "23.5;\r\n"), "", "line 24: it is truncated");
    let fixed = hourly("EUR/MWh", &["81.25"; 12]);
    assert_refused(&fixed[..fixed.len() - 5], "", "line 13: it is truncated");
    let typed = hourly("EUR/MWh", &["1.5", "2.25", "3.5", "4"]);
    assert_warns(&accepted(typed.trim_end(), ""), "may be truncated");
}

#[test]
fn a_valid_reply_without_data_is_refused() {
    for reply in [
        r#"{"object": "list", "data": []}"#,
        r#"{"deliveryDateCET": "2026-01-05", "currency": "EUR", "multiIndexEntries": []}"#,
        r#"{"status": "no-data", "data": {}, "units": {"carbonIntensity": "gCO2eq/kWh"}}"#,
        r#"{"unix_seconds": [], "price": []}"#,
        "<Publication_MarketDocument><type>A44</type></Publication_MarketDocument>",
        "time,EUR/MWh\n",
        &hourly("EUR/MWh", &["", "-"]),
    ] {
        assert_refused(reply, "", "holds no data");
    }
}

#[test]
fn a_providers_own_complaint_is_passed_on() {
    let xml = "<Acknowledgement_MarketDocument><Reason><code>999</code>\
        <text>Nothing matches</text></Reason></Acknowledgement_MarketDocument>";
    assert_refused(xml, "", "`Nothing matches`");
    assert_refused(r#"{"error": {"message": "Token has expired"}}"#, "", "`Token has expired`");
}

#[test]
fn sequence_2_never_stands_in_for_sequence_1_silently() {
    let document = fixture_text("entsoe_a44.xml");
    let only_second = document.replace("Component.position>1<", "Component.position>2<");
    assert_refused(only_second, "", "lacks the usual series and has only `DE-LU sequence 2`");
    let outlasting = document.replace("2025-09-30T18:30Z", "2025-10-01T18:30Z");
    assert_warns(&accepted(outlasting, ""), "only another sequence is published");
}

#[test]
fn a_point_outside_its_period_is_refused() {
    let document = fixture_text("entsoe_a44.xml").replace("<position>3<", "<position>5<");
    assert_refused(document, "", "line 15: position `5`");
}

#[test]
fn currencies_are_never_mixed_or_relabelled() {
    assert_refused(fixture("nord_pool_v2.json"), "unit = 'SEK/MWh'", "in EUR/MWh, but --unit says");
    assert_refused(hourly("$/MWh", &["5"]), "unit = 'EUR/MWh'", "in USD/MWh, but --unit says");
    let mixed = fixture_text("entsoe_old.csv").replace("13.00\",\"EUR", "13.00\",\"SEK");
    assert_refused(mixed, "", "line 4: the unit in `SEK` differs");
    for cell in ["6 ct", "$6", "6 EUR/kWh"] {
        assert_refused(hourly("EUR/MWh", &["5", cell]), "", "line 3: the unit in");
    }
}

#[test]
fn a_missing_value_is_a_visible_gap_and_never_made_up() {
    let reading = accepted(hourly("EUR/MWh", &["5", "", "7", "n/a"]), "");
    assert_eq!(outline(&reading), "EUR/MWh 2026-01-13T00:00:00Z 1h=5 (1h) 1h=7");
    assert_warns(&reading, "line 3: a time without a value");
    assert_warns(&reading, "gap from 2026-01-13T01:00:00Z to 2026-01-13T02:00:00Z");
}

#[test]
fn xml_entities_are_not_expanded() {
    let document = fixture_text("entsoe_a44.xml").replace(">70<", ">&price;<");
    assert_refused(&document, "", "`&price;` is not a number");
    let declared = document.replace("?>", "?><!DOCTYPE a [<!ENTITY price '70'>]>");
    assert_refused(declared, "", "line 1: it declares XML entities");
}

#[test]
fn files_beyond_the_limits_are_refused() {
    assert_refused(vec![0; ebbtide_signals::MAX_BYTES + 1], "", "limit of 256 MiB");
    assert_refused("[".repeat(100_000), "", "32 levels of nesting");
    assert_refused("<a>".repeat(100_000), "", "32 levels of nesting");
    assert_refused("1,".repeat(100_000), "", "2000 columns");
    let endless = fixture_text("entsoe_a44.xml").replace("2025-09-30T22:30Z", "2199-01-01T00:00Z");
    assert_refused(endless, "", "4000000 rows");
}

#[test]
fn a_message_quotes_no_control_characters_and_no_long_text() {
    let cell = format!("\x1b[2J{}", "x".repeat(5000));
    let message = crate::try_read(hourly("EUR/MWh", &["1", &cell]), "").unwrap_err().to_string();
    assert!(message.len() < 300 && !message.contains('\x1b'), "{message}");
}
