//! Reads small files, all with invented values, through the crate's public API.

mod archives;
mod doubts;
mod faults;
mod fuzz;
mod layouts;
mod providers;
mod resaved;
mod round_trip;
mod tables;

use std::path::{Path, PathBuf};

use ebbtide_signals::{Options, ReadError, Reading, read};

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(fixtures().join(name)).expect("the fixture exists")
}

fn fixture_text(name: &str) -> String {
    String::from_utf8(fixture(name)).expect("the fixture is UTF-8")
}

/// `options` are spelled as in the config, such as `series = 'DE'`.
fn options(options: &str) -> Options {
    toml::from_str(options).expect("the options are valid")
}

fn try_read(bytes: impl AsRef<[u8]>, settings: &str) -> Result<Reading, ReadError> {
    read(bytes.as_ref(), &options(settings))
}

#[track_caller]
fn accepted(bytes: impl AsRef<[u8]>, settings: &str) -> Reading {
    try_read(bytes, settings).expect("the file is accepted")
}

/// Checks that the file is refused with a message that contains `cause`.
#[track_caller]
fn assert_refused(bytes: impl AsRef<[u8]>, settings: &str, cause: &str) {
    let message = try_read(bytes, settings).expect_err("the file is refused").to_string();
    assert!(message.contains(cause), "{message}");
}

#[track_caller]
fn assert_warns(reading: &Reading, oddity: &str) {
    assert!(reading.warnings.iter().any(|w| w.contains(oddity)), "{:?}", reading.warnings);
}

/// Each series as its unit, its start, and then each interval's length and value, or a gap's length.
fn outline(reading: &Reading) -> String {
    let series = reading.series.iter().map(|series| {
        let (mut covered, _) = series.signal.coverage().expect("no series is empty");
        let mut words = vec![series.signal.unit().to_string(), covered.to_string()];
        for interval in series.signal.intervals() {
            words.extend(
                (covered < interval.start).then(|| format!("({})", interval.start - covered)),
            );
            words.push(format!("{}={}", interval.end - interval.start, interval.value));
            covered = interval.end;
        }
        words.join(" ")
    });
    series.collect::<Vec<_>>().join(" and ")
}
