//! The numbers of a series. What one number's comma means may depend on all the others.

use itertools::Itertools;

use super::{Entry, Records};
use crate::number::{self, Mark, Number};
use crate::unit::{self, Conversion, UnitClues};
use crate::{Cause, ReadError};

/// One converted value for each entry, or `None` where it is missing.
pub fn read(
    records: &Records,
    unit: UnitClues,
    conversion: &Conversion,
) -> Result<Vec<Option<f64>>, ReadError> {
    let valued = || records.entries.iter().filter(|entry| !number::is_missing(entry.value));
    for entry in valued().dedup_by(|a, b| a.unit == b.unit) {
        if unit::is_foreign(entry.unit) {
            return Err(Cause::OtherQuantity(entry.unit.into()).at(entry.line));
        } else if unit.contradicts(UnitClues::find(entry.unit)) {
            return Err(Cause::MixedUnits(entry.unit.into()).at(entry.line));
        }
    }
    let numbers: Vec<_> = records.entries.iter().map(|entry| parse(entry, unit)).try_collect()?;
    let shows = |mark| numbers.iter().flatten().any(|n| n.mark == Mark::Decimal(mark));
    let (point, comma) = (shows('.'), shows(','));
    // With no better witness, 23.541 ct/kWh has decimals because 23541 ct/kWh would be absurd.
    let could_be_thousands = (numbers.iter().flatten())
        .filter(|number| matches!(number.mark, Mark::Ambiguous(_)))
        .all(|n| conversion.apply(n.value * 1000.0).abs() <= *conversion.plausible().end());

    let value = |entry: &Entry, number: Number| {
        let is_thousands = match (number.mark, point, comma) {
            (Mark::Ambiguous(mark), true, false) => mark == ',',
            (Mark::Ambiguous(mark), false, true) => mark == '.',
            (Mark::Ambiguous('.'), false, false) if !records.point_may_group => false,
            (Mark::Ambiguous(_), ..) if could_be_thousands => {
                return Err(Cause::AmbiguousNumber(entry.value.into()).at(entry.line));
            }
            _ => false,
        };
        let value = if is_thousands { (number.value * 1000.0).round() } else { number.value };
        Some(conversion.apply(value))
            .filter(|value| value.is_finite())
            .ok_or_else(|| Cause::NotANumber(entry.value.into()).at(entry.line))
    };
    (records.entries.iter().zip(&numbers))
        .map(|(entry, number)| number.map(|number| value(entry, number)).transpose())
        .collect()
}

fn parse(entry: &Entry, unit: UnitClues) -> Result<Option<Number>, ReadError> {
    match number::parse(entry.value) {
        Some(number) if unit.contradicts(number.unit) => {
            Err(Cause::MixedUnits(entry.value.into()).at(entry.line))
        }
        None if !number::is_missing(entry.value) => {
            Err(Cause::NotANumber(entry.value.into()).at(entry.line))
        }
        number => Ok(number),
    }
}
