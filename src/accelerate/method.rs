//! Decides which launch method accelerate would use, and therefore which settings apply.

use super::choices::Choices;
use super::file::Config;
use super::table::Scope;
use crate::model::finding::{Finding, codes};
use crate::model::source::Source;
use crate::text;

codes! {
    /// `--cpu`, `--multi_gpu`, `--use_fsdp` and `--use_deepspeed` each choose how the job trains, so
    /// only one of them can be given. Remove the others.
    CONFLICTING_FLAGS = "conflicting-strategies", Config, Usage;
}

/// The flags that override the file's `distributed_type`, highest priority first.
const STRATEGY_FLAGS: [(&str, Strategy); 5] = [
    ("cpu", Strategy::Cpu),
    ("use_deepspeed", Strategy::DeepSpeed),
    ("use_fsdp", Strategy::Fsdp),
    ("use_megatron_lm", Strategy::Megatron),
    ("multi_gpu", Strategy::DataParallel),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strategy {
    /// The user chose none: a single process on one GPU, and data parallelism on several GPUs.
    #[default]
    Unspecified,
    Single,
    Cpu,
    DataParallel,
    Fsdp,
    Megatron,
    DeepSpeed,
}

impl Strategy {
    pub fn of_type(distributed_type: &str) -> Self {
        match distributed_type {
            "NO" => Self::Single,
            "MULTI_CPU" => Self::Cpu,
            "FSDP" => Self::Fsdp,
            "MEGATRON_LM" => Self::Megatron,
            "DEEPSPEED" => Self::DeepSpeed,
            _ => Self::DataParallel,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct LaunchMethod {
    pub strategy: Strategy,
    /// The flag or config line that chose the strategy.
    pub source: Option<Source>,
    /// A flag chose the strategy, so the file's `distributed_type` is ignored.
    pub is_from_a_flag: bool,
    /// Megatron can be added to FSDP.
    megatron: bool,
    parallelism: bool,
    fp8: bool,
}

impl LaunchMethod {
    pub fn choose(config: Option<&Config>, choices: &Choices) -> Self {
        let by_flag = STRATEGY_FLAGS.iter().find_map(|&(name, strategy)| Some((strategy, choices.on(name)?)));
        let by_file =
            choices.get("distributed_type").map(|kind| (Strategy::of_type(&kind.text), &kind.source));
        let count_is_a_flag = choices.get("num_processes").is_some_and(|count| count.is_from_a_flag());
        let chosen = match (by_flag, by_file) {
            // Without `--num_processes`, `--cpu` only moves the single process to the CPU. It adds no ranks.
            (Some((Strategy::Cpu, _)), Some((Strategy::Single, _))) if !count_is_a_flag => by_file,
            _ => by_flag.or(by_file),
        };
        let strategy = chosen.map_or(Strategy::Unspecified, |(strategy, _)| strategy);
        let has_section = config.is_some_and(|config| !config.section("parallelism_config").is_empty());
        Self {
            strategy,
            source: chosen.map(|(_, source)| source.clone()),
            is_from_a_flag: by_flag.is_some(),
            megatron: strategy == Strategy::Megatron
                || (strategy == Strategy::Fsdp && choices.on("use_megatron_lm").is_some()),
            parallelism: choices.on("use_parallelism_config").is_some() || (has_section && by_flag.is_none()),
            fp8: choices.is("mixed_precision", "fp8").is_some(),
        }
    }

    /// Whether accelerate would start one plain process, without torchrun.
    pub fn is_simple(&self) -> bool {
        matches!(self.strategy, Strategy::Single | Strategy::Cpu)
    }

    pub fn applies(&self, scope: Scope) -> bool {
        match scope {
            Scope::Always => true,
            Scope::NotDeepSpeed => self.strategy != Strategy::DeepSpeed,
            Scope::Fsdp => self.strategy == Strategy::Fsdp,
            Scope::DeepSpeed => self.strategy == Strategy::DeepSpeed,
            Scope::Megatron => self.megatron,
            Scope::Parallelism => self.parallelism && !self.is_simple(),
            Scope::Fp8 => self.fp8,
            Scope::Simple => self.is_simple() || self.strategy == Strategy::Unspecified,
            Scope::Never => false,
        }
    }
}

pub fn conflicting_flags(choices: &Choices) -> Option<Finding> {
    let exclusive = STRATEGY_FLAGS.iter().filter(|(_, strategy)| *strategy != Strategy::Megatron);
    let given: Vec<_> = exclusive.filter_map(|(name, _)| choices.on(name)).collect();
    let [_, .., last] = given[..] else { return None };
    let message = format!("{} cannot be used together", text::join(&given, " and "));
    Some(CONFLICTING_FLAGS.error(message, "keep one of them").about(last))
}
