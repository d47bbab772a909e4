//! Warns about settings that accelerate ignores silently. gpulaunch ignores them too, because applying them
//! would change how an existing job trains.

use super::choices::{Choice, Given};
use super::file::Config;
use super::method::Strategy;
use super::settings::AccelerateSettings;
use super::table::{self, Delivery, GROUPS, KeyGroup, Scope};
use super::value::{ConfigValue, quoted};
use super::value_type::ValueType;
use crate::model::environment::Environment;
use crate::model::finding::{Finding, codes};
use crate::text::{join, shell_word};

codes! {
    /// A setting was given that `accelerate launch` silently ignores in this kind of job. gpulaunch ignores
    /// it too, so that the job trains as it did before. The hint says how to make the setting take effect,
    /// which may change your training. If you do not need the setting, remove it.
    SETTING = "setting-ignored", Config, Job;

    /// The config has `distributed_type: NO`, which starts one process and ignores `num_processes` and
    /// `num_machines`, as `accelerate launch` does. To start all the processes, pass `--multi_gpu` or write
    /// `distributed_type: MULTI_GPU`. The global batch size then grows with the number of processes.
    COUNT = "count-ignored", Shape, Job;

    /// If `deepspeed_config_file` is set, accelerate's workers refuse a config that also has settings which
    /// belong in DeepSpeed's JSON file, such as `zero_stage` or `mixed_precision`. Move these settings to the
    /// JSON file. A script that does not use accelerate's DeepSpeed plugin is not affected.
    DEEPSPEED_TWICE = "deepspeed-settings-twice", Config, Job;
}

pub fn all(settings: &AccelerateSettings, given: &Given, environment: &Environment) -> Vec<Finding> {
    let mut findings =
        Vec::from_iter(one_process(settings).filter(|_| !given.contains_key("nproc_per_node")));
    findings.extend(machine_rank(settings).filter(|_| !given.contains_key("nnodes")));
    let checks = [overridden_type, use_cpu, fsdp_version, deepspeed_twice];
    findings.extend(checks.iter().filter_map(|check| check(settings)));
    findings.extend(GROUPS.iter().filter_map(|group| unused_group(settings, group)));
    findings.extend(single_keys(settings, environment));
    findings
}

fn ignored(choice: &Choice, name: &str, why: &str, hint: impl Into<String>) -> Finding {
    SETTING.warning(format!("{} has no effect: {why}", choice.named(name)), hint).about(&choice.source)
}

fn one_process(settings: &AccelerateSettings) -> Option<Finding> {
    let source = settings.unranked.as_ref()?;
    let mut counts = ["num_processes", "num_machines"].into_iter();
    let name = counts.find(|name| settings.choices.number(name).is_some_and(|count| count > 1))?;
    let choice = settings.choices.get(name)?;
    let message = format!(
        "{} is {}, but `distributed_type: NO` ({source}) starts one process",
        choice.named(name),
        choice.text
    );
    let flag = if settings.cpu.is_some() { "--cpu --num_processes N" } else { "--multi_gpu" };
    Some(COUNT.warning(message, format!("pass `{flag}` to start all the processes")).about(&choice.source))
}

fn machine_rank(settings: &AccelerateSettings) -> Option<Finding> {
    let machines = settings.choices.is("num_machines", "1")?;
    let rank =
        settings.choices.get("machine_rank").filter(|_| settings.choices.number("machine_rank") > Some(0))?;
    let why = format!("the job has 1 machine (from {machines}), so this machine does not join any others");
    Some(ignored(rank, "machine_rank", &why, "pass `--num_machines` if the job has several machines"))
}

/// The scope of the file's `distributed_type`, if a flag has overridden that type.
fn overridden_scope(settings: &AccelerateSettings) -> Option<Scope> {
    let scope = match Strategy::of_type(&settings.choices.get("distributed_type")?.text) {
        Strategy::Fsdp => Scope::Fsdp,
        Strategy::DeepSpeed => Scope::DeepSpeed,
        Strategy::Megatron => Scope::Megatron,
        _ => return None,
    };
    (!settings.method.applies(scope)).then_some(scope)
}

