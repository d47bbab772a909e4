//! What accelerate ignores without a word. Honouring it would change a run, so we do the same, and say so.

use super::Given;
use super::choices::Choice;
use super::file::Config;
use super::kind::Kind;
use super::route::Strategy;
use super::settings::Settings;
use super::table::{self, Delivery, GROUPS, Group, Scope};
use super::value::{Value, quoted};
use crate::model::environment::Environment;
use crate::model::finding::{Finding, codes};
use crate::text::{join, printable, shell_word};

codes! {
    /// A setting was given that `accelerate launch` ignores in this kind of job, without saying so.
    /// gpulaunch ignores it too, so that the job trains as it did before. The hint says how to make it
    /// count, which may change your training. Otherwise remove it.
    SETTING = "setting-ignored", Config, Job;

    /// The config has `distributed_type: NO`, which starts one process whatever `num_processes` and
    /// `num_machines` say, as under `accelerate launch`. To use them all, pass `--multi_gpu` or write
    /// `distributed_type: MULTI_GPU`; the global batch size then grows with the count.
    COUNT = "count-ignored", Shape, Job;

    /// With `deepspeed_config_file`, accelerate's workers refuse a config that also holds settings which
    /// belong in DeepSpeed's JSON file, such as `zero_stage` or `mixed_precision`. Move them there.
    /// A script that does not use accelerate's DeepSpeed plugin is not affected.
    DEEPSPEED_TWICE = "deepspeed-settings-twice", Config, Job;
}

pub fn all(settings: &Settings, given: &Given, environment: &Environment) -> Vec<Finding> {
    let mut findings =
        Vec::from_iter(one_process(settings).filter(|_| !given.contains_key("nproc_per_node")));
    findings.extend(machine_rank(settings).filter(|_| !given.contains_key("nnodes")));
    let checks = [displaced_type, use_cpu, fsdp_version, deepspeed_twice];
    findings.extend(checks.iter().filter_map(|check| check(settings)));
    findings.extend(GROUPS.iter().filter_map(|group| unused_group(settings, group)));
    findings.extend(single_keys(settings, environment));
    findings
}

fn ignored(choice: &Choice, name: &str, why: &str, hint: impl Into<String>) -> Finding {
    SETTING.warning(format!("{} has no effect: {why}", choice.named(name)), hint).about(&choice.source)
}

fn one_process(settings: &Settings) -> Option<Finding> {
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
    Some(COUNT.warning(message, format!("pass `{flag}` to start them all")).about(&choice.source))
}

fn machine_rank(settings: &Settings) -> Option<Finding> {
    let machines = settings.choices.is("num_machines", "1")?;
    let rank =
        settings.choices.get("machine_rank").filter(|_| settings.choices.number("machine_rank") > Some(0))?;
    let why = format!("the job has 1 machine (from {machines}), so this one trains alone");
    Some(ignored(rank, "machine_rank", &why, "pass `--num_machines` if it is one of several"))
}

/// The scope of the file's `distributed_type`, where a flag has switched it off.
fn displaced_scope(settings: &Settings) -> Option<Scope> {
    let scope = match Strategy::of_type(&settings.choices.get("distributed_type")?.text) {
        Strategy::Fsdp => Scope::Fsdp,
        Strategy::DeepSpeed => Scope::DeepSpeed,
        Strategy::Megatron => Scope::Megatron,
        _ => return None,
    };
    (!settings.route.applies(scope)).then_some(scope)
}

fn displaced_type(settings: &Settings) -> Option<Finding> {
    displaced_scope(settings)?;
    let (choice, flag) = (settings.choices.get("distributed_type")?, settings.route.source.as_ref()?);
    let name = format!("distributed_type: {}", choice.text);
    Some(ignored(
        choice,
        &name,
        &format!("{flag} takes its place"),
        format!("remove {flag} to train with {}", choice.text),
    ))
}

fn use_cpu(settings: &Settings) -> Option<Finding> {
    settings.choices.on("use_cpu").filter(|_| settings.cpu.is_none() && !settings.route.is_from_a_flag)?;
    let hint = "pass `--cpu`, or write `distributed_type: MULTI_CPU`";
    Some(ignored(settings.choices.get("use_cpu")?, "use_cpu", "this `distributed_type` runs on GPUs", hint))
}

/// Each version of FSDP reads one of two keys for how to shard, and ignores the other.
fn fsdp_version(settings: &Settings) -> Option<Finding> {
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
    let choice = settings.choices.get(unread).filter(|_| settings.route.applies(Scope::Fsdp))?;
    // An explicit `fsdp_sharding_strategy` beside a boolean is how people write one file for both versions.
    let is_for_the_other = settings.choices.get(read).is_some() && choice.written.truth().is_some();
    (sharding(read) != sharding(unread) && !is_for_the_other).then(|| {
        let why = format!("FSDP {version} reads `{read}`, and so shards as {}", quoted(&sharding(read)));
        ignored(choice, unread, &why, format!("set `{read}` instead"))
    })
}

