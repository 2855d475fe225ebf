use super::*;
use crate::SignalKind::{Carbon, Price};
use crate::energy::{ClusterTotals, Outlook, Settings, Signals, Status};
use crate::{Gpus, Watts};

const DAY: Span = Span::from_hours(24);
const TOTALS: ClusterTotals =
    ClusterTotals { gpus: Gpus::whole(10), idle: Watts(500.0), busy: Watts(3000.0) };

fn outlook(now: Instant, price: Option<Signal>, carbon: Option<Signal>, budget: &str) -> Outlook {
    let settings: Settings = toml::from_str(budget).unwrap();
    settings.validate().unwrap();
    Outlook::new(now, &Signals { price, carbon }, &settings, DAY, TOTALS)
}

fn rate(outlook: &Outlook, at: i64) -> f64 {
    outlook.rate.as_ref().unwrap().at(hour(at))
}

fn gpu_ceilings<const N: usize>(outlook: &Outlook) -> [Option<i64>; N] {
    std::array::from_fn(|at| Some(outlook.ceiling.gpus.at(hour(at as i64))?.milli() / 1000))
}

/// Days that cost 50 until noon and 150 after it.
fn days(count: usize) -> Vec<f64> {
    [[50.0; 12], [150.0; 12]].concat().repeat(count)
}

#[test]
fn the_rate_is_price_fees_and_carbon_times_the_pue() {
    let budget = "carbon_price = 100\nfees = 30\npue = 1.5";
    let outlook = outlook(hour(0), prices(&[70.0, -90.0]), intensities(&[400.0, 100.0]), budget);
    assert_close(rate(&outlook, 0), (70.0 + 30.0 + 40.0) * 1.5);
    assert_close(rate(&outlook, 1), (-90.0 + 30.0 + 10.0) * 1.5);
}

#[test]
fn minimizing_carbon_ignores_the_price() {
    let (price, carbon) = (prices(&[10.0, 900.0]), intensities(&[400.0, 100.0]));
    let outlook = outlook(hour(0), price, carbon, "minimize = 'carbon'");
    assert_close(rate(&outlook, 0) / rate(&outlook, 1), 4.0);
}

#[test]
fn a_missing_signal_is_named_and_the_other_stands_in() {
    let outlook = outlook(hour(0), prices(&[10.0]), None, "minimize = 'carbon'");
    assert_close(rate(&outlook, 0), 10.0);
    assert_eq!(outlook.status(Carbon), Status::Missing);
    assert!(outlook.warnings[0].contains("no carbon signal"), "{:?}", outlook.warnings);
}

#[test]
fn without_any_signal_nothing_is_held_back() {
    let outlook = outlook(hour(0), None, None, "steps = [{ above = -1, gpus = 0 }]");
    assert_eq!((&outlook.rate, &outlook.ceiling), (&None, &Default::default()));
    assert!(outlook.warnings[0].contains("`budget.steps`"));
}

#[test]
fn the_days_beyond_the_signal_repeat_its_shape_and_are_labelled() {
    let outlook = outlook(hour(30), prices(&days(2)), None, "");
    assert_eq!(outlook.status(Price), Status::Known { until: hour(48) });
    assert_eq!(outlook.rate_known_until, hour(48));
    assert_eq!([50, 62, 74].map(|at| rate(&outlook, at).round()), [50.0, 150.0, 50.0]);
    assert_close(rate(&outlook, 10_000), 100.0);
    let estimated = &outlook.price.unwrap().estimated;
    assert_eq!([47, 48].map(|at| estimated.at(hour(at))), [false, true]);
}

#[test]
fn a_dear_last_hour_raises_the_next_hours_more_than_later_ones() {
    let mut values = days(3);
    values.extend([140.0; 3]);
    let outlook = outlook(hour(74), prices(&values), None, "");
    assert!(rate(&outlook, 75) > 120.0, "{}", rate(&outlook, 75));
    assert!(rate(&outlook, 75 + 96) < 55.0, "{}", rate(&outlook, 75 + 96));
}

#[test]
fn a_gap_is_filled_from_the_same_hours_of_other_days() {
    let mut values = days(3);
    values[35..37].fill(f64::NAN);
    let outlook = outlook(hour(35), prices(&values), None, "");
    assert_eq!((outlook.status(Price), outlook.rate_known_until), (Status::Estimated, hour(35)));
    assert_eq!([35, 36].map(|at| rate(&outlook, at).round()), [50.0, 150.0]);
}

