//! Any other table of times and values. Nothing is assumed that the table does not say.

use ebbtide_scheduler::SignalKind;
use itertools::Itertools;

use crate::input::Row;
use crate::series::{Candidate, Label};
use crate::table::{Clock, Column, Table};
use crate::unit::UnitClues;
use crate::{Cause, Limit, ReadError, number, words};

const PRICE_PARTS: &str = "price preis prix precio preco prezzo prijs pris hinta cena tarif lmp";
const CARBON_PARTS: &str = "carbon co2 intensit emission moer";
/// Marks of a column that is not a signal, unless it states a signal's whole unit.
const OTHER_WORDS: &str = "mw kw gw mwh kwh gwh percent percentage share volume load consumption \
    id index no nr";
const ZONE_WORDS: &str = "zone area region node location country hub bzn";

/// A column of numbers, with what the table says of its unit.
struct Values<'t, 'a> {
    column: &'t Column<'a>,
    unit: UnitClues,
    is_other: bool,
    /// How surely this is a signal, and the usual one of its kind.
    rank: [bool; 5],
}

pub fn candidates<'a>(table: &Table<'a>, clock: &Clock) -> Result<Vec<Candidate<'a>>, ReadError> {
    let (units, currencies) =
        (table.column("unit units einheit"), table.column("currency wahrung"));
    let is_taken = |column: &Column| {
        let mut taken = [units, currencies].into_iter().flatten().map(|c| c.index);
        clock.columns.contains(&column.index) || taken.contains(&column.index)
    };
    let (values, texts): (Vec<_>, Vec<_>) = (table.columns.iter().filter(|c| !is_taken(c)))
        .map(|column| Values::of(column).ok_or(column))
        .partition_result();
    if values.iter().all(|values| values.is_other) {
        return Err(Cause::NoValueColumn.into());
    }
    let key = key_column(table, clock, &texts);
    let groups = table.groups(&[key])?;
    Limit::Series.check(groups.len() * values.len())?;

    let in_titles = table.titles.iter().map(|row| UnitClues::find(&row.cells().join(" ")));
    let in_titles = in_titles.filter(|clues| clues.conversion().is_some()).exactly_one().ok();
    let labels = values.iter().map(|column| column.label(&values)).collect_vec();
    let mut candidates = Vec::new();
    for group in &groups {
        let in_rows = [units, currencies, key].map(|column| UnitClues::find(group.first(column)));
        let in_rows =
            in_rows[0].or(in_rows[1]).or(Some(in_rows[2]).filter(is_whole).unwrap_or_default());
        for (values, label) in values.iter().zip(&labels) {
            let mut label = label.clone();
            label.zone = group.first(key).into();
            let unit = values.unit.or(in_rows).or(in_titles.unwrap_or_default());
            let units =
                units.or(currencies).filter(|_| values.unit.kind.or(in_rows.kind) == in_rows.kind);
            candidates.push(group.candidate_with_units(clock, values.column, label, unit, units));
        }
    }
    Ok(candidates)
}

fn is_whole(unit: &UnitClues) -> bool {
    unit.conversion().is_some()
}

/// The column that tells zones apart, where each has rows of its own.
fn key_column<'t, 'a>(
    table: &Table,
    clock: &Clock,
    texts: &[&'t Column<'a>],
) -> Option<&'t Column<'a>> {
    let mut texts = texts.iter().copied().filter(|column| !column.sample.is_empty());
    if let Some(named) = texts.clone().find(|column| words::has_word(column.name, ZONE_WORDS)) {
        return Some(named);
    }
    // A column of remarks or of "peak" and "off-peak" must not split a series.
    texts.clone().next()?;
    let time = |row: &Row| {
        let columns = [Some(clock.start.date), clock.start.time, clock.numbers];
        columns.map(|column| column.map(|column| row.cell(column).to_owned()))
    };
    let times = table.rows().iter().map(time).unique().count();
    let times_repeat = 3 * times <= 2 * table.rows().len() && times > 1;
    texts.find(|column| times_repeat && !column.sample.iter().all_equal())
}

impl<'t, 'a> Values<'t, 'a> {
    fn of(column: &'t Column<'a>) -> Option<Self> {
        let heading = column.heading();
        let first_number = column.sample.iter().find_map(|cell| number::parse(cell));
        let stated = UnitClues::find(&heading).or(first_number.map(|n| n.unit).unwrap_or_default());
        let named = [(PRICE_PARTS, SignalKind::Price), (CARBON_PARTS, SignalKind::Carbon)];
        let named = named.iter().find(|(parts, _)| words::has_part(&heading, parts));
        let unit = stated.or(UnitClues::of_kind(named.map(|&(_, kind)| kind)));
        let is_other = !is_whole(&unit)
            && (heading.contains('%')
                || words::has_part(&heading, "percent")
                || (unit.kind.is_none() && words::has_word(&heading, OTHER_WORDS)));
        // A price column with nothing but faults in it is still to be refused for those.
        let is_values = first_number.is_some()
            || is_whole(&unit)
            || (unit.kind.is_some() && words::split(column.name).len() == 1);
        let is_direct =
            unit.kind == Some(SignalKind::Carbon) && words::has_word(&heading, "direct");
        let is_named = !column.name.is_empty();
        let rank = [!is_other, unit.kind.is_some(), is_whole(&unit), !is_direct, is_named];
        is_values.then_some(Self { column, unit, is_other, rank })
    }

    /// A column is read only on request if a better one could be of the same kind.
    fn label(&self, all: &[Self]) -> Label {
        let Column { name, index, .. } = *self.column;
        let mut rivals =
            all.iter().filter(|rival| self.unit.kind.or(rival.unit.kind) == rival.unit.kind);
        let outranked = rivals.any(|rival| rival.rank > self.rank);
        let has_namesake = all.iter().filter(|other| other.column.name == name).count() > 1;
        let label = match name.is_empty() || has_namesake {
            true => Label::new("", format!("{name} column {}", index + 1).trim()),
            false => Label::new("", name),
        };
        label.alias(words::before_bracket(name)).on_request(outranked || self.is_other)
    }
}
