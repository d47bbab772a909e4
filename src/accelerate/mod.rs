//! accelerate's config file and flags, and the variables that they become.
//!
//! `file` and `yaml` read a [`Config`]. `choices` merges the flags with it. `method` decides how accelerate
//! would launch the job. `variables` computes the workers' variables for that method. All of them use
//! `table`. The behaviour follows accelerate 1.16.

mod choices;
mod file;
mod ignored;
mod invalid;
mod method;
mod resolve;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod unknown;
mod unsupported;
mod value;
mod value_type;
mod variables;
mod yaml;

pub use choices::Given;
pub use file::{Config, default_config, read};
pub use resolve::resolve;
pub use settings::{AccelerateSettings, release};
pub use variables::{FIRST_DRIVER_FOR_RTX_40, NodeContext, RTX_40_VARIABLES};

/// A flag of `accelerate launch` that torchrun does not have.
#[derive(Clone, Debug)]
pub struct Flag {
    /// With underscores, and without the leading dashes.
    pub name: &'static str,
    /// The name of its value in the help. `None` for a switch.
    pub value_name: Option<&'static str>,
    pub choices: &'static [&'static str],
    pub help: String,
    /// `None` hides the flag from the help. Such a flag is parsed only to give an error or a warning.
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
