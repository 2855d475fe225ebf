//! Mutates the fixtures at random. No mutant may make a reader panic or hang.
//!
//! `FUZZ_SECONDS` and `FUZZ_SEED` set the long run's length and seed, and `FUZZ_SAMPLES` names a
//! folder of further files to start from.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rand::rngs::ChaCha8Rng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::archives::{SHEET, workbook};
use crate::{fixtures, options};

/// Far beyond any honest reading of a small file, even on a machine that is very busy.
const HANG: Duration = Duration::from_secs(120);
const TOKENS: &str = "\0|\n|\r|\t|;|,|\"|'|-|+|.|:|/| |[|]|{|}|<|>|&|(|)|€|é|−|０|\u{feff}|0|1|24|25|60|\
    99|65535|4294967296|99999999999999999999|1e308|1e-308|NaN|null|[]|{}|Z|T| PM|+14:00| CEST|UTC|\
    24:00|1970-01-01|2200-12-31|9999|PT1M|PT0S|*|Total|hour|end|EUR/MWh|ct/kWh|gCO2/kWh";
const SETTINGS: [&str; 8] = [
    "",
    "timezone = 'America/Chicago'\nunit = 'USD/MWh'\nstamps = 'end'\ninterval = '30m'",
    "timezone = 'Europe/Berlin'\nunit = 'EUR/MWh'\ndate_order = 'dmy'",
    "timezone = 'America/Santiago'\nunit = 'lb/MWh'\nseries = 'e'",
    "series = ['ES', 'FR', 'SE3', 'NO1', 'DE-LU', 'west', 'np15', 'London']",
    "series = 'FR'",
    "series = 'ES'",
    "series = ['sequence 2', 'direct', 'actual']",
];

fn mutate(bytes: &mut Vec<u8>, samples: &[Vec<u8>], rng: &mut ChaCha8Rng) {
    let tokens: Vec<&str> = TOKENS.split('|').collect();
    let token = tokens.choose(rng).expect("there are tokens").bytes();
    let start = rng.random_range(0..=bytes.len());
    let end = bytes.len().min(start + [0, 1, 4, 40][rng.random_range(0..4)]);
    let run = |test: fn(&u8) -> bool| start + bytes[start..].iter().take_while(|b| test(b)).count();
    let (range, new): (_, Vec<u8>) = match rng.random_range(0..16) {
        0 => (start..bytes.len(), vec![]),
        1 => (start..end, vec![rng.random()]),
        2 | 3 => (start..end, vec![]),
        4 => (start..run(|&byte| byte != b'\n'), vec![]),
        5 => (start..end, bytes[start..end].repeat(rng.random_range(2..200))),
        6 | 7 => {
            let other = samples.choose(rng).expect("there are samples");
            let from = rng.random_range(0..other.len());
            (start..end, other[from..].iter().take(rng.random_range(1..120)).copied().collect())
        }
        8..=10 => (start..run(u8::is_ascii_digit), rng.random_range(0..32).to_string().into()),
        11 | 12 => (start..run(u8::is_ascii_alphanumeric), token.collect()),
        _ => (start..end, token.collect()),
    };
    bytes.splice(range, new);
}

/// Reads mutants until `is_done` says so. Returns how many were read, and how many accepted.
fn fuzz(folders: &[PathBuf], seed: u64, is_done: impl Fn(u64) -> bool) -> (u64, u64) {
    let entries = folders.iter().flat_map(|folder| fs::read_dir(folder).expect("a folder"));
    let mut paths: Vec<_> = entries.map(|entry| entry.expect("an entry").path()).collect();
    paths.sort();
    let mut samples: Vec<_> = paths.iter().map(|path| fs::read(path).expect("a file")).collect();
    samples.push(workbook(SHEET.as_bytes(), b""));

    let (mutants, inbox) = mpsc::channel::<(Vec<u8>, &str)>();
    let (outbox, verdicts) = mpsc::channel();
    thread::spawn(move || {
        inbox.iter().try_for_each(|(bytes, settings)| {
            outbox.send(ebbtide_signals::read_from_folder(&bytes, &options(settings)).is_ok())
        })
    });
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let (mut tried, mut accepted) = (0, 0);
    while !is_done(tried) {
        // A zip file's checksums would stop most mutants at the door.
        let in_sheet = rng.random_ratio(1, 20);
        let sample = samples.choose(rng).expect("there are samples");
        let mut bytes = if in_sheet { SHEET.into() } else { sample.clone() };
        (0..rng.random_range(1..=4)).for_each(|_| mutate(&mut bytes, &samples, rng));
        let bytes = if in_sheet { workbook(&bytes, b"") } else { bytes };
        let settings = SETTINGS.choose(rng).expect("there are settings");
        mutants.send((bytes.clone(), settings)).expect("the reader lives");
        let Ok(is_accepted) = verdicts.recv_timeout(HANG) else {
            let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mutant");
            fs::write(&kept, bytes).expect("the mutant can be kept");
            panic!("{} panicked or hung with {settings:?}", kept.display());
        };
        (tried, accepted) = (tried + 1, accepted + u64::from(is_accepted));
    }
    (tried, accepted)
}

#[test]
fn a_few_thousand_mutants_cause_no_panic_and_reach_past_the_refusals() {
    let (tried, accepted) = fuzz(&[fixtures()], 0, |tried| tried == 3000);
    assert!(accepted > tried / 20, "only {accepted} were accepted");
}

#[test]
#[ignore = "runs for a minute, or for FUZZ_SECONDS"]
fn a_long_run_of_mutants_causes_no_panic_or_hang() {
    let setting = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    let folders = Vec::from_iter(
        env::var_os("FUZZ_SAMPLES").map(PathBuf::from).into_iter().chain([fixtures()]),
    );
    let end = Instant::now() + Duration::from_secs(setting("FUZZ_SECONDS", 60));
    let (tried, accepted) = fuzz(&folders, setting("FUZZ_SEED", 1), |_| Instant::now() > end);
    println!("{tried} mutants, of which {accepted} were accepted");
}
