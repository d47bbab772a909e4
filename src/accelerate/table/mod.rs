//! The table of accelerate's settings. One row gives a setting's flag, config key and variable.

mod rows;
mod schema;

pub use rows::GROUPS;
pub use schema::{Delivery, Key, KeyGroup, Scope};

pub fn keys() -> impl Iterator<Item = (&'static KeyGroup, &'static Key)> {
    GROUPS.iter().flat_map(|group| group.keys.iter().map(move |key| (group, key)))
}

pub fn find(name: &str) -> Option<(&'static KeyGroup, &'static Key)> {
    keys().find(|(_, key)| key.name == name)
}

/// The groups that have a section, with its name.
pub fn sections() -> impl Iterator<Item = (&'static str, &'static KeyGroup)> {
    GROUPS.iter().filter_map(|group| Some((group.section?, group)))
}

/// Top-level keys that accelerate accepts in addition to the sections and the rows marked `top`. They are for
/// TPUs, or have no effect in a file, or are the old spelling of another key.
pub const OTHER_TOP_LEVEL_KEYS: &[&str] = &[
    "command_file",
    "commands",
    "downcast_bf16",
    "dynamo_backend",
    "enable_cpu_affinity",
    "fp16",
    "main_training_function",
    "rdzv_backend",
    "same_network",
    "tpu_env",
    "tpu_name",
    "tpu_use_cluster",
    "tpu_use_sudo",
    "tpu_vm",
    "tpu_zone",
];

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_name_or_variable_appears_twice() {
        let mut seen = BTreeSet::new();
        for (group, key) in keys() {
            for name in group.variables(key).into_iter().chain([key.name.to_owned()]) {
                assert!(seen.insert(name.clone()), "{name}");
            }
            assert!(key.needs.is_none_or(|size| find(size).is_some()), "{}", key.name);
        }
    }
}
