//! `ebbtide signal show`, which needs no manager.

use std::process::{Command, Output};

use serde_json::{Value, json};

const TABLE: &str = "time,price (ct/kWh),CO2 (g/kWh)
2026-01-13 10:00,20,300
2026-01-13 11:00,,310
2026-01-13 12:00,-1.5,320
";

fn show(table: &str, options: &str) -> Output {
    let dir = tempfile::tempdir().expect("there is a temporary folder");
    std::fs::write(dir.path().join("prices.csv"), table).expect("it can be written to");
    Command::new(env!("CARGO_BIN_EXE_ebbtide"))
        .args(["--dir", "none", "signal", "show", "prices.csv"])
        .args(options.split_whitespace())
        .current_dir(&dir)
        .output()
        .expect("the binary runs")
}

#[test]
fn json_describes_the_price_unless_the_carbon_is_named() {
    let json = |options| serde_json::from_slice::<Value>(&show(TABLE, options).stdout).unwrap();
    let both = json("--json --timezone Europe/Berlin");
    let first =
        json!({"start": "2026-01-13T09:00:00Z", "end": "2026-01-13T10:00:00Z", "value": 200.0});
    assert_eq!(
        [&both["kind"], &both["unit"], &both["also"]["kind"]],
        ["price", "EUR/MWh", "carbon"]
    );
    assert_eq!(both["intervals"][0], first);
    assert_eq!(json("--json --timezone UTC --series co2")["unit"], "gCO2/kWh");
}

#[test]
fn the_text_says_what_was_understood_and_warnings_go_to_stderr() {
    let output = show(TABLE, "--timezone UTC");
    let text = String::from_utf8(output.stdout).unwrap();
    let gap = "2026-01-13T11:00:00Z to 2026-01-13T12:00:00Z";
    for fact in ["plain table", "price (ct/kWh)", "EUR/MWh", gap, "-15 to 200", "█"] {
        assert!(text.contains(fact), "{text}");
    }
    assert!(String::from_utf8(output.stderr).unwrap().starts_with("warning: line 3"));
}

#[test]
fn a_bad_file_exits_with_1_and_a_bad_option_with_2() {
    let refused = show(&TABLE.replace("-1.5", "cheap"), "--timezone UTC");
    assert_eq!((refused.status.code(), refused.stdout.len()), (Some(1), 0));
    assert!(String::from_utf8(refused.stderr).unwrap().contains("prices.csv: line 4: `cheap`"));
    assert_eq!(show(TABLE, "--timezone Berlin").status.code(), Some(2));
}
