//! accelerate's config file and flags, and the variables that they become.
//!
//! `file` and `yaml` read a [`Config`]; `choices` lays the flags over it; `route` picks the way
//! that accelerate would launch it; `variables` gives what the workers would get on that route.
//! All of them are driven by `table`. The model is accelerate 1.16.

mod choices;
mod dropped;
mod file;
mod kind;
mod route;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod unknown;
mod unsupported;
mod value;
mod variables;
mod yaml;

use std::collections::BTreeMap;

pub use file::{Config, default_config, read};
pub use settings::{Settings, release, resolve};
pub use variables::{Context, FIRST_DRIVER_FOR_RTX_40};

use crate::model::source::Sourced;

/// The flags that were typed, by [`Flag::name`]. A switch has the value `true`.
pub type Given = BTreeMap<String, Sourced<String>>;

/// A flag of `accelerate launch` that torchrun does not have.
#[derive(Clone, Debug)]
pub struct Flag {
    /// With underscores, and without the leading dashes.
    pub name: &'static str,
    /// What to call its value in the help. `None` for a switch.
    pub value_name: Option<&'static str>,
    pub choices: &'static [&'static str],
    pub help: String,
    /// `None` for a flag that is only there to be refused or reported, which the help leaves out.
    pub heading: Option<&'static str>,
}

pub fn flags() -> impl Iterator<Item = Flag> {
    table::keys().filter(|(_, key)| key.is_flag).map(|(group, key)| Flag {
        name: key.name,
        value_name: key.kind.value_name(),
        choices: key.kind.choices(),
        help: group.help(key),
        heading: group.heading,
    })
}
