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
    let head = script.lines().take_while(|it| it.trim().is_empty() || it.trim().starts_with('#'));
    let lines = head.filter_map(|line| line.strip_prefix("#SBATCH")?.split(" #").next());
    lines.flat_map(str::split_whitespace).map(|word| word.replace(['"', '\''], "")).collect()
}

/// The `--time` among sbatch's options: `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`.
pub fn time_option(options: &[String]) -> Option<Duration> {
    let text = option_value(options, "--time", Some("-t"))?;
    let units: &[u64] = match (text.contains('-'), text.matches(':').count()) {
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