fn overridden_type(settings: &AccelerateSettings) -> Option<Finding> {
    overridden_scope(settings)?;
    let (choice, flag) = (settings.choices.get("distributed_type")?, settings.method.source.as_ref()?);
    let name = format!("distributed_type: {}", choice.text);
    Some(ignored(
        choice,
        &name,
        &format!("{flag} overrides it"),
        format!("remove {flag} to train with {}", choice.text),
    ))
}

fn use_cpu(settings: &AccelerateSettings) -> Option<Finding> {
    settings.choices.on("use_cpu").filter(|_| settings.cpu.is_none() && !settings.method.is_from_a_flag)?;
    let hint = "pass `--cpu`, or write `distributed_type: MULTI_CPU`";
    Some(ignored(settings.choices.get("use_cpu")?, "use_cpu", "this `distributed_type` runs on GPUs", hint))
}

/// Two keys choose the sharding. Each version of FSDP reads one of them and ignores the other.
fn fsdp_version(settings: &AccelerateSettings) -> Option<Finding> {
    const STRATEGY: &str = "fsdp_sharding_strategy";
    const RESHARD: &str = "fsdp_reshard_after_forward";
    let sharding = |name| match settings.choices.get(name).map(|choice| choice.text.to_uppercase()).as_deref()
    {
        None | Some("TRUE" | "1") => "FULL_SHARD".to_owned(),
        Some("FALSE" | "2") => "SHARD_GRAD_OP".to_owned(),
        Some(other) => other.to_owned(),
    };
    let version = settings.choices.number("fsdp_version").unwrap_or(1);
    let (read, unread) = if version == 1 { (STRATEGY, RESHARD) } else { (RESHARD, STRATEGY) };
    let choice = settings.choices.get(unread).filter(|_| settings.method.applies(Scope::Fsdp))?;
    // People set `fsdp_sharding_strategy` together with a boolean so that one file works with both versions.
    let is_for_other_version = settings.choices.get(read).is_some() && choice.written.boolean().is_some();
    (sharding(read) != sharding(unread) && !is_for_other_version).then(|| {
        let why = format!("FSDP {version} reads `{read}`, and so shards as {}", quoted(&sharding(read)));
        ignored(choice, unread, &why, format!("set `{read}` instead"))
    })
}

fn deepspeed_twice(settings: &AccelerateSettings) -> Option<Finding> {
    const JSON_FILE_KEYS: [&str; 9] = [
        "gradient_accumulation_steps",
        "gradient_clipping",
        "mixed_precision",
        "offload_optimizer_device",
        "offload_optimizer_nvme_path",
        "offload_param_device",
        "offload_param_nvme_path",
        "zero3_save_16bit_model",
        "zero_stage",
    ];
    let file = settings.deepspeed_file.as_ref()?;
    let twice: Vec<_> =
        settings.deepspeed_fields.iter().filter(|field| JSON_FILE_KEYS.contains(&field.as_str())).collect();
    (!twice.is_empty()).then(|| {
        let keys = join(twice.iter().map(|key| quoted(key)), ", ");
        let message = format!(
            "the config sets {keys} together with a DeepSpeed file (from {}), which accelerate's workers refuse",
            file.source
        );
        DEEPSPEED_TWICE
            .warning(message, "remove these keys from the config, and set them in DeepSpeed's file")
            .about(&file.source)
    })
}

