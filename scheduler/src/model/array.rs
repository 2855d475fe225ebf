//! The indices of an array's members, written as for `sbatch --array`.

use std::collections::BTreeSet;
use std::str::FromStr;

const MAX_MEMBERS: usize = 100_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ArraySpec {
    /// Rising, and never empty.
    indices: Vec<u32>,
    limit: Option<u32>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ArrayError {
    #[error("`{0}` is not an array; write 0-99, 1,3,7 or 0-98:2, and add %8 to run 8 at a time")]
    Unreadable(String),
    #[error("the range {0} ends before it starts; write the smaller number first")]
    Backwards(String),
    #[error("an array's step and its limit after % are 1 or more")]
    Zero,
    #[error("the index {0} is in the array twice")]
    Repeated(u32),
    #[error("an array has at most {MAX_MEMBERS} members")]
    TooLarge,
}

impl ArraySpec {
    pub fn indices(&self) -> &[u32] {
        &self.indices
    }

    /// The most members that run at once.
    pub fn limit(&self) -> Option<u32> {
        self.limit
    }
}

impl FromStr for ArraySpec {
    type Err = ArrayError;

    fn from_str(text: &str) -> Result<Self, ArrayError> {
        let unreadable = || ArrayError::Unreadable(text.chars().take(64).collect());
        let number = |part: &str| part.trim().parse::<u32>().map_err(|_| unreadable());
        let positive = |part| Some(number(part)?).filter(|&it| it > 0).ok_or(ArrayError::Zero);
        let (list, limit) = match text.split_once('%') {
            Some((list, limit)) => (list, Some(positive(limit)?)),
            None => (text, None),
        };
        let mut indices = BTreeSet::new();
        for part in list.split(',') {
            let (range, step) = match part.split_once(':') {
                Some((range, step)) if range.contains('-') => (range, positive(step)?),
                _ => (part, 1),
            };
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = (number(first)?, number(last)?);
            if first > last {
                return Err(ArrayError::Backwards(format!("{first}-{last}")));
            }
            for index in (first..=last).step_by(step as usize) {
                if !indices.insert(index) {
                    return Err(ArrayError::Repeated(index));
                } else if indices.len() > MAX_MEMBERS {
                    return Err(ArrayError::TooLarge);
                }
            }
        }
        Ok(Self { indices: indices.into_iter().collect(), limit })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_lists_steps_and_a_limit_are_read_as_sbatch_reads_them() {
        let array: ArraySpec = "9, 0-2,10-15:4%2".parse().unwrap();
        assert_eq!((array.indices(), array.limit()), (&[0, 1, 2, 9, 10, 14][..], Some(2)));
        assert_eq!("7".parse::<ArraySpec>().unwrap().indices(), [7]);
    }

    #[test]
    fn a_wrong_array_names_its_fault() {
        let fault = |text: &str| text.parse::<ArraySpec>().unwrap_err();
        for text in ["", "0..9", "-1", "1-", "1,", "3:2", "0-9%", "0-9%2%2", "0-4294967296"] {
            assert_eq!(fault(text), ArrayError::Unreadable(text.into()));
        }
        assert_eq!(fault("9-0"), ArrayError::Backwards("9-0".into()));
        assert_eq!([fault("0-9%0"), fault("0-9:0")], [ArrayError::Zero, ArrayError::Zero]);
        assert_eq!(fault("0-5,5-9"), ArrayError::Repeated(5));
        assert_eq!(fault("0-4294967295"), ArrayError::TooLarge);
    }
}
