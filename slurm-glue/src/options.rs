//! Reading the options that an admin has Ebbtide pass to `sbatch`.

/// The last value of an option, in any of `--long=v`, `--long v`, `-sv` and `-s v`.
pub fn option_value<'a>(words: &'a [String], long: &str, short: Option<&str>) -> Option<&'a str> {
    words.iter().enumerate().rev().find_map(|(index, word)| {
        if word == long || Some(word.as_str()) == short {
            return words.get(index + 1).map(String::as_str);
        }
        let after_long = word.strip_prefix(long).and_then(|rest| rest.strip_prefix('='));
        after_long.or_else(|| word.strip_prefix(short?))
    })
}

/// If `words` would keep Ebbtide from following a job, what they must be.
pub fn forbidden_option(words: &[String]) -> Option<&'static str> {
    // sbatch takes any abbreviation of an option that is not ambiguous.
    let has = |starts: &[&str]| words.iter().any(|word| starts.iter().any(|s| word.starts_with(s)));
    if has(&["--job", "-J"]) {
        Some("without --job-name, since Ebbtide finds its Slurm jobs by their names")
    } else if has(&["--clusters", "--cluster=", "-M"]) || words.iter().any(|w| w == "--cluster") {
        Some("without --clusters; run the manager on the cluster whose nodes it is to use")
    } else if has(&["--array", "-a", "-W"]) || words.iter().any(|word| word == "--wait") {
        Some("without --array and --wait, since each sbatch must make one job and return")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(String::from).collect()
    }

    #[test]
    fn the_last_value_counts_however_it_is_written() {
        for line in ["-p a --partition=b", "--partition a -pb", "-pa --partition b -N1", "-p b"] {
            assert_eq!(option_value(&words(line), "--partition", Some("-p")), Some("b"), "{line}");
        }
        assert_eq!(option_value(&words("--time-min=5"), "--time", Some("-t")), None);
    }

    #[test]
    fn options_that_would_hide_a_job_are_forbidden() {
        for line in ["-Jx", "--clusters=far", "--cluster far", "-M far", "--wait", "--array=1-3"] {
            assert!(forbidden_option(&words(line)).is_some(), "{line}");
        }
        assert_eq!(forbidden_option(&words("--wait-all-nodes=1 --account=a --qos=high")), None);
    }
}
