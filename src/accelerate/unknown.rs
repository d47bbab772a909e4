//! Checks a config's structure: unknown keys, malformed sections and a missing `distributed_type`.

use super::file::{Config, INVALID};
use super::method::{LaunchMethod, Strategy};
use super::table::{self, KeyGroup, OTHER_TOP_LEVEL_KEYS};
use super::value::{ConfigEntry, ConfigValue, quoted};
use crate::model::finding::{Finding, Severity, codes};
use crate::text::{count, nearest};

codes! {
    /// The config has a key that accelerate 1.16 does not know in that place, so the key has no effect. It is
    /// misspelt, indented wrongly, or from another release. `accelerate config` itself writes a few such
    /// keys. If you correct the key, it takes effect, which may change your training.
    UNKNOWN_KEY = "config-unknown-key", Config, Job;

    /// The config has no `distributed_type`, so accelerate would refuse it. gpulaunch starts `num_processes`
    /// data-parallel workers. Add `distributed_type: MULTI_GPU` to make this explicit.
    NO_TYPE = "config-no-type", Config, Job;
}

/// A file with more unknown keys is probably not an accelerate config, so a longer list would not help.
const MAX_KEYS_LISTED: usize = 10;

pub fn in_file(config: &Config, method: &LaunchMethod) -> Vec<Finding> {
    if !config.entries.iter().any(|entry| is_top_level(&entry.key)) {
        let source = config.at(None);
        let message = format!("{source} is not an accelerate config: it has none of accelerate's keys");
        let hint = "options for your script go after its name; DeepSpeed's JSON goes after `--deepspeed_config_file`";
        return vec![INVALID.error(message, hint).about(&source)];
    }
    let mut unknown = unknown_entries(config);
    let mut findings = Vec::from_iter(missing_type(config, method));
    findings
        .extend(table::sections().filter_map(|(name, group)| malformed_section(config, method, name, group)));
    findings.extend(
        unknown.by_ref().take(MAX_KEYS_LISTED).map(|(entry, group)| unknown_key(config, entry, group)),
    );
    if let more @ 1.. = unknown.count() {
        let source = config.at(None);
        findings.push(
            UNKNOWN_KEY
                .warning(format!("{source} has {}", count(more, "more unknown key")), "")
                .about(&source),
        );
    }
    findings
}

fn top_level_keys() -> impl Iterator<Item = &'static str> {
    let rows = table::keys().filter(|(_, key)| key.is_top_level).map(|(_, key)| key.name);
    rows.chain(table::sections().map(|(name, _)| name)).chain(OTHER_TOP_LEVEL_KEYS.iter().copied())
}

fn is_top_level(key: &str) -> bool {
    top_level_keys().any(|known| known == key)
}

/// Each unknown entry, with the group whose section contains it.
fn unknown_entries(config: &Config) -> impl Iterator<Item = (&ConfigEntry, Option<&'static KeyGroup>)> {
    let top = config.entries.iter().filter(|entry| !is_top_level(&entry.key)).map(|entry| (entry, None));
    top.chain(table::sections().flat_map(|(section, group)| {
        let unknown = config
            .section(section)
            .iter()
            .filter(|entry| table::find(&group.full_name(&entry.key)).is_none());
        unknown.map(move |entry| (entry, Some(group)))
    }))
}

fn unknown_key(config: &Config, entry: &ConfigEntry, group: Option<&KeyGroup>) -> Finding {
    let source = config.at(entry.line);
    let hint = match (group, table::find(&entry.key)) {
        (None, Some((KeyGroup { section: Some(section), .. }, _))) => format!("indent it under `{section}:`"),
        (None, Some(_)) => format!("it is not a key; pass `--{}`", entry.key),
        (Some(_), _) if is_top_level(&entry.key) => "it belongs at the top level, not indented".to_owned(),
        _ => match nearest_key(&entry.key, group) {
            Some(near) => format!("did you mean `{near}`?"),
            None => "remove it".to_owned(),
        },
    };
    let message = format!("the key {} ({source}) is unknown, and has no effect", quoted(&entry.key));
    UNKNOWN_KEY.warning(message, hint).about(&source)
}

fn nearest_key(written: &str, group: Option<&KeyGroup>) -> Option<&'static str> {
    // The comparison is slow for long text, and every real key is much shorter than this limit.
    let written: String = written.to_lowercase().chars().take(100).collect();
    let names: Vec<_> = match group {
        Some(group) => group.keys.iter().map(|key| key.name).collect(),
        None => top_level_keys().collect(),
    };
    // Remove the prefixes and the suffix that many keys share, or unrelated keys would seem similar.
    let is_a_section = written.ends_with("_config");
    let stem = |name: &str| {
        let prefixes =
            [group.map_or("", |group| group.implied_prefix), "parallelism_config_", "megatron_lm_"];
        let name = prefixes.iter().fold(name, |name, prefix| name.strip_prefix(prefix).unwrap_or(name));
        name.strip_suffix("_config").filter(|_| is_a_section).unwrap_or(name).to_owned()
    };
    let stems: Vec<_> = names.iter().map(|name| stem(name)).collect();
    let near = nearest(&stem(&written), stems.iter().map(String::as_str))?;
    names.into_iter().find(|name| stem(name) == near)
}

/// accelerate skips such a section. That is an error only if the job needs the section.
fn malformed_section(
    config: &Config,
    method: &LaunchMethod,
    section: &str,
    group: &KeyGroup,
) -> Option<Finding> {
    let entry = config.entry(section)?;
    if matches!(entry.value, ConfigValue::Map(_) | ConfigValue::Null)
        || entry.value == ConfigValue::List(Vec::new())
    {
        return None;
    }
    let source = config.at(entry.line);
    let message =
        format!("`{section}` ({source}) is {}, not a section of keys", quoted(&entry.value.to_string()));
    let hint = format!("indent `key: value` lines under it, such as `{}: ...`", group.keys.first()?.name);
    let is_needed = group.enabled_variable.is_some() && method.applies(group.scope);
    let severity = if is_needed { Severity::Error } else { Severity::Warning };
    Some(INVALID.at(severity, message, hint).about(&source))
}

/// A missing type is accepted only if the file can only describe data parallelism.
fn missing_type(config: &Config, method: &LaunchMethod) -> Option<Finding> {
    if method.strategy != Strategy::Unspecified {
        return None;
    }
    let source = config.at(None);
    let message = format!("{source} has no `distributed_type`");
    let mut strategies = table::sections().filter(|(_, group)| group.enabled_variable.is_some());
    let is_plain = config.entry("num_processes").is_some()
        && strategies.all(|(name, _)| config.section(name).is_empty());
    let finding = if is_plain {
        NO_TYPE.warning(message, "add `distributed_type: MULTI_GPU`")
    } else {
        INVALID.error(
            message,
            "add it, with one of these values: `'NO'`, MULTI_GPU, FSDP, DEEPSPEED, MEGATRON_LM or MULTI_CPU",
        )
    };
    Some(finding.about(&source))
}
