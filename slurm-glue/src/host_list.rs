//! Slurm's short forms for lists of names and numbers.

use std::ops::RangeInclusive;

use itertools::Itertools;

/// More than any cluster has, and few enough to hold in memory.
const MAX_LIST: usize = 1 << 20;

/// Expands a list such as `lx[15,32-33],rack[0-1]_blade[01-04]`. `None` if it is malformed.
pub fn names(list: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    for pattern in split_outside('[', ']', list).filter(|pattern| !pattern.is_empty()) {
        names.extend(expand(pattern)?);
        if names.len() > MAX_LIST {
            return None;
        }
    }
    Some(names)
}

/// Expands a list such as `0-3,8`.
pub fn numbers(list: &str) -> Option<Vec<u64>> {
    let ranges: Option<Vec<_>> = list.split(',').map(range).collect();
    Some(ranges?.into_iter().flatten().collect())
}

/// Splits at the commas that stand outside brackets.
pub fn split_outside(open: char, close: char, list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    list.split(move |c| {
        inside = (inside || c == open) && c != close;
        c == ',' && !inside
    })
}

fn expand(pattern: &str) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while let Some((text, after)) = rest.split_once('[') {
        let (ranges, after) = after.split_once(']')?;
        let numbers = padded_numbers(ranges)?;
        if names.len() * numbers.len() > MAX_LIST {
            return None;
        }
        let pairs = names.iter().cartesian_product(&numbers);
        names = pairs.map(|(name, number)| format!("{name}{text}{number}")).collect();
        rest = after;
    }
    (!rest.contains(']')).then(|| names.into_iter().map(|name| name + rest).collect())
}

fn padded_numbers(ranges: &str) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for text in ranges.split(',') {
        let width = text.find('-').unwrap_or(text.len()).min(u8::MAX.into());
        numbers.extend(range(text)?.map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

fn range(text: &str) -> Option<RangeInclusive<u64>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
    (last.checked_sub(first)? < MAX_LIST as u64).then_some(first..=last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_host_list_is_expanded() {
        for (list, expected) in [
            ("n1", "n1"),
            ("", ""),
            ("lx[15,18,32-33]", "lx15 lx18 lx32 lx33"),
            ("linux[0098-0101]", "linux0098 linux0099 linux0100 linux0101"),
            ("n[9-10],login", "n9 n10 login"),
            ("r[0-1]_b[1,3]-ib,gpu-a[07]", "r0_b1-ib r0_b3-ib r1_b1-ib r1_b3-ib gpu-a07"),
        ] {
            assert_eq!(names(list).unwrap().join(" "), expected);
        }
    }

    #[test]
    fn a_malformed_or_endless_list_is_refused() {
        for list in ["n[1-", "n1]", "n[]", "n[3-1]", "n[a]", "n[0-99999999999]", "[0-9999][0-9999]"]
        {
            assert_eq!(names(list), None, "{list}");
        }
    }
}