#[test]
fn a_stale_signal_says_so_and_keeps_its_last_shape() {
    let outlook = outlook(hour(2400), prices(&days(2)), None, "");
    assert_eq!(outlook.status(Price), Status::Stale { ended: hour(48) });
    assert_eq!([2401, 2413].map(|at| rate(&outlook, at).round()), [50.0, 150.0]);
}

#[test]
fn a_signal_that_starts_next_month_still_gives_a_rate() {
    let outlook = outlook(hour(-900), prices(&[80.0]), None, "");
    assert_eq!(outlook.status(Price), Status::Estimated);
    assert_close(rate(&outlook, -900), 80.0);
}

#[test]
fn a_replayed_day_repeats_at_its_own_pace() {
    let start = Instant::from_millis(1_700_000_000_123);
    let step = Span::from_millis(2500);
    let price = Some(signal(SignalUnit::PerMwh("EUR".into()), start, step, &days(1)));
    let (signals, day) = (Signals { price, carbon: None }, Span::from_secs(60));
    let outlook = Outlook::new(start, &signals, &Settings::default(), day, TOTALS);
    let rate = |seconds| outlook.rate.as_ref().unwrap().at(start + Span::from_secs(seconds));
    assert_eq!([60, 89, 90].map(|seconds| rate(seconds).round()), [50.0, 50.0, 150.0]);
    assert!(start < outlook.refresh_at && outlook.refresh_at <= start + step);
}

#[test]
fn the_smallest_step_that_applies_holds_but_not_below_the_floor() {
    let budget = "planned = false\nfloor = '15%'\n\
                  steps = [{ above = 200, gpus = 0 }, { above = 100, gpus = '50%' }]";
    let outlook = outlook(hour(0), prices(&[-20.0, 100.0, 101.0, 500.0]), None, budget);
    assert_eq!(gpu_ceilings(&outlook), [None, None, Some(5), Some(2)]);
    assert_eq!(outlook.rate, None);
}

#[test]
fn a_percentile_step_holds_in_the_dirtiest_hours() {
    let budget = "steps = [{ signal = 'carbon', above_percentile = 75, gpus = 3 }]";
    let carbon = intensities(&[100.0, 400.0, 200.0, 300.0].repeat(6));
    assert_eq!(gpu_ceilings(&outlook(hour(0), None, carbon, budget)), [None, Some(3), None, None]);
}

#[test]
fn an_hourly_maximum_caps_power_unless_power_is_free_or_the_floor_is_reached() {
    let budget = "max_cost_per_hour = 0.4\npue = 2\nfloor = 2";
    let outlook = outlook(hour(0), prices(&[100.0, -5.0, 1000.0]), None, budget);
    let power = [0, 1, 2].map(|at| outlook.ceiling.power.at(hour(at)));
    assert_eq!(power, [Some(Watts(2000.0)), None, None]);
    assert_eq!(gpu_ceilings(&outlook), [None, None, Some(2)]);
}

#[test]
fn the_tighter_of_cost_and_carbon_maximums_holds() {
    let (price, carbon) = (prices(&[100.0, 100.0]), intensities(&[100.0, 500.0]));
    let budget = "max_cost_per_hour = 0.2\nmax_kg_co2_per_hour = 0.5";
    let ceiling = outlook(hour(0), price, carbon, budget).ceiling;
    assert_eq!([0, 1].map(|at| ceiling.power.at(hour(at)).unwrap().0), [2000.0, 1000.0]);
}

#[test]
fn a_bad_setting_is_named() {
    let cases = [
        ("pue = 0.8", "`budget.pue` is 0.8"),
        ("carbon_price = nan", "`budget.carbon_price`"),
        ("floor = '120%'", "`120%` is not a capacity"),
        ("floor = -1", "a number of GPUs"),
        ("steps = [{ gpus = 1 }]", "step 1 of `budget.steps` needs one number"),
        ("steps = [{ above_percentile = 101, gpus = 1 }]", "from 0 to 100"),
        ("carbon_prize = 3", "unknown field `carbon_prize`"),
    ];
    for (text, expected) in cases {
        let error = match toml::from_str::<Settings>(text) {
            Ok(settings) => settings.validate().unwrap_err().to_string(),
            Err(error) => error.to_string(),
        };
        assert!(error.contains(expected), "{text}: {error}");
    }
}
