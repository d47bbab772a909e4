//! The variables that `accelerate launch` would give the workers, in addition to torchrun's variables.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::method::Strategy;
use super::settings::{AccelerateSettings, release};
use super::table::{GROUPS, Key, KeyGroup, Scope};
use crate::model::environment::{Environment, Variables};
use crate::model::source::{Source, Sourced};

/// Before this driver, peer-to-peer transfers between RTX 40 cards are broken.
pub const FIRST_DRIVER_FOR_RTX_40: [u32; 3] = [550, 40, 7];
/// accelerate's workers require these variables on a machine that has this problem.
pub const RTX_40_VARIABLES: [&str; 2] = ["NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"];

/// The inputs that are known only after the machine has been inspected.
#[derive(Clone, Copy, Debug)]
pub struct NodeContext<'a> {
    pub environment: &'a Environment,
    pub working_directory: &'a Path,
    /// The number of workers on this machine.
    pub local_workers: u32,
    pub world_size: u32,
    /// Whether the workers also get torchrun's variables.
    pub is_ranked: bool,
    pub physical_cores: Option<u32>,
    /// The names of the visible GPUs.
    pub gpu_names: &'a [&'a str],
    pub driver_version: Option<&'a str>,
}

#[derive(Default)]
struct VariableWriter(Variables);

impl VariableWriter {
    fn set(&mut self, name: &str, value: impl Into<OsString>, source: Option<&Source>) {
        self.0.insert(name.to_owned(), source.cloned().unwrap_or(Source::Default).with_value(value.into()));
    }
}

impl AccelerateSettings {
    /// These variables override torchrun's variables and the inherited environment.
    pub fn variables(&self, context: &NodeContext<'_>) -> Variables {
        let mut output = VariableWriter::default();
        if self.method.applies(Scope::DeepSpeed) {
            self.deepspeed(context, &mut output);
        } else {
            self.default_threads(context, &mut output);
        }
        for group in GROUPS.iter().filter(|group| self.method.applies(group.scope)) {
            self.group(group, &mut output);
        }
        if self.method.is_simple()
            || (self.method.strategy == Strategy::Unspecified && context.world_size == 1)
        {
            self.simple(context, &mut output);
        } else if self.has_rtx_40_fault(context) {
            for name in RTX_40_VARIABLES {
                if !context.environment.contains(name) {
                    output.set(name, "1", Some(&Source::Driver));
                }
            }
        }
        if let Some(source) = self.choices.on("debug") {
            output.set("ACCELERATE_DEBUG_MODE", "true", Some(source));
        }
        if let Some(source) = &self.cpu_affinity {
            output.set("ACCELERATE_CPU_AFFINITY", "1", Some(source));
        }
        output.0
    }

    fn group(&self, group: &KeyGroup, output: &mut VariableWriter) {
        if let Some(name) = group.enabled_variable {
            output.set(name, "true", self.method.source.as_ref());
        }
        for key in group.keys {
            let Some(Sourced { value, source }) = self.delivered(key) else { continue };
            let names = group.variables(key);
            for (name, item) in names.iter().zip(value.splitn(names.len(), ',')) {
                output.set(name, item, Some(&source));
            }
        }
        if group.scope == Scope::Fp8 {
            for (name, choice) in self.choices.outside_the_table() {
                output.set(&group.derived_variable(name), &choice.text, Some(&choice.source));
            }
        }
    }

    /// Defaults are passed too, because accelerate's workers and its launcher have different defaults.
    fn delivered(&self, key: &Key) -> Option<Sourced<String>> {
        if key.needs.is_some_and(|size| self.choices.number(size).unwrap_or(1) <= 1) {
            return None;
        }
        let text = match self.choices.get(key.name) {
            Some(choice) => choice.source.clone().with_value(choice.text.clone()),
            None => Source::Default.with_value(key.default?.to_owned()),
        };
        Some(if key.lower_case { text.map(|text| text.to_lowercase()) } else { text })
    }

    fn simple(&self, context: &NodeContext<'_>, output: &mut VariableWriter) {
        output.set(
            "ACCELERATE_USE_CPU",
            if self.cpu.is_some() { "True" } else { "False" },
            self.cpu.as_ref(),
        );
        if let Some(source) = &self.cpu {
            output.set("KMP_AFFINITY", "granularity=fine,compact,1,0", Some(source));
            output.set("KMP_BLOCKTIME", "1", Some(source));
        }
        // A script that starts its own processes reads their rendezvous address from these variables.
        let several = |name| self.choices.number(name).is_some_and(|count| count > 1);
        if !context.is_ranked && (several("num_processes") || several("num_machines")) {
            for (name, key, default) in [
                ("MASTER_ADDR", "main_process_ip", "127.0.0.1"),
                ("MASTER_PORT", "main_process_port", "29500"),
            ] {
                let choice = self.choices.get(key);
                output.set(
                    name,
                    choice.map_or(default, |choice| &choice.text),
                    choice.map(|choice| &choice.source),
                );
            }
        }
    }

    fn default_threads(&self, context: &NodeContext<'_>, output: &mut VariableWriter) {
        let inherited = context.environment.non_empty("OMP_NUM_THREADS");
        let shares_the_cores = self.choices.on(if self.has_config { "use_cpu" } else { "cpu" });
        let processes = match (&self.unranked, self.choices.number("num_processes")) {
            (Some(_), Some(total)) => total / self.choices.number("num_machines").unwrap_or(1),
            _ => context.local_workers,
        };
        let share = shares_the_cores.and(context.physical_cores).map_or(1, |cores| cores / processes.max(1));
        if inherited.is_none() || (inherited.as_deref() == Some("0") && share > 1) {
            output.set("OMP_NUM_THREADS", share.max(1).to_string(), shares_the_cores);
        }
    }

    fn deepspeed(&self, context: &NodeContext<'_>, output: &mut VariableWriter) {
        let source = self.method.source.as_ref();
        output.set("ACCELERATE_CONFIG_DS_FIELDS", self.deepspeed_fields.join(","), source);
        let inherited = context.environment.get_os("PYTHONPATH").unwrap_or_default().as_bytes();
        let mut paths: Vec<_> =
            inherited.split(|&byte| byte == b':').filter(|path| !path.is_empty()).collect();
        paths.push(context.working_directory.as_os_str().as_bytes());
        output.set("PYTHONPATH", OsStr::from_bytes(&paths.join(&b':')), source);
    }

    /// The workers count all cards of the machine, ignoring the mask, and stop unless both variables are set.
    /// So if there is a mask, one visible card is enough to need the variables.
    fn has_rtx_40_fault(&self, context: &NodeContext<'_>) -> bool {
        let is_masked = self.gpu_ids.is_some() || context.environment.contains("CUDA_VISIBLE_DEVICES");
        (context.gpu_names.len() > 1 || is_masked)
            && context.gpu_names.iter().any(|name| name.contains("RTX 40"))
            && context.driver_version.is_some_and(|version| release(version) < FIRST_DRIVER_FOR_RTX_40)
    }
}
