//! Writing the script that runs Ebbtide, and reading the options of one.

use std::time::Duration;

use itertools::Itertools;

use crate::option_value;

const MAX_NOTICE: Duration = Duration::from_mins(5);

/// A script that asks for `options` for `time`, and runs `command`, a line of shell.
pub fn batch_script(purpose: &str, options: &[String], time: Duration, command: &str) -> String {
    let options = options.iter().map(|option| format!("#SBATCH {}", quoted(option))).join("\n");
    let (hours, minutes) = (time.as_secs() / 3600, time.as_secs() / 60 % 60);
    let notice = MAX_NOTICE.min(time / 4).as_secs();
    format!(
        "#!/bin/bash
# {purpose}
# Options given to sbatch override these.
#SBATCH --job-name=ebbtide
{options}
#SBATCH --time={hours}:{minutes:02}:00
#
# Stop in order ahead of the time limit, and keep the log through a requeue.
#SBATCH --signal=B:USR1@{notice}
#SBATCH --open-mode=append

# Slurm signals only this process, hence `exec`.
exec {command}
"
    )
}

/// As one word to sbatch, which reads quotes, `#` and `\` in its own way.
fn quoted(option: &str) -> String {
    if option.chars().all(|it| it.is_ascii_graphic() && !r#""'#\"#.contains(it)) {
        return option.into();
    }
    let line = option.replace(char::is_control, "");
    format!("\"{}\"", line.replace('\\', r"\\").replace('"', "\\\""))
}

/// The words of a script's `#SBATCH` lines, which end at its first command.
pub fn script_options(script: &str) -> Vec<String> {
    let lines = script.lines().take_while(is_in_head).filter_map(|it| it.strip_prefix("#SBATCH"));
    lines.flat_map(words).collect()
}

/// The first `#SBATCH` line that sbatch would not read.
pub fn misplaced_option(script: &str) -> Option<&str> {
    let head = script.lines().take_while(is_in_head).filter(|line| !line.starts_with("#SBATCH"));
    let mut unread = head.chain(script.lines().skip_while(is_in_head)).map(str::trim);
    unread.find(|line| line.starts_with("#SBATCH"))
}

fn is_in_head(line: &&str) -> bool {
    line.trim().is_empty() || line.trim().starts_with('#')
}

/// The reverse of [`quoted`].
fn words(line: &str) -> Vec<String> {
    let (mut words, mut word, mut quote) = (Vec::new(), String::new(), None);
    let mut characters = line.chars();
    while let Some(next) = characters.next() {
        match (next, quote) {
            ('\\', _) => word.extend(characters.next()),
            (_, Some(open)) if next == open => quote = None,
            ('"' | '\'', None) => quote = Some(next),
            ('#', None) => break,
            (_, None) if next.is_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(next),
        }
    }
    words.into_iter().chain([word]).filter(|word| !word.is_empty()).collect()
}

/// The `--time` among sbatch's options.
pub fn time_option(options: &[String]) -> Option<Duration> {
    slurm_time(option_value(options, "--time", Some("-t"))?)
}

/// `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`.
pub(crate) fn slurm_time(text: &str) -> Option<Duration> {
    let units: &[u64] = match (text.contains('-'), text.matches(':').count()) {
        (_, 3..) => return None,
        (true, _) => &[86_400, 3600, 60, 1],
        (false, 2) => &[3600, 60, 1],
        (false, _) => &[60, 1],
    };
    let parts = text.split(['-', ':']).zip(units);
    let seconds = parts.map(|(part, unit)| Some(unit * u64::from(part.parse::<u32>().ok()?)));
    seconds.sum::<Option<u64>>().map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_odd_name_stays_one_word_on_one_line() {
        assert_eq!(quoted("--account=a #\"b\"\nreboot"), r#""--account=a #\"b\"reboot""#);
    }

    #[test]
    fn a_scripts_time_is_read_in_each_of_its_forms() {
        for (text, minutes) in [("90", 90), ("90:00", 90), ("1:30:00", 90), ("1-2", 26 * 60)] {
            let script = format!("#!/bin/sh\n#SBATCH -t {text} # -t 1\ntrue\n#SBATCH -t 2\n");
            assert_eq!(time_option(&script_options(&script)), Some(Duration::from_mins(minutes)));
        }
    }
}
