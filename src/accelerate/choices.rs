//! Merges the flags and the config into one value for each key that the user set. Flags override the config.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::file::Config;
use super::table::{self, Key, KeyGroup, Scope};
use super::value::{ConfigEntry, ConfigValue};
use super::value_type::{ValueOrigin, ValueType};
use crate::model::source::{Source, Sourced};

/// The flags that were typed, by their names with underscores. A switch has the value `true`.
pub type Given = BTreeMap<String, Sourced<String>>;

#[derive(Clone, Debug)]
pub struct Choice {
    /// The text that the workers would get. If the value is not valid, the text that the user wrote.
    pub text: String,
    pub written: ConfigValue,
    pub source: Source,
    pub is_valid: bool,
}

/// Indexed by the key's full name. A name that is not in the table can come only from the fp8 section,
/// because accelerate passes every key of that section to the workers.
#[derive(Clone, Debug, Default)]
pub struct Choices(BTreeMap<String, Choice>);

impl Choices {
    pub fn gather(config: Option<&Config>, given: &Given) -> Self {
        let mut choices = Self::default();
        if let Some(config) = config {
            choices.take_top_level(config);
            for (section, group) in table::sections() {
                choices.take_section(config, section, group);
            }
        }
        for (name, flag) in given.iter().filter(|(name, _)| table::find(name).is_some()) {
            choices.set(name, &ConfigValue::Text(flag.value.clone()), flag.source.clone());
        }
        choices
    }

    fn take_top_level(&mut self, config: &Config) {
        for ConfigEntry { key, line, value } in &config.entries {
            let source = config.at(*line);
            match key.as_str() {
                "fp16" if value.boolean() == Some(true) && config.entry("mixed_precision").is_none() => {
                    self.set("mixed_precision", &ConfigValue::Text("fp16".to_owned()), source);
                }
                "dynamo_backend" => self.set(key, value, source),
                // accelerate writes -1 to mean that the file gives no count.
                "num_processes" if value.integer() == Some(-1) => {}
                _ if table::find(key).is_some_and(|(_, key)| key.is_top_level) => {
                    self.set(key, value, source)
                }
                _ => {}
            }
        }
    }

    /// accelerate sets the flag that a key names, so a key also takes effect in another group's section.
    fn take_section(&mut self, config: &Config, section: &str, group: &KeyGroup) {
        if section == "dynamo_config" && config.entry("dynamo_backend").is_some() {
            return;
        }
        for entry in config.section(section) {
            let name = group.full_name(&entry.key);
            let is_valid_variable_name = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            if table::find(&name).is_some() || (group.scope == Scope::Fp8 && is_valid_variable_name) {
                self.set(&name, &entry.value, config.at(entry.line));
            }
        }
    }

    fn set(&mut self, name: &str, written: &ConfigValue, source: Source) {
        let kind = table::find(name).map_or(ValueType::Text, |(_, key)| key.kind);
        if origin(&source) == ValueOrigin::File && kind.is_unset(written) {
            return;
        }
        let converted = kind.convert(written, origin(&source));
        let is_valid = converted.is_some();
        let text = converted.unwrap_or_else(|| written.to_string());
        self.0.insert(name.to_owned(), Choice { text, written: written.clone(), source, is_valid });
    }

    pub fn get(&self, name: &str) -> Option<&Choice> {
        self.0.get(name)
    }

    pub fn parsed<T: FromStr>(&self, name: &str) -> Option<Sourced<T>> {
        let choice = self.get(name).filter(|choice| choice.is_valid)?;
        Some(choice.source.clone().with_value(choice.text.parse().ok()?))
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.parsed(name).map(|number| number.value)
    }

    /// The source of the key's value, if that value is `text`.
    pub fn is(&self, name: &str, text: &str) -> Option<&Source> {
        self.get(name).filter(|choice| choice.text == text).map(|choice| &choice.source)
    }

    /// The source that turned this switch on, if it is on.
    pub fn on(&self, name: &str) -> Option<&Source> {
        self.get(name).filter(|choice| choice.written.boolean() == Some(true)).map(|choice| &choice.source)
    }

    /// The key's value, unless it equals the default.
    pub fn changed(&self, key: &Key) -> Option<&Choice> {
        let boolean = |text: &str| ConfigValue::Text(text.to_owned()).boolean();
        let means = |default: &str, text: &str| {
            default == text || boolean(default).is_some_and(|t| boolean(text) == Some(t))
        };
        self.get(key.name).filter(|choice| !key.default.is_some_and(|default| means(default, &choice.text)))
    }

    pub fn outside_the_table(&self) -> impl Iterator<Item = (&String, &Choice)> {
        self.0.iter().filter(|(name, _)| table::find(name).is_none())
    }
}

impl Choice {
    pub fn is_from_a_flag(&self) -> bool {
        origin(&self.source) == ValueOrigin::Flag
    }

    /// "`--zero_stage`", or "`zero_stage` (ds.yaml:4)".
    pub fn named(&self, name: &str) -> String {
        if self.is_from_a_flag() { self.source.to_string() } else { format!("`{name}` ({})", self.source) }
    }
}

fn origin(source: &Source) -> ValueOrigin {
    if matches!(source, Source::File { .. }) { ValueOrigin::File } else { ValueOrigin::Flag }
}
