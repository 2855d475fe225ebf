//! Time zones as headers and cells name them.

use jiff::SignedDuration;
use jiff::civil::DateTime;
use jiff::tz::{Offset, TimeZone};

use crate::{Cause, words};

pub const CENTRAL_EUROPE: &str = "Europe/Berlin";
pub const US_EASTERN: &str = "America/New_York";

/// An abbreviation that means one thing the world over. CST and IST do not.
#[derive(Debug, PartialEq)]
pub struct Season {
    name: &'static str,
    hours: i8,
    zone: &'static str,
}

const SEASONS: [Season; 15] = {
    const fn season(name: &'static str, hours: i8, zone: &'static str) -> Season {
        Season { name, hours, zone }
    }
    [
        season("WET", 0, "Europe/Lisbon"),
        season("WEST", 1, "Europe/Lisbon"),
        season("BST", 1, "Europe/London"),
        season("CET", 1, CENTRAL_EUROPE),
        season("CEST", 2, CENTRAL_EUROPE),
        season("MEZ", 1, CENTRAL_EUROPE),
        season("MESZ", 2, CENTRAL_EUROPE),
        season("EET", 2, "Europe/Helsinki"),
        season("EEST", 3, "Europe/Helsinki"),
        season("EST", -5, US_EASTERN),
        season("EDT", -4, US_EASTERN),
        season("MST", -7, "America/Denver"),
        season("MDT", -6, "America/Denver"),
        season("PST", -8, "America/Los_Angeles"),
        season("PDT", -7, "America/Los_Angeles"),
    ]
};

/// What follows a time of day.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Suffix {
    Offset(Offset),
    Season(&'static Season),
}

impl Suffix {
    /// Reads `Z`, `UTC`, `+01:00`, `GMT+1` or `CEST`.
    pub fn parse(text: &str) -> Option<Self> {
        let is = |text: &str, name: &str| text.eq_ignore_ascii_case(name);
        let offset = match text.split_at_checked(3) {
            Some((name, rest)) if is(name, "UTC") || is(name, "GMT") => rest,
            _ => text,
        };
        if is(text, "Z") || (offset.is_empty() && !text.is_empty()) {
            return Some(Self::Offset(Offset::UTC));
        }
        let season = || SEASONS.iter().find(|season| is(text, season.name)).map(Self::Season);
        parse_offset(offset).map(Self::Offset).or_else(season)
    }

    /// Refuses `CET` in July, which some mean literally and others as the local time.
    pub fn offset(self, wall: DateTime) -> Result<Offset, Cause> {
        let season = match self {
            Self::Offset(offset) => return Ok(offset),
            Self::Season(season) => season,
        };
        let (offset, zone) = (Offset::constant(season.hours), named(season.zone));
        // An interval that ends at the clock change still belongs to the old season.
        let just_before = wall.saturating_sub(SignedDuration::from_secs(1));
        let in_force = |wall| offset.to_timestamp(wall).is_ok_and(|t| zone.to_offset(t) == offset);
        match in_force(wall) || in_force(just_before) {
            true => Ok(offset),
            false => Err(Cause::WrongSeason(season.name)),
        }
    }
}

/// For the names in this crate's own code.
pub fn named(name: &'static str) -> TimeZone {
    TimeZone::get(name).expect("the bundled database has this zone")
}

/// Reads `+1`, `-05`, `+0530` or `+05:30`.
pub fn parse_offset(text: &str) -> Option<Offset> {
    let (sign, digits) = match text.split_at_checked(1)? {
        ("+", digits) => (1, digits),
        ("-", digits) => (-1, digits),
        _ => return None,
    };
    let (hours, minutes) = match digits.split_once(':') {
        Some(parts) => parts,
        None if digits.len() == 4 => digits.split_at_checked(2)?,
        None => (digits, "0"),
    };
    let (hours, minutes) = (hours.parse::<u8>().ok()?, minutes.parse::<u8>().ok()?);
    let seconds = i32::from(hours) * 3600 + i32::from(minutes) * 60;
    Offset::from_seconds(sign * seconds).ok().filter(|_| hours <= 14 && minutes < 60)
}

/// The zone in a header such as `MTU (CET/CEST)`, `start_utc` or `Time [Europe/Oslo]`.
///
/// European markets write CET all year for the local time. American ones also publish in
/// standard time all year, so EST without EDT settles nothing unless "standard time" is spelled out.
pub fn find(header: &str) -> Option<TimeZone> {
    let header = header.replace(" +", "+").replace("+ ", "+").replace('−', "-");
    let mut tokens = header.split([' ', '(', ')', '[', ']', ',', ';']);
    let spelled_out = tokens.find_map(|token| {
        let upper = token.to_ascii_uppercase();
        match upper.find("UTC").or(upper.find("GMT")) {
            Some(at) => parse_offset(&upper[at + 3..]).map(TimeZone::fixed),
            None => token.contains('/').then(|| TimeZone::get(token).ok())?,
        }
    });
    let seasons = SEASONS.iter().filter(|s| words::has_word(&header, &s.name.to_lowercase()));
    let seasons: Vec<_> = seasons.collect();
    let by_season = seasons.first().filter(|first| first.hours >= 0 || seasons.len() > 1);
    // As in `GMTIntervalEnd`.
    let begins_with_utc = header.starts_with("GMT") || header.starts_with("UTC");
    spelled_out
        .or_else(|| by_season.map(|season| named(season.zone)))
        .or_else(|| {
            let season = seasons.first().filter(|_| words::has_part(&header, "standardtime"))?;
            Some(TimeZone::fixed(Offset::constant(season.hours)))
        })
        .or_else(|| words::has_word(&header, "ept").then(|| named(US_EASTERN)))
        .or_else(|| {
            (begins_with_utc || words::has_word(&header, "utc gmt")).then_some(TimeZone::UTC)
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_names_its_zone_or_none() {
        let july = "2026-07-01T00:00Z".parse().unwrap();
        for (header, hours) in [
            ("MTU (CET/CEST)", Some(2)),
            ("MTU (EET/EEST)", Some(3)),
            ("Zeit (MEZ)", Some(2)),
            ("start_utc", Some(0)),
            ("HourUTC", Some(0)),
            ("Time (UTC +1)", Some(1)),
            ("time [america/los_angeles]", Some(-7)),
            ("Time (GMT/BST)", Some(1)),
            ("Time (EST/EDT)", Some(-4)),
            ("Time (EST)", None),
            ("Eastern Standard Time (EST)", Some(-5)),
            ("GMTIntervalEnd", Some(0)),
            ("Date/Time", None),
            ("local time", None),
        ] {
            let offset = find(header).map(|zone| zone.to_offset(july));
            assert_eq!(offset, hours.map(Offset::constant), "{header}");
        }
    }

    #[test]
    fn every_season_belongs_to_a_zone_that_has_it() {
        for season in &SEASONS {
            let walls = [1, 7].map(|month| jiff::civil::date(2026, month, 15).into());
            let in_force = walls.map(|wall| Suffix::Season(season).offset(wall).is_ok());
            assert_ne!(in_force[0], in_force[1], "{}", season.name);
        }
    }
}
