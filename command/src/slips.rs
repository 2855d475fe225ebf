//! Commands that would run, but hardly as their user means.

use ebbtide_proto::v1::JobSpec;

use crate::Refusal;
use crate::words::{line, program_name};

/// `commands` are those that `argv` runs, also through scripts.
pub fn check(
    spec: &JobSpec,
    argv: &[String],
    commands: &[Vec<String>],
    notes: &mut Vec<String>,
) -> Result<(), Refusal> {
    if argv.first().is_some_and(|program| program_name(program) == "sbatch") {
        return Err(Refusal(format!(
            "sbatch would queue the work outside Ebbtide, and succeed at once. Leave it out: \
             `ebbtide submit {}`",
            line(&argv[1..])
        )));
    }
    let words = || argv.iter().chain([&spec.output, &spec.checkpoint_dir]);
    let has = |text: &str| {
        words().find(|word| word.contains(text) && !word.contains(['$', ' ', '"', '\'']))
    };
    if let Some(word) = has("{index:").filter(|_| !spec.array.is_empty()) {
        return Err(Refusal(format!(
            "{{index}} takes no format, so `{word}` would be the same in all members; write \
             {{index}}, or format $EBBTIDE_ARRAY_INDEX yourself"
        )));
    }
    if let Some(word) = has("{index}").filter(|_| spec.array.is_empty()) {
        notes.push(format!("`{word}` stays as it is, since there is no --array"));
    }
    let picks_gpus = |word: &&String| {
        word.strip_prefix("CUDA_VISIBLE_DEVICES=")
            .is_some_and(|it| it.starts_with(char::is_numeric))
    };
    if let Some(word) = commands.iter().flatten().find(picks_gpus) {
        notes.push(format!(
            "`{word}` may name other jobs' GPUs; leave it out, since Ebbtide sets it to the job's own"
        ));
    }
    Ok(())
}
