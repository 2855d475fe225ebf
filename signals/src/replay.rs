//! Plays a past signal back from now, and faster, for demonstrations and tests.

use ebbtide_scheduler::{Instant, Interval, Signal, Span};
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, de};

use ebbtide_scheduler::WrittenTime;

const DAY: Span = Span::from_hours(24);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Replay {
    /// The instant of the signal at which the replay begins.
    #[serde(deserialize_with = "timestamp")]
    pub from: Timestamp,
    /// How long one of the signal's days lasts.
    #[serde(default = "real_time", deserialize_with = "day")]
    pub day: Span,
}

fn real_time() -> Span {
    DAY
}

fn timestamp<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Timestamp, D::Error> {
    let text = WrittenTime::deserialize(deserializer)?.into_text();
    text.parse().map_err(|_| {
        de::Error::custom(format!("`{text}` is not an instant; write it like 2023-07-01T00:00:00Z"))
    })
}

fn day<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Span, D::Error> {
    let day = Span::deserialize(deserializer)?;
    if day < Span::from_secs(1) {
        return Err(de::Error::custom("a replayed day must last at least 1s"));
    }
    Ok(day)
}

impl Replay {
    /// The signal's own instant that falls `at` this time of a replay that `started` then.
    pub fn original(&self, at: Instant, started: Instant) -> Instant {
        let elapsed = i128::from((at - started).millis()) * i128::from(DAY.millis());
        let scaled = elapsed.div_euclid(self.day.millis().into());
        let scaled = Span::from_millis(scaled.clamp(i64::MIN.into(), i64::MAX.into()) as i64);
        Instant::from(self.from) + scaled
    }

    /// `signal` with the same values, and its times scaled so that `from` falls at `started`.
    pub fn apply(&self, signal: &Signal, started: Instant) -> Signal {
        let moved = |time: Instant| {
            let elapsed = i128::from((time - Instant::from(self.from)).millis());
            let scaled = (elapsed * i128::from(self.day.millis())).div_euclid(DAY.millis().into());
            started + Span::from_millis(scaled.clamp(i64::MIN.into(), i64::MAX.into()) as i64)
        };
        let intervals = signal
            .intervals()
            .iter()
            .map(|i| Interval { start: moved(i.start), end: moved(i.end), value: i.value })
            .filter(|i| i.start < i.end);
        Signal::new(signal.unit().clone(), intervals.collect())
            .expect("scaling keeps intervals in order")
    }
}

#[cfg(test)]
mod tests {
    use ebbtide_scheduler::SignalUnit;

    use super::*;

    #[test]
    fn a_replay_moves_and_scales_times_but_not_values() {
        let replay: Replay = toml::from_str("from = 1970-01-01T01:00:00Z\nday = '2m'").unwrap();
        let signal = |rows: [(i64, i64, f64); 2]| {
            let intervals = rows.map(|(start, end, value)| Interval {
                start: Instant::from_secs(start),
                end: Instant::from_secs(end),
                value,
            });
            Signal::new(SignalUnit::GramsPerKwh, intervals.into()).unwrap()
        };
        let past = signal([(0, 3600, 300.0), (3600, 10_800, 200.0)]);
        let replayed = replay.apply(&past, Instant::from_secs(1000));
        assert_eq!(replayed, signal([(995, 1000, 300.0), (1000, 1010, 200.0)]));
        let original = replay.original(Instant::from_secs(1010), Instant::from_secs(1000));
        assert_eq!(original, Instant::from_secs(10_800));
    }

    #[test]
    fn a_day_of_no_length_is_refused() {
        let replay = toml::from_str::<Replay>("from = '2023-07-01T00:00:00Z'\nday = '0s'");
        assert!(replay.unwrap_err().to_string().contains("at least 1s"));
    }
}
