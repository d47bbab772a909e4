//! Tests the findings and variables that a config and flags produce. `tests/dropin` compares the variables
//! with those that the real accelerate sets.

mod findings;
mod reading;
mod shape;

use std::collections::BTreeMap;
use std::path::Path;

use super::{AccelerateSettings, Config, Given, NodeContext, resolve};
use crate::model::environment::Environment;
use crate::model::finding::Finding;
use crate::model::source::Source;

/// In the arguments of `job`, `yaml` uses `;` to end a line, and is empty if there is no file. `words`
/// contains flags as `name` or `name=value`, and variables as `NAME=value`.
struct ResolvedJob {
    settings: AccelerateSettings,
    findings: Vec<Finding>,
    environment: Environment,
}

fn job(yaml: &str, words: &str) -> ResolvedJob {
    let config = (!yaml.is_empty()).then(|| parse(yaml.replace("; ", "\n").as_bytes()).unwrap());
    ResolvedJob::new(config.as_ref(), words)
}

fn parse(bytes: &[u8]) -> Result<Config, Finding> {
    Config::parse(Path::new("c.yaml"), bytes)
}

impl ResolvedJob {
    fn new(config: Option<&Config>, words: &str) -> Self {
        let pairs = words.split_whitespace().map(|word| word.split_once('=').unwrap_or((word, "true")));
        let (variables, flags): (Vec<_>, Vec<_>) =
            pairs.partition(|(name, _)| name.starts_with(char::is_uppercase));
        let flag = |(name, value): (&str, &str)| {
            (name.to_owned(), Source::flag(format!("--{name}")).with_value(value.to_owned()))
        };
        let given: Given = flags.into_iter().map(flag).collect();
        let environment = variables.into_iter().collect();
        let (settings, findings) = resolve(config, &given, &environment);
        Self { settings, findings, environment }
    }

    fn variables(&self) -> BTreeMap<String, String> {
        self.variables_with(&[], "580.1")
    }

    fn variables_with(&self, gpu_names: &[&str], driver: &str) -> BTreeMap<String, String> {
        let workers = self.settings.num_processes.as_ref().map_or(2, |total| total.value);
        let context = NodeContext {
            environment: &self.environment,
            working_directory: Path::new("/cwd"),
            local_workers: workers,
            world_size: workers,
            is_ranked: self.settings.unranked.is_none(),
            physical_cores: Some(16),
            gpu_names,
            driver_version: Some(driver),
        };
        let variables = self.settings.variables(&context).into_iter();
        variables.map(|(name, value)| (name, value.value.into_string().unwrap())).collect()
    }
}
