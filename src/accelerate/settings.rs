//! What a config and accelerate's flags come to.

use std::path::PathBuf;

use super::choices::{Choice, Choices};
use super::file::Config;
use super::route::{self, Route, Strategy};
use super::table::{self, Scope};
use super::value::quoted;
use super::{Given, dropped, unknown, unsupported};
use crate::model::environment::Environment;
use crate::model::finding::{Finding, codes, refusal};
use crate::model::source::{Source, Sourced};
use crate::text::printable;

codes! {
    /// The job asks for something that the accelerate installed for the workers predates. Its workers
    /// would ignore the setting and train in another way: FSDP 1 in place of FSDP 2, for one.
    /// Upgrade accelerate in that Python, or remove the setting.
    TOO_OLD = "accelerate-too-old", Python, Job;
}

/// `None` always means that nobody said.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The total over all machines.
    pub num_processes: Option<Sourced<u32>>,
    pub num_machines: Option<Sourced<u32>>,
    pub machine_rank: Option<Sourced<u32>>,
    /// Counts only in a job of several machines.
    pub main_process_ip: Option<Sourced<String>>,
    pub main_process_port: Option<Sourced<u16>>,
    /// `None` for `all` too.
    pub gpu_ids: Option<Sourced<String>>,
    /// What asked for CPUs alone.
    pub cpu: Option<Source>,
    /// What asked for one process with no rank variables. The count is then 1, on one machine.
    pub unranked: Option<Source>,
    /// accelerate would give no rank variables to this job if it came to one worker in all.
    pub unranked_if_alone: bool,
    pub cpu_affinity: Option<Source>,
    pub deepspeed_file: Option<Sourced<PathBuf>>,
    pub(super) choices: Choices,
    pub(super) route: Route,
    pub(super) has_config: bool,
    /// The keys of the file's DeepSpeed section, in order, and `mixed_precision` if it is the file's.
    pub(super) deepspeed_fields: Vec<String>,
}

/// `given` may also name torchrun's `rdzv_backend`, `nnodes` and `nproc_per_node`, to show that the
/// file's counterparts are not needed.
pub fn resolve(
    config: Option<&Config>,
    given: &Given,
    environment: &Environment,
) -> (Settings, Vec<Finding>) {
    let settings = Settings::new(config, given);
    let Settings { choices, route, .. } = &settings;
    if let Some(elsewhere) = unsupported::platform(choices, route) {
        // The rest of such a file follows other rules, so anything more would be noise.
        return (settings, vec![elsewhere]);
    }
    let mut findings = choices.bad_values(route);
    findings.extend(route::rival_flags(choices));
    findings.extend(config.map(|config| unknown::in_file(config, route)).unwrap_or_default());
    findings.extend(unsupported::launcher(choices, route, environment));
    if refusal(&findings).is_some() {
        // What would be ignored depends on values that have yet to be mended.
        return (settings, findings);
    }
    findings.extend(dropped::all(&settings, given, environment));
    findings.extend(config.map(|config| dropped::in_file(config, given)).unwrap_or_default());
    (settings, findings)
}

impl Settings {
    fn new(config: Option<&Config>, given: &Given) -> Self {
        let choices = Choices::gather(config, given);
        let route = Route::choose(config, &choices);
        let chose = |strategy| route.source.clone().filter(|_| route.strategy == strategy);
        let unranked = chose(Strategy::Single);
        let count = |name| unranked.clone().map(|source| source.gave(1)).or_else(|| choices.parsed(name));
        let use_cpu = choices.on("use_cpu").filter(|_| route.applies(Scope::Simple));
        let is_alone = choices.number("num_machines") == Some(1) && !given.contains_key("nnodes");
        let text = |name| choices.parsed::<String>(name);
        Self {
            num_processes: count("num_processes"),
            num_machines: count("num_machines"),
            machine_rank: choices.parsed("machine_rank").filter(|_| unranked.is_none() && !is_alone),
            main_process_ip: text("main_process_ip").filter(|address| !address.value.is_empty()),
            main_process_port: choices.parsed("main_process_port"),
            gpu_ids: text("gpu_ids").filter(|ids| !ids.value.eq_ignore_ascii_case("all")),
            cpu: choices.on("cpu").or(use_cpu).cloned().or_else(|| chose(Strategy::Cpu)),
            unranked_if_alone: route.applies(Scope::Simple),
            cpu_affinity: choices.on("enable_cpu_affinity").cloned(),
            deepspeed_file: text("deepspeed_config_file")
                .filter(|file| route.applies(Scope::DeepSpeed) && file.value != "none")
                .map(|file| file.map(PathBuf::from)),
            has_config: config.is_some(),
            deepspeed_fields: config.map(|config| deepspeed_fields(config, &choices)).unwrap_or_default(),
            unranked,
            choices,
            route,
        }
    }

    /// Refuses the settings that the workers' accelerate, of this version, would ignore.
    pub fn against_version(&self, installed: Option<&str>) -> Vec<Finding> {
        let Some((installed, [major, minor, ..])) = installed.map(|text| (text, release(text))) else {
            return Vec::new();
        };
        let in_use = table::keys().filter(|(group, _)| self.route.applies(group.scope));
        let too_new = in_use.filter_map(|(_, key)| {
            let since = key.since.filter(|&since| (0, 0) < (major, minor) && (major, minor) < since)?;
            Some((since, key.name, self.choices.changed(key)?))
        });
        let refuse = |((major, minor), name, choice): (_, _, &Choice)| {
            let message = format!(
                "{} is {}, which needs accelerate {major}.{minor}, but the workers have {}",
                choice.named(name),
                quoted(&choice.text),
                printable(installed),
            );
            TOO_OLD
                .error(message, format!("run `pip install 'accelerate>={major}.{minor}'`"))
                .about(&choice.source)
        };
        // One upgrade mends them all.
        too_new.max_by_key(|(since, ..)| *since).map(refuse).into_iter().collect()
    }
}

fn deepspeed_fields(config: &Config, choices: &Choices) -> Vec<String> {
    let mut fields: Vec<_> =
        config.section("deepspeed_config").iter().map(|entry| entry.key.to_lowercase()).collect();
    let precision = "mixed_precision".to_owned();
    if choices.get(&precision).is_some_and(|choice| !choice.is_from_a_flag()) && !fields.contains(&precision)
    {
        fields.push(precision);
    }
    fields
}

/// The first three numbers of `1.10.0.dev0` or `550.40.07`. Zero stands for one that is not there.
pub fn release(version: &str) -> [u32; 3] {
    let mut parts = version.trim().split(|c: char| !c.is_ascii_digit());
    std::array::from_fn(|_| parts.next().and_then(|part| part.parse().ok()).unwrap_or(0))
}
