//! The types of the table's rows and groups.

use crate::accelerate::value_type::ValueType;

/// The jobs in which accelerate passes a group of settings to the workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Always,
    NotDeepSpeed,
    Fsdp,
    DeepSpeed,
    Megatron,
    Parallelism,
    Fp8,
    /// Jobs that accelerate starts without torchrun.
    Simple,
    /// Jobs on TPUs or SageMaker, which gpulaunch does not run.
    Never,
}

#[derive(Debug)]
pub struct KeyGroup {
    pub heading: Option<&'static str>,
    pub scope: Scope,
    /// The top-level key that holds these keys in a file.
    pub section: Option<&'static str>,
    /// The prefix that accelerate adds to a key of the section, if the key does not have it.
    pub implied_prefix: &'static str,
    /// The variable's name is this prefix followed by the key in upper case.
    pub variable_prefix: &'static str,
    /// The variable that is `true` when the group applies.
    pub enabled_variable: Option<&'static str>,
    pub keys: &'static [Key],
}

#[derive(Clone, Copy, Debug)]
pub struct Key {
    pub name: &'static str,
    pub kind: ValueType,
    pub is_flag: bool,
    /// Whether the key is read from the top level of a file.
    pub is_top_level: bool,
    /// The value that the workers get if the user gives none.
    pub default: Option<&'static str>,
    pub delivery: Delivery,
    pub lower_case: bool,
    /// The workers get this key only if the key named here is greater than 1.
    pub needs: Option<&'static str>,
    /// The first version of accelerate whose workers use the key.
    pub since: Option<(u32, u32)>,
    help: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// In the variable whose name is the group's prefix followed by the key's name.
    Derived,
    /// The value is passed in these variables. If there are several, each gets one item of the value.
    Named(&'static [&'static str]),
    /// In no variable: only the launcher uses the key.
    LauncherOnly,
    /// Workers read this variable, but accelerate never sets it.
    NeverSet(&'static str),
}

pub(super) const fn key(name: &'static str, kind: ValueType) -> Key {
    Key {
        name,
        kind,
        is_flag: true,
        is_top_level: false,
        default: None,
        delivery: Delivery::Derived,
        lower_case: false,
        needs: None,
        since: None,
        help: "",
    }
}

impl Key {
    pub(super) const fn or(self, default: &'static str) -> Self {
        Self { default: Some(default), ..self }
    }

    pub(super) const fn to(self, variables: &'static [&'static str]) -> Self {
        Self { delivery: Delivery::Named(variables), ..self }
    }

    pub(super) const fn launcher_only(self, help: &'static str) -> Self {
        Self { delivery: Delivery::LauncherOnly, help, ..self }
    }

    pub(super) const fn never_set(self, variable: &'static str) -> Self {
        Self { delivery: Delivery::NeverSet(variable), help: "Has no effect, as under accelerate", ..self }
    }

    pub(super) const fn lower(self) -> Self {
        Self { lower_case: true, ..self }
    }

    pub(super) const fn top(self) -> Self {
        Self { is_top_level: true, ..self }
    }

    pub(super) const fn no_flag(self) -> Self {
        Self { is_flag: false, ..self }
    }

    pub(super) const fn needs(self, size: &'static str) -> Self {
        Self { needs: Some(size), ..self }
    }

    pub(super) const fn since(self, major: u32, minor: u32) -> Self {
        Self { since: Some((major, minor)), ..self }
    }
}

impl KeyGroup {
    pub fn variables(&self, key: &Key) -> Vec<String> {
        match key.delivery {
            Delivery::Derived => vec![self.derived_variable(key.name)],
            Delivery::Named(names) => names.iter().map(|&name| name.to_owned()).collect(),
            Delivery::LauncherOnly | Delivery::NeverSet(_) => Vec::new(),
        }
    }

    pub fn derived_variable(&self, name: &str) -> String {
        format!("{}{}", self.variable_prefix, name.to_ascii_uppercase())
    }

    pub fn help(&self, key: &Key) -> String {
        let what = match key.help {
            "" => format!("Sets {}", self.variables(key).join(", ")),
            help => help.to_owned(),
        };
        let words = match key.kind {
            ValueType::OneOf(words) | ValueType::Suggested(words) => format!(": {}", words.join(", ")),
            _ => String::new(),
        };
        let default = key.default.filter(|_| key.kind != ValueType::Switch);
        format!("{what}{words}{}", default.map(|value| format!(" [default: {value}]")).unwrap_or_default())
    }

    /// The full name of a key that is written in this group's section.
    pub fn full_name(&self, written: &str) -> String {
        let has_prefix = written.starts_with(self.implied_prefix.trim_end_matches('_'));
        format!("{}{written}", if has_prefix { "" } else { self.implied_prefix })
    }
}
