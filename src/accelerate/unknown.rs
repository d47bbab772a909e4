//! What is wrong with a config's layout: keys that mean nothing, and a missing `distributed_type`.

use super::file::{Config, INVALID};
use super::route::{Route, Strategy};
use super::table::{self, Group, OTHER_TOP_LEVEL_KEYS};
use super::value::{Entry, Value, quoted};
use crate::model::finding::{Finding, Severity, codes};
use crate::text::{count, nearest};

codes! {
    /// The config has a key that accelerate 1.16 does not know in that place, so it has no effect. It is
    /// misspelt, indented wrongly, or left from another release; accelerate's own questionnaire writes
    /// a few such keys. Renaming it makes it count, which may change your training.
    UNKNOWN_KEY = "config-unknown-key", Config, Job;

    /// The config has no `distributed_type`, without which accelerate would refuse it. gpulaunch
    /// starts `num_processes` data-parallel workers. Add `distributed_type: MULTI_GPU` to say so.
    NO_TYPE = "config-no-type", Config, Job;
}

/// A file with more is not a config with slips in it, and a longer list would help nobody.
const MOST_NAMED: usize = 10;

pub fn in_file(config: &Config, route: &Route) -> Vec<Finding> {
    if !config.entries.iter().any(|entry| is_top_level(&entry.key)) {
        let source = config.at(None);
        let message = format!("{source} is not an accelerate config: it has none of its keys");
        let hint = "options for your script go after its name; DeepSpeed's JSON goes after `--deepspeed_config_file`";
        return vec![INVALID.error(message, hint).about(&source)];
    }
    let mut unknown = unknown_entries(config);
    let mut findings = Vec::from_iter(missing_type(config, route));
    findings
        .extend(table::sections().filter_map(|(name, group)| malformed_section(config, route, name, group)));
    findings
        .extend(unknown.by_ref().take(MOST_NAMED).map(|(entry, group)| unknown_key(config, entry, group)));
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

/// Each with the group whose section it is in.
fn unknown_entries(config: &Config) -> impl Iterator<Item = (&Entry, Option<&'static Group>)> {
    let top = config.entries.iter().filter(|entry| !is_top_level(&entry.key)).map(|entry| (entry, None));
    top.chain(table::sections().flat_map(|(section, group)| {
        let unknown = config
            .section(section)
            .iter()
            .filter(|entry| table::find(&group.full_name(&entry.key)).is_none());
        unknown.map(move |entry| (entry, Some(group)))
    }))
}

fn unknown_key(config: &Config, entry: &Entry, group: Option<&Group>) -> Finding {
    let source = config.at(entry.line);
    let hint = match (group, table::find(&entry.key)) {
        (None, Some((Group { section: Some(section), .. }, _))) => format!("indent it under `{section}:`"),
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

fn nearest_key(written: &str, group: Option<&Group>) -> Option<&'static str> {
    // Comparing takes time by the length, and no key is nearly this long.
    let written: String = written.to_lowercase().chars().take(100).collect();
    let names: Vec<_> = match group {
        Some(group) => group.keys.iter().map(|key| key.name).collect(),
        None => top_level_keys().collect(),
    };
    // What many keys share would make any two of them look alike.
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

/// accelerate skips such a section, which matters only where the job rests on it.
fn malformed_section(config: &Config, route: &Route, section: &str, group: &Group) -> Option<Finding> {
    let entry = config.entry(section)?;
    if matches!(entry.value, Value::Map(_) | Value::Null) || entry.value == Value::List(Vec::new()) {
        return None;
    }
    let source = config.at(entry.line);
    let message =
        format!("`{section}` ({source}) is {}, not a section of keys", quoted(&entry.value.to_string()));
    let hint = format!("indent `key: value` lines under it, such as `{}: ...`", group.keys.first()?.name);
    let is_needed = group.announced_by.is_some() && route.applies(group.scope);
    let severity = if is_needed { Severity::Error } else { Severity::Warning };
    Some(INVALID.at(severity, message, hint).about(&source))
}

/// Only a file that can mean nothing but data parallelism gets by without its type.
fn missing_type(config: &Config, route: &Route) -> Option<Finding> {
    if route.strategy != Strategy::Open {
        return None;
    }
    let source = config.at(None);
    let message = format!("{source} has no `distributed_type`");
    let mut strategies = table::sections().filter(|(_, group)| group.announced_by.is_some());
    let is_plain = config.entry("num_processes").is_some()
        && strategies.all(|(name, _)| config.section(name).is_empty());
    let finding = if is_plain {
        NO_TYPE.warning(message, "add `distributed_type: MULTI_GPU`")
    } else {
        INVALID.error(message, "add one: `'NO'`, MULTI_GPU, FSDP, DEEPSPEED, MEGATRON_LM or MULTI_CPU")
    };
    Some(finding.about(&source))
}
