//! For each finding, a job that causes it and a similar job that does not.

use super::job;
use crate::model::finding::Severity::{self, Error, Note, Warning};

const MULTI: &str = "distributed_type: MULTI_GPU";
const FSDP: &str = "distributed_type: FSDP";
const DEEPSPEED: &str = "distributed_type: DEEPSPEED";
const TWO_MACHINES: &str = "distributed_type: DEEPSPEED; num_machines: 2";

/// The first lines of the file, the remaining lines, and the flags.
type JobInput = (&'static str, &'static str, &'static str);

/// A job, its only finding, and a part of that finding's message or hint.
#[rustfmt::skip]
const WITH_FINDING: &[(JobInput, Severity, &str, &str)] = &[
    ((MULTI, "num_processes: many", ""), Error, "config-invalid", "`num_processes` (c.yaml:2) is `many`"),
    ((MULTI, "num_machines: 0", ""), Error, "config-invalid", "1 or more"),
    ((MULTI, "main_process_port: 70000", ""), Error, "config-invalid", "from 0 to 65535"),
    ((MULTI, "mixed_precision: BF-16", ""), Error, "config-invalid", "did you mean `bf16`?"),
    (("distributed_type: fspd", "fsdp_config: {version: 2}", ""), Error, "config-invalid", "did you mean `FSDP`?"),
    ((FSDP, "fsdp_config:;   fsdp_version: 3", ""), Error, "config-invalid", "c.yaml:3"),
    ((DEEPSPEED, "deepspeed_config: ds.json", ""), Error, "config-invalid", "`deepspeed_config_file: ...`"),
    ((MULTI, "deepspeed_config: ds.json", ""), Warning, "config-invalid", "not a section"),
    (("learning_rate: 1", "", ""), Error, "config-invalid", "not an accelerate config"),
    (("num_processes: 2", "fsdp_config: {version: 2}", ""), Error, "config-invalid", "no `distributed_type`"),
    (("num_processes: 2", "", ""), Warning, "config-no-type", "MULTI_GPU"),
    (("", "", "num_processes=0"), Error, "invalid-option-value", "`--num_processes` is `0`"),
    (("", "", "zero_stage=x"), Error, "invalid-option-value", "from 0 to 3"),
    (("", "", "cpu use_fsdp"), Error, "conflicting-strategies", "`--cpu` and `--use_fsdp`"),
    ((FSDP, "fsdp_config: {state_dict_type: SHARDED_STATE}", ""), Warning, "config-unusual-value", "`SHARDED_STATE_DICT`"),
    ((FSDP, "fsdp_config: {version: 2, reshard_after_forward: FULL_SHARD}", ""), Warning, "config-unusual-value", "write `true`"),

    ((MULTI, "num_proceses: 2", ""), Warning, "config-unknown-key", "did you mean `num_processes`?"),
    ((MULTI, "ipex_config: {ipex: true}", ""), Warning, "config-unknown-key", "(c.yaml:2) is unknown, and has no effect remove it"),
    ((MULTI, "fspd_config: {}", ""), Warning, "config-unknown-key", "`fsdp_config`?"),
    ((MULTI, "fsdp_confg: {}", ""), Warning, "config-unknown-key", "`fsdp_config`?"),
    ((FSDP, "fsdp_version: 2", ""), Warning, "config-unknown-key", "under `fsdp_config:`"),
    ((MULTI, "num_cpu_threads_per_process: 2", ""), Warning, "config-unknown-key", "pass `--num_cpu_threads_per_process`"),
    ((FSDP, "fsdp_config: {num_processes: 2}", ""), Warning, "config-unknown-key", "at the top level"),
    ((FSDP, "fsdp_config: {fsdp_backward_prefetch_policy: X}", ""), Warning, "config-unknown-key", "`fsdp_backward_prefetch`?"),
    ((FSDP, "parallelism_config: {tp_size: 2}", ""), Warning, "config-unknown-key", "`parallelism_config_tp_size`?"),
    ((FSDP, "parallelism_config: {parallelism_config_colour: 2}", ""), Warning, "config-unknown-key", "remove it"),
    ((MULTI, "fp8_config: {amax_history_length: 8}", "mixed_precision=fp8"), Warning, "config-unknown-key", "`fp8_amax_history_len`?"),
    ((MULTI, "\"\\e[2J\": 1", ""), Warning, "config-unknown-key", "`\\u{1b}[2J`"),

    (("distributed_type: XLA", "", ""), Error, "unsupported-platform", "TPUs"),
    (("distributed_type: MULTI_XPU", "", ""), Error, "unsupported-platform", "MULTI_XPU"),
    (("compute_environment: AMAZON_SAGEMAKER", "distributed_type: DATA_PARALLEL; region: x", ""), Error, "unsupported-platform", "SageMaker"),
    (("", "", "tpu"), Error, "unsupported-platform", "`--tpu`"),
    (("distributed_type: MULTI_CPU", "mpirun_config: {mpirun_hostfile: h}", ""), Error, "unsupported-launcher", "`mpirun`"),
    ((TWO_MACHINES, "deepspeed_config: {deepspeed_multinode_launcher: openmpi}", ""), Error, "unsupported-launcher", "`openmpi`"),
    ((TWO_MACHINES, "", "deepspeed_hostfile=h"), Error, "unsupported-launcher", "`pdsh`"),
    ((TWO_MACHINES, "", "deepspeed_inclusion_filter=a:0 SLURM_JOB_ID=1"), Error, "unsupported-launcher", "--gpu_ids"),
    ((TWO_MACHINES, "", "deepspeed_hostfile=h SLURM_JOB_ID=1"), Note, "deepspeed-launcher-replaced", "allocation"),
    ((TWO_MACHINES, "", "deepspeed_multinode_launcher=nossh"), Warning, "deepspeed-launcher-replaced", "--local_rank"),

    (("distributed_type: NO", "", "num_processes=4"), Warning, "count-ignored", "`--multi_gpu`"),
    ((FSDP, "fsdp_config: {version: 2}", "multi_gpu"), Warning, "setting-ignored", "`--multi_gpu` overrides it"),
    ((DEEPSPEED, "", "cpu"), Warning, "setting-ignored", "`distributed_type: DEEPSPEED` (c.yaml:1)"),
    ((FSDP, "parallelism_config: {parallelism_config_tp_size: 2}", "use_fsdp"), Warning, "setting-ignored", "--use_parallelism_config"),
    ((DEEPSPEED, "dynamo_config: {backend: inductor, mode: max-autotune}", ""), Warning, "setting-ignored", "is true of `dynamo_mode`"),
    ((DEEPSPEED, "", "num_cpu_threads_per_process=4"), Warning, "setting-ignored", "under DeepSpeed"),
    ((DEEPSPEED, "", "offload_param_nvme_path=/n"), Warning, "setting-ignored", "export ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH=/n"),
    ((MULTI, "", "gradient_accumulation_steps=4"), Warning, "setting-ignored", "does not use DeepSpeed"),
    ((MULTI, "fsdp_config: {version: three}", ""), Warning, "setting-ignored", "does not use FSDP"),
    ((MULTI, "fp8_config: {backend: TE}", ""), Warning, "setting-ignored", "fp8"),
    ((MULTI, "num_machines: 1", "machine_rank=1"), Warning, "setting-ignored", "does not join any others"),
    ((MULTI, "use_cpu: true", ""), Warning, "setting-ignored", "runs on GPUs"),
    ((MULTI, "enable_cpu_affinity: true", ""), Warning, "setting-ignored", "`--enable_cpu_affinity`"),
    ((MULTI, "rdzv_backend: c10d", ""), Warning, "setting-ignored", "`--rdzv_backend c10d`"),
    ((MULTI, "dynamo_backend: eager; dynamo_config: {mode: default}", ""), Warning, "setting-ignored", "replaces it"),
    ((MULTI, "fp16: true; mixed_precision: bf16", ""), Warning, "setting-ignored", "`fp16` (c.yaml:2)"),
    ((FSDP, "fsdp_config: {reshard_after_forward: NO_SHARD}", ""), Warning, "setting-ignored", "shards as `FULL_SHARD`"),
    ((FSDP, "fsdp_config: {version: 2, sharding_strategy: HYBRID_SHARD}", ""), Warning, "setting-ignored", "FSDP 2 reads"),
    (("", "", "use_megatron_lm megatron_lm_eod_mask_loss=false"), Warning, "setting-ignored", "is treated as true"),
    ((DEEPSPEED, "mixed_precision: bf16", "deepspeed_config_file=d"), Warning, "deepspeed-settings-twice", "`mixed_precision`"),
];

#[rustfmt::skip]
const WITHOUT_FINDING: &[JobInput] = &[
    ("", "", ""),
    (MULTI, "num_processes: many", "num_processes=2"),
    (MULTI, "num_processes: -1; num_machines: null; fsdp_config: {}; deepspeed_config: []; dynamo_config:", ""),
    (MULTI, "num_processes: 8; num_machines: 2; same_network: true; downcast_bf16: 'no'; tpu_env: []", ""),
    (MULTI, "enable_cpu_affinity: false; rdzv_backend: static; use_cpu: false; fp16: true", ""),
    (MULTI, "enable_cpu_affinity: true; rdzv_backend: c10d", "enable_cpu_affinity rdzv_backend=c10d"),
    (MULTI, "num_machines: 1; machine_rank: 0", ""),
    (MULTI, "num_machines: 1", "num_machines=2 machine_rank=1"),
    ("num_processes: 2", "", "multi_gpu"),
    ("distributed_type: NO", "num_processes: 1; use_cpu: true", ""),
    ("distributed_type: NO", "use_cpu: true", "multi_gpu num_processes=4"),
    ("distributed_type: MULTI_XPU", "", "multi_gpu"),
    ("distributed_type: MULTI_CPU", "mpirun_config: {}", ""),
    (FSDP, "fsdp_config: {sharding_strategy: 1, reshard_after_forward: FULL_SHARD}", "use_fsdp use_megatron_lm"),
    (FSDP, "fsdp_config: {sharding_strategy: HYBRID_SHARD, reshard_after_forward: true}", ""),
    (FSDP, "fsdp_config: {version: 2, reshard_after_forward: false}", ""),
    (DEEPSPEED, "dynamo_backend: 'NO'; dynamo_config: {}", "dynamo_backend=no"),
    (DEEPSPEED, "deepspeed_config: {deepspeed_multinode_launcher: pdsh, deepspeed_hostfile: h}", ""),
    (DEEPSPEED, "mixed_precision: bf16", "deepspeed_config_file=d mixed_precision=bf16"),
    (DEEPSPEED, "", "offload_param_nvme_path=/n ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH=/n"),
    (TWO_MACHINES, "", ""),
    (TWO_MACHINES, "", "deepspeed_hostfile=h deepspeed_multinode_launcher=standard"),
];

fn run((head, rest, words): JobInput) -> super::ResolvedJob {
    job(&if rest.is_empty() { head.to_owned() } else { format!("{head}; {rest}") }, words)
}

#[test]
fn each_mistake_causes_one_finding_with_its_source() {
    for &(case, severity, code, words) in WITH_FINDING {
        let findings = run(case).findings;
        let [finding] = &findings[..] else { panic!("{case:?}: {findings:#?}") };
        assert_eq!((finding.severity, finding.code.as_str()), (severity, code), "{case:?}");
        assert!(format!("{} {}", finding.message, finding.hint).contains(words), "{case:?}: {finding:#?}");
        assert!(finding.source.is_some(), "{case:?}");
    }
}

#[test]
fn correct_jobs_have_no_findings() {
    for &case in WITHOUT_FINDING {
        assert_eq!(run(case).findings, [], "{case:?}");
    }
}

#[test]
fn many_unknown_keys_are_summarised() {
    let keys: String = (0..500).map(|n| format!("; key{n}: 1")).collect();
    let findings = job(&format!("{MULTI}{keys}"), "").findings;
    assert_eq!(findings.len(), 11);
    assert!(findings[10].message.ends_with("490 more unknown keys"));
}

#[test]
fn a_secret_is_not_printed() {
    let findings = job("", "aws_secret_access_key=hunter2").findings;
    assert_eq!(findings[0].code, "setting-ignored");
    assert!(!format!("{findings:?}").contains("hunter2"));
}

#[test]
fn settings_newer_than_the_installed_accelerate_are_refused() {
    let fsdp2 = "distributed_type: FSDP; fsdp_config: {version: 2}";
    let parallel = &format!("{fsdp2}; parallelism_config: {{parallelism_config_tp_size: 2}}");
    let cases = [
        (fsdp2, Some("1.5.2"), Some("1.6")),
        (fsdp2, Some("0.34.2"), Some("1.6")),
        (fsdp2, Some("1.6.0.dev0"), None),
        (fsdp2, Some("1.10.1"), None),
        (fsdp2, Some("unknown"), None),
        (fsdp2, None, None),
        (parallel, Some("1.0.1"), Some("1.10")),
        (parallel, Some("1.10.0rc1"), None),
        (
            "distributed_type: FSDP; fsdp_config: {version: 1, activation_checkpointing_offload: no}",
            Some("1.0"),
            None,
        ),
        ("distributed_type: MULTI_GPU; fsdp_config: {version: 2}", Some("1.0"), None),
    ];
    for (yaml, installed, needed) in cases {
        let hints: Vec<_> =
            job(yaml, "").settings.check_version(installed).into_iter().map(|found| found.hint).collect();
        let expected =
            Vec::from_iter(needed.map(|version| format!("run `pip install 'accelerate>={version}'`")));
        assert_eq!(hints, expected, "{yaml} on {installed:?}");
    }
}