fn deepspeed_twice(settings: &Settings) -> Option<Finding> {
    const GUARDED: [&str; 9] = [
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
        settings.deepspeed_fields.iter().filter(|field| GUARDED.contains(&field.as_str())).collect();
    (!twice.is_empty()).then(|| {
        let keys = join(twice.iter().map(|key| quoted(key)), ", ");
        let message = format!(
            "the config sets {keys} beside a DeepSpeed file (from {}), which accelerate's workers refuse",
            file.source
        );
        DEEPSPEED_TWICE
            .warning(message, "remove them from the config, and set them in DeepSpeed's file")
            .about(&file.source)
    })
}

fn unused_group(settings: &Settings, group: &Group) -> Option<Finding> {
    if settings.route.applies(group.scope) || displaced_scope(settings) == Some(group.scope) {
        return None;
    }
    let (why, hint) = match group.scope {
        Scope::Always => return None,
        Scope::NotDeepSpeed => (
            "accelerate does not pass it on under DeepSpeed",
            "remove it, or export its variable (see `--help`)",
        ),
        Scope::Fsdp => ("the job does not use FSDP", "remove it, or pass `--use_fsdp`"),
        Scope::DeepSpeed => (
            "the job does not use DeepSpeed",
            "remove it, or pass `--use_deepspeed`; options for your script go after its name",
        ),
        Scope::Megatron => ("the job does not use Megatron-LM", "remove it, or pass `--use_megatron_lm`"),
        Scope::Parallelism if settings.route.is_simple() => {
            ("the job is not distributed over GPUs", "remove it")
        }
        Scope::Parallelism => {
            ("parallelism_config is not switched on", "remove it, or pass `--use_parallelism_config`")
        }
        Scope::Fp8 => ("the job does not train in fp8", "remove it, or pass `--mixed_precision fp8`"),
        Scope::Simple => ("only jobs on CPUs use it", "remove it"),
        Scope::Never => ("only jobs on TPUs or SageMaker use it", "remove it"),
    };
    let mut changed = group.keys.iter().filter_map(|key| Some((key.name, settings.choices.changed(key)?)));
    let (name, first) = changed.next()?;
    let others = join(changed.map(|(name, _)| format!("`{name}`")), ", ");
    let why = if others.is_empty() { why.to_owned() } else { format!("{why}; the same goes for {others}") };
    Some(ignored(first, name, &why, hint))
}

fn single_keys(settings: &Settings, environment: &Environment) -> impl Iterator<Item = Finding> {
    table::keys().filter(|(group, _)| settings.route.applies(group.scope)).filter_map(|(_, key)| {
        let choice = settings.choices.get(key.name)?;
        match key.delivery {
            Delivery::Forgotten(variable) if !environment.contains(variable) && choice.text != "none" => {
                let hint = format!("run `export {variable}={}`", shell_word(printable(&choice.text)));
                Some(ignored(choice, key.name, "accelerate never passes it on", hint))
            }
            _ if key.kind == Kind::Truthy
                && choice.text == "True"
                && choice.written.truth() == Some(false) =>
            {
                let message = format!(
                    "{} counts as true: accelerate takes any value of this flag for true",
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

/// Top-level keys that accelerate reads and then loses.
pub fn in_file(config: &Config, given: &Given) -> Vec<Finding> {
    let lost = |key: &str, matters: &dyn Fn(&Value) -> bool, why: &str, hint: &str| {
        let entry = config.entry(key).filter(|entry| matters(&entry.value) && !given.contains_key(key))?;
        let source = config.at(entry.line);
        Some(SETTING.warning(format!("`{key}` ({source}) has no effect: {why}"), hint).about(&source))
    };
    let only_the_flag = "accelerate reads only the flag";
    let is_on = |value: &Value| value.truth() == Some(true);
    let is_c10d = |value: &Value| value.to_string().eq_ignore_ascii_case("c10d");
    let is_replaced =
        |_: &Value| config.entry("dynamo_backend").is_some() && !config.section("dynamo_config").is_empty();
    let is_overruled = |value: &Value| {
        is_on(value) && config.entry("mixed_precision").is_some_and(|entry| entry.value.to_string() != "fp16")
    };
    let findings = [
        lost("enable_cpu_affinity", &is_on, only_the_flag, "remove it, or pass `--enable_cpu_affinity`"),
        lost("rdzv_backend", &is_c10d, only_the_flag, "remove it, or pass `--rdzv_backend c10d`"),
        lost(
            "dynamo_config",
            &is_replaced,
            "the top-level `dynamo_backend` replaces it",
            "move `dynamo_backend` into it",
        ),
        lost("fp16", &is_overruled, "`mixed_precision` replaces it", "remove it"),
    ];
    findings.into_iter().flatten().collect()
}
