//! A price that repeats every week, for sites without a market price.

use ebbtide_scheduler::{
    Instant, Interval, Signal, SignalKind, Span, WEEKDAYS, WrittenTime, weekdays,
};
use itertools::Itertools;
use serde::Deserialize;

use crate::{Unit, Zone, one_or_many};

const MINUTES_A_DAY: usize = 24 * 60;
const MINUTES_A_WEEK: usize = 7 * MINUTES_A_DAY;

/// A valid tariff: exactly one price for every minute of the week.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Spelling")]
pub struct Tariff {
    spelling: Spelling,
    /// Each price with the minute of the week at which it ends, counted from Monday 00:00.
    week: Vec<(usize, f64)>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Spelling {
    timezone: Zone,
    unit: Unit,
    /// The price outside all periods.
    price: f64,
    #[serde(default)]
    periods: Vec<Period>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Period {
    /// The days on which the period begins; all of them if empty.
    #[serde(default, deserialize_with = "one_or_many")]
    days: Vec<String>,
    from: Option<WrittenTime>,
    until: Option<WrittenTime>,
    price: f64,
}

#[derive(Debug, thiserror::Error)]
enum TariffError {
    #[error("a tariff's unit is a price such as ct/kWh, not `{0}`")]
    NotAPrice(String),
    #[error("a tariff's price must be a finite number")]
    NotFinite,
    #[error("`{0}` is not a day of the week; write it like \"mon-fri\" or [\"sat\", \"sun\"]")]
    Day(String),
    #[error("`{0}` is not a time of day; write it like \"07:30\"")]
    Time(String),
    #[error("periods {0} and {1} of the tariff overlap on {2}; give each time one price")]
    Overlap(usize, usize, &'static str),
}

impl Tariff {
    /// The prices for all of `from..until`, by the wall clock of the tariff's zone.
    pub fn signal(&self, from: Instant, until: Instant) -> Signal {
        let Spelling { timezone, unit, .. } = &self.spelling;
        let until = until.min(jiff::Timestamp::MAX.into());
        let mut intervals = Vec::<Interval>::new();
        let mut start = from.max(jiff::Timestamp::MIN.into());
        while start < until {
            let wall = timezone.rules().to_datetime(start.timestamp());
            let minute = wall.weekday().to_monday_zero_offset() as usize * MINUTES_A_DAY
                + wall.hour() as usize * 60
                + wall.minute() as usize;
            let (ends, value) = self.week[self.week.partition_point(|&(end, _)| end <= minute)];
            let change = start.floor(Span::from_mins(1)) + Span::from_mins((ends - minute) as i64);
            let clock_change = timezone.rules().following(start.timestamp()).next();
            let end = clock_change.map_or(until, |c| until.min(c.timestamp().into())).min(change);
            match intervals.last_mut() {
                Some(last) if last.value == value => last.end = end,
                _ => intervals.push(Interval { start, end, value }),
            }
            start = end;
        }
        Signal::new(unit.conversion.to.clone(), intervals).expect("each step moves forward")
    }
}

impl TryFrom<Spelling> for Tariff {
    type Error = TariffError;

    fn try_from(spelling: Spelling) -> Result<Self, TariffError> {
        let conversion = &spelling.unit.conversion;
        if conversion.to.kind() != SignalKind::Price {
            return Err(TariffError::NotAPrice(spelling.unit.to_string()));
        }
        let prices = spelling.periods.iter().map(|period| period.price).chain([spelling.price]);
        if prices.map(|price| conversion.apply(price)).any(|price| !price.is_finite()) {
            return Err(TariffError::NotFinite);
        }
        let mut owners = vec![None; MINUTES_A_WEEK];
        for (index, period) in spelling.periods.iter().enumerate() {
            for minute in period.minutes()? {
                if let Some(other) = owners[minute].replace(index) {
                    let day = WEEKDAYS[minute / MINUTES_A_DAY];
                    return Err(TariffError::Overlap(other + 1, index + 1, day));
                }
            }
        }
        let price =
            |owner: Option<usize>| owner.map_or(spelling.price, |i| spelling.periods[i].price);
        let week = (1..)
            .zip(owners.into_iter().map(|owner| conversion.apply(price(owner))))
            .coalesce(|a, b| if a.1 == b.1 { Ok(b) } else { Err((a, b)) })
            .collect();
        Ok(Self { spelling, week })
    }
}

impl Period {
    /// Its minutes of the week. One that ends no later than it begins runs into the next day.
    fn minutes(&self) -> Result<Vec<usize>, TariffError> {
        let from = self.from.clone().map_or(Ok(0), minute_of_day)?;
        let until = self.until.clone().map_or(Ok(MINUTES_A_DAY), minute_of_day)?;
        let until = if until <= from { until + MINUTES_A_DAY } else { until };
        let read = |text: &String| weekdays(text).ok_or_else(|| TariffError::Day(text.clone()));
        let mut days: Vec<usize> = self.days.iter().map(read).flatten_ok().try_collect()?;
        if days.is_empty() {
            days.extend(0..7);
        }
        let minutes = days.into_iter().unique().cartesian_product(from..until);
        Ok(minutes.map(|(day, minute)| (day * MINUTES_A_DAY + minute) % MINUTES_A_WEEK).collect())
    }
}

fn minute_of_day(time: WrittenTime) -> Result<usize, TariffError> {
    let text = time.into_text();
    match text.trim().split(':').map(str::parse::<usize>).collect_vec()[..] {
        [Ok(24), Ok(0)] => Ok(MINUTES_A_DAY),
        [Ok(hour @ ..24), Ok(minute @ ..60)] | [Ok(hour @ ..24), Ok(minute @ ..60), Ok(0)] => {
            Ok(hour * 60 + minute)
        }
        _ => Err(TariffError::Time(text)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tariff(periods: &str) -> Result<Tariff, toml::de::Error> {
        let head = "timezone = 'Europe/Berlin'\nunit = 'ct/kWh'\nprice = 20";
        toml::from_str(&format!("{head}\nperiods = [{periods}]"))
    }

    fn changes(tariff: &Tariff, from: &str, until: &str) -> Vec<String> {
        let [from, until] = [from, until].map(|t| t.parse::<jiff::Timestamp>().unwrap().into());
        let signal = tariff.signal(from, until);
        assert_eq!(signal.coverage(), Some((from, until)));
        signal.intervals().iter().map(|i| format!("{} {}", i.start, i.value)).collect()
    }

    #[test]
    fn working_hours_follow_the_wall_clock_across_a_clock_change() {
        let tariff = tariff("{days = 'Mon-Fri', from = '07:00', until = 20:00:00, price = 32.5}");
        assert_eq!(
            changes(&tariff.unwrap(), "2026-03-27T12:00Z", "2026-03-30T12:00Z"),
            ["2026-03-27T12:00:00Z 325", "2026-03-27T19:00:00Z 200", "2026-03-30T05:00:00Z 325"]
        );
    }

    #[test]
    fn a_night_runs_into_the_next_day_and_the_next_week() {
        let tariff = tariff("{days = ['sun'], from = '22:00', until = '06:00', price = 9}");
        assert_eq!(
            changes(&tariff.unwrap(), "2026-01-04T00:00Z", "2026-01-07T00:00Z"),
            ["2026-01-04T00:00:00Z 200", "2026-01-04T21:00:00Z 90", "2026-01-05T05:00:00Z 200"]
        );
    }

    #[test]
    fn a_faulty_tariff_is_refused_with_its_cause() {
        for (periods, cause) in [
            ("{price = 1}, {days = 'tue', price = 2}", "periods 1 and 2 of the tariff overlap"),
            ("{days = 'workdays', price = 1}", "`workdays` is not a day"),
            ("{from = '25:00', price = 1}", "`25:00` is not a time of day"),
            ("{price = nan}", "finite"),
        ] {
            let error = tariff(periods).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