fn unused_group(settings: &AccelerateSettings, group: &KeyGroup) -> Option<Finding> {
    if settings.method.applies(group.scope) || overridden_scope(settings) == Some(group.scope) {
        return None;
    }
    let (why, hint) = match group.scope {
        Scope::Always => return None,
        Scope::NotDeepSpeed => (
            "accelerate does not pass it to the workers under DeepSpeed",
            "remove it, or export its variable (see `--help`)",
        ),
        Scope::Fsdp => ("the job does not use FSDP", "remove it, or pass `--use_fsdp`"),
        Scope::DeepSpeed => (
            "the job does not use DeepSpeed",
            "remove it, or pass `--use_deepspeed`; options for your script go after its name",
        ),
        Scope::Megatron => ("the job does not use Megatron-LM", "remove it, or pass `--use_megatron_lm`"),
        Scope::Parallelism if settings.method.is_simple() => {
            ("the job is not distributed over GPUs", "remove it")
        }
        Scope::Parallelism => {
            ("parallelism_config is not enabled", "remove it, or pass `--use_parallelism_config`")
        }
        Scope::Fp8 => ("the job does not train in fp8", "remove it, or pass `--mixed_precision fp8`"),
        Scope::Simple => ("only jobs on CPUs use it", "remove it"),
        Scope::Never => ("only jobs on TPUs or SageMaker use it", "remove it"),
    };
    let mut changed = group.keys.iter().filter_map(|key| Some((key.name, settings.choices.changed(key)?)));
    let (name, first) = changed.next()?;
    let others = join(changed.map(|(name, _)| format!("`{name}`")), ", ");
    let why = if others.is_empty() { why.to_owned() } else { format!("{why}; the same is true of {others}") };
    Some(ignored(first, name, &why, hint))
}

fn single_keys(settings: &AccelerateSettings, environment: &Environment) -> impl Iterator<Item = Finding> {
    table::keys().filter(|(group, _)| settings.method.applies(group.scope)).filter_map(|(_, key)| {
        let choice = settings.choices.get(key.name)?;
        match key.delivery {
            Delivery::NeverSet(variable) if !environment.contains(variable) && choice.text != "none" => {
                let hint = format!("run `export {variable}={}`", shell_word(&choice.text));
                Some(ignored(choice, key.name, "accelerate never passes it to the workers", hint))
            }
            _ if key.kind == ValueType::PythonBool
                && choice.text == "True"
                && choice.written.boolean() == Some(false) =>
            {
                let message = format!(
                    "{} is treated as true: accelerate reads every non-empty value of this flag as true",
                    choice.source
                );
                Some(
                    SETTING.warning(message, "pass `''` as its value to make it false").about(&choice.source),
                )
            }
            _ => None,
        }
    })
}

/// Top-level keys that accelerate reads from the file but does not use.
pub fn in_file(config: &Config, given: &Given) -> Vec<Finding> {
    let unused = |key: &str, matters: &dyn Fn(&ConfigValue) -> bool, why: &str, hint: &str| {
        let entry = config.entry(key).filter(|entry| matters(&entry.value) && !given.contains_key(key))?;
        let source = config.at(entry.line);
        Some(SETTING.warning(format!("`{key}` ({source}) has no effect: {why}"), hint).about(&source))
    };
    let only_the_flag = "accelerate reads only the flag";
    let is_on = |value: &ConfigValue| value.boolean() == Some(true);
    let is_c10d = |value: &ConfigValue| value.to_string().eq_ignore_ascii_case("c10d");
    let is_replaced = |_: &ConfigValue| {
        config.entry("dynamo_backend").is_some() && !config.section("dynamo_config").is_empty()
    };
    let is_overridden = |value: &ConfigValue| {
        is_on(value) && config.entry("mixed_precision").is_some_and(|entry| entry.value.to_string() != "fp16")
    };
    let findings = [
        unused("enable_cpu_affinity", &is_on, only_the_flag, "remove it, or pass `--enable_cpu_affinity`"),
        unused("rdzv_backend", &is_c10d, only_the_flag, "remove it, or pass `--rdzv_backend c10d`"),
        unused(
            "dynamo_config",
            &is_replaced,
            "the top-level `dynamo_backend` replaces it",
            "move `dynamo_backend` into `dynamo_config`",
        ),
        unused("fp16", &is_overridden, "`mixed_precision` replaces it", "remove it"),
    ];
    findings.into_iter().flatten().collect()
}
