//! The flags laid over the config: one value for each key that somebody chose.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::Given;
use super::file::{Config, INVALID};
use super::kind::{Kind, Origin};
use super::route::{Route, Strategy};
use super::table::{self, Group, Key, Scope};
use super::value::{Entry, Value, quoted};
use crate::model::finding::{Finding, codes};
use crate::model::source::{Source, Sourced};
use crate::text::nearest;

codes! {
    /// One of accelerate's options was given a value that it cannot take. The message says what it
    /// takes; `gpulaunch --help` lists the options.
    BAD_VALUE = "invalid-option-value", Config, Usage;

    /// An accelerate setting has a value that accelerate 1.16 does not list for it. It is passed on
    /// as it is, since another release may know it. If it is a slip, the workers will fail on it.
    UNUSUAL_VALUE = "config-unusual-value", Config, Job;
}

#[derive(Clone, Debug)]
pub struct Choice {
    /// What the workers would get. For a value that is not valid, what was written.
    pub text: String,
    pub written: Value,
    pub source: Source,
    is_valid: bool,
}

/// By the key's full name. Only the fp8 section, which accelerate passes on whole, adds names that
/// the table lacks.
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
            choices.set(name, &Value::Text(flag.value.clone()), flag.source.clone());
        }
        choices
    }

    fn take_top_level(&mut self, config: &Config) {
        for Entry { key, line, value } in &config.entries {
            let source = config.at(*line);
            match key.as_str() {
                "fp16" if value.truth() == Some(true) && config.entry("mixed_precision").is_none() => {
                    self.set("mixed_precision", &Value::Text("fp16".to_owned()), source);
                }
                "dynamo_backend" => self.set(key, value, source),
                // accelerate's own mark for a count that the file leaves open.
                "num_processes" if value.whole() == Some(-1) => {}
                _ if table::find(key).is_some_and(|(_, key)| key.is_top_level) => {
                    self.set(key, value, source)
                }
                _ => {}
            }
        }
    }

    /// accelerate sets whichever flag a key names, so a key also counts in another group's section.
    fn take_section(&mut self, config: &Config, section: &str, group: &Group) {
        if section == "dynamo_config" && config.entry("dynamo_backend").is_some() {
            return;
        }
        for entry in config.section(section) {
            let name = group.full_name(&entry.key);
            let fits_a_variable = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            if table::find(&name).is_some() || (group.scope == Scope::Fp8 && fits_a_variable) {
                self.set(&name, &entry.value, config.at(entry.line));
            }
        }
    }

    fn set(&mut self, name: &str, written: &Value, source: Source) {
        let kind = table::find(name).map_or(Kind::Text, |(_, key)| key.kind);
        if origin(&source) == Origin::File && kind.is_left_open_by(written) {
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
        Some(choice.source.clone().gave(choice.text.parse().ok()?))
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.parsed(name).map(|number| number.value)
    }

    /// What chose this value for the key, if anything did.
    pub fn is(&self, name: &str, text: &str) -> Option<&Source> {
        self.get(name).filter(|choice| choice.text == text).map(|choice| &choice.source)
    }

    /// What turned this switch on, if anything did.
    pub fn on(&self, name: &str) -> Option<&Source> {
        self.get(name).filter(|choice| choice.written.truth() == Some(true)).map(|choice| &choice.source)
    }

    /// The key's choice, unless that only repeats the default.
    pub fn changed(&self, key: &Key) -> Option<&Choice> {
        let truth = |text: &str| Value::Text(text.to_owned()).truth();
        let means = |default: &str, text: &str| {
            default == text || truth(default).is_some_and(|t| truth(text) == Some(t))
        };
        self.get(key.name).filter(|choice| !key.default.is_some_and(|default| means(default, &choice.text)))
    }

    pub fn outside_the_table(&self) -> impl Iterator<Item = (&String, &Choice)> {
        self.0.iter().filter(|(name, _)| table::find(name).is_none())
    }

    /// A bad value that the job does not use is no obstacle, to accelerate or to us.
    pub fn bad_values(&self, route: &Route) -> Vec<Finding> {
        let is_used = |group: &Group, key: &Key| match key.name {
            "machine_rank" => self.number("num_machines") != Some(1) && route.strategy != Strategy::Single,
            "main_process_port" => route.strategy != Strategy::Single,
            _ => route.applies(group.scope),
        };
        let judge = |(group, key): (&Group, &Key)| {
            let choice = self.get(key.name)?;
            let matters = is_used(group, key) || choice.is_from_a_flag();
            matters.then(|| choice.objection(key)).flatten()
        };
        table::keys().filter_map(judge).chain(self.fsdp_1_word_under_fsdp_2(route)).collect()
    }

    /// The slip of those who change only `fsdp_version` in a file that accelerate wrote.
    fn fsdp_1_word_under_fsdp_2(&self, route: &Route) -> Option<Finding> {
        const KEY: &str = "fsdp_reshard_after_forward";
        self.is("fsdp_version", "2").filter(|_| route.applies(Scope::Fsdp))?;
        let choice = self.get(KEY).filter(|choice| choice.written.truth().is_none())?;
        let message =
            format!("{} is {}, which FSDP 2 does not take", choice.named(KEY), quoted(&choice.text));
        let hint = "write `true` for FULL_SHARD, or `false` for SHARD_GRAD_OP";
        Some(UNUSUAL_VALUE.warning(message, hint).about(&choice.source))
    }
}

impl Choice {
    pub fn is_from_a_flag(&self) -> bool {
        origin(&self.source) == Origin::Flag
    }

    /// "`--zero_stage`", or "`zero_stage` (ds.yaml:4)".
    pub fn named(&self, name: &str) -> String {
        if self.is_from_a_flag() { self.source.to_string() } else { format!("`{name}` ({})", self.source) }
    }

    fn objection(&self, key: &Key) -> Option<Finding> {
        let words = match key.kind {
            Kind::OneOf(words) | Kind::Usually(words) => words,
            _ => &[],
        };
        // FSDP's workers also take a word's number.
        let is_unusual =
            !words.is_empty() && !words.contains(&self.text.as_str()) && self.written.whole().is_none();
        if self.is_valid && !is_unusual {
            return None;
        }
        let seen = format!("{} is {}", self.named(key.name), quoted(&self.text));
        let spellings = [self.text.to_uppercase(), self.text.to_lowercase()];
        let near = spellings.iter().find_map(|text| nearest(text, words.iter().copied()));
        let hint = match near {
            Some(word) => format!("did you mean `{word}`?"),
            None => format!("it must be {}", key.kind.expected()),
        };
        let finding = match (self.is_valid, self.is_from_a_flag()) {
            (true, _) => UNUSUAL_VALUE.warning(format!("{seen}, which accelerate 1.16 does not know"), hint),
            (false, true) => BAD_VALUE.error(format!("{seen}, which is not valid"), hint),
            (false, false) => INVALID.error(format!("{seen}, which is not valid"), hint),
        };
        Some(finding.about(&self.source))
    }
}

fn origin(source: &Source) -> Origin {
    if matches!(source, Source::File { .. }) { Origin::File } else { Origin::Flag }
}
