//! Findings for values that are invalid, or that accelerate does not list.

use super::choices::{Choice, Choices};
use super::file::INVALID;
use super::method::{LaunchMethod, Strategy};
use super::table::{self, Key, KeyGroup, Scope};
use super::value::quoted;
use super::value_type::ValueType;
use crate::model::finding::{Finding, codes};
use crate::text::nearest;

codes! {
    /// One of accelerate's options was given a value that is not valid. The message says which values are
    /// valid, and `gpulaunch --help` lists the options.
    BAD_VALUE = "invalid-option-value", Config, Usage;

    /// An accelerate setting has a value that accelerate 1.16 does not list for it. The workers get the value
    /// unchanged, because another release may support it. If the value is a mistake, the workers will fail.
    UNUSUAL_VALUE = "config-unusual-value", Config, Job;
}

/// An invalid value in the config is ignored if the job does not use it, as accelerate does.
pub fn values(choices: &Choices, method: &LaunchMethod) -> Vec<Finding> {
    let is_used = |group: &KeyGroup, key: &Key| match key.name {
        "machine_rank" => choices.number("num_machines") != Some(1) && method.strategy != Strategy::Single,
        "main_process_port" => method.strategy != Strategy::Single,
        _ => method.applies(group.scope),
    };
    let check = |(group, key): (&KeyGroup, &Key)| {
        let choice = choices.get(key.name)?;
        let matters = is_used(group, key) || choice.is_from_a_flag();
        matters.then(|| check_value(choice, key)).flatten()
    };
    table::keys().filter_map(check).chain(fsdp_1_value_under_fsdp_2(choices, method)).collect()
}

/// A common mistake: the user changes only `fsdp_version` in a file that accelerate wrote.
fn fsdp_1_value_under_fsdp_2(choices: &Choices, method: &LaunchMethod) -> Option<Finding> {
    const KEY: &str = "fsdp_reshard_after_forward";
    choices.is("fsdp_version", "2").filter(|_| method.applies(Scope::Fsdp))?;
    let choice = choices.get(KEY).filter(|choice| choice.written.boolean().is_none())?;
    let message = format!("{} is {}, which FSDP 2 does not accept", choice.named(KEY), quoted(&choice.text));
    let hint = "write `true` for FULL_SHARD, or `false` for SHARD_GRAD_OP";
    Some(UNUSUAL_VALUE.warning(message, hint).about(&choice.source))
}

fn check_value(choice: &Choice, key: &Key) -> Option<Finding> {
    let words = match key.kind {
        ValueType::OneOf(words) | ValueType::Suggested(words) => words,
        _ => &[],
    };
    // FSDP's workers also accept the number that corresponds to a name.
    let is_unusual =
        !words.is_empty() && !words.contains(&choice.text.as_str()) && choice.written.integer().is_none();
    if choice.is_valid && !is_unusual {
        return None;
    }
    let seen = format!("{} is {}", choice.named(key.name), quoted(&choice.text));
    let spellings = [choice.text.to_uppercase(), choice.text.to_lowercase()];
    let near = spellings.iter().find_map(|text| nearest(text, words.iter().copied()));
    let hint = match near {
        Some(word) => format!("did you mean `{word}`?"),
        None => format!("it must be {}", key.kind.expected()),
    };
    let finding = match (choice.is_valid, choice.is_from_a_flag()) {
        (true, _) => UNUSUAL_VALUE.warning(format!("{seen}, which accelerate 1.16 does not know"), hint),
        (false, true) => BAD_VALUE.error(format!("{seen}, which is not valid"), hint),
        (false, false) => INVALID.error(format!("{seen}, which is not valid"), hint),
    };
    Some(finding.about(&choice.source))
}
