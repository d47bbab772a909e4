//! The shape of a job, and the variables that depend on the machine.

use super::job;

#[test]
fn the_config_and_flags_decide_the_count_the_device_and_the_ranks() {
    let cases = [
        // The file and the flags. Expected: the process count, whether on CPUs, whether without ranks.
        ("distributed_type: MULTI_GPU", "", (None, false, false)),
        ("distributed_type: MULTI_GPU; num_processes: 8", "num_processes=2", (Some(2), false, false)),
        ("distributed_type: MULTI_GPU; num_processes: 8", "cpu", (Some(8), true, false)),
        ("distributed_type: MULTI_CPU; num_processes: 3", "", (Some(3), true, false)),
        ("distributed_type: MULTI_CPU; use_cpu: true", "multi_gpu", (None, false, false)),
        ("distributed_type: NO", "num_processes=4", (Some(1), false, true)),
        ("distributed_type: NO", "num_processes=4 multi_gpu", (Some(4), false, false)),
        ("distributed_type: NO", "num_processes=4 cpu", (Some(4), true, false)),
        ("distributed_type: NO", "cpu", (Some(1), true, true)),
        ("distributed_type: NO; use_cpu: yes", "", (Some(1), true, true)),
    ];
    for (yaml, flags, expected) in cases {
        let settings = job(yaml, flags).settings;
        let count = settings.num_processes.map(|total| total.value);
        assert_eq!((count, settings.cpu.is_some(), settings.unranked.is_some()), expected, "{yaml} {flags}");
    }
}

#[test]
fn gpu_ids_can_be_written_in_several_forms() {
    let cases = [("0", Some("0")), ("0,1", Some("0,1")), ("[0, 1]", Some("0,1")), ("\"0, 1\"", Some("0,1"))];
    for (written, mask) in cases.into_iter().chain([("all", None), ("ALL", None), ("null", None)]) {
        let ids = job(&format!("distributed_type: NO; gpu_ids: {written}"), "").settings.gpu_ids;
        assert_eq!(
            ids.map(|ids| (ids.value, ids.source.to_string())),
            mask.map(|mask| (mask.into(), "c.yaml:2".into()))
        );
    }
}

#[test]
fn workers_on_cpus_share_the_cores() {
    let cases = [
        ("", "cpu num_processes=4", Some("4")),
        ("", "cpu num_processes=32", Some("1")),
        ("", "cpu num_processes=4 OMP_NUM_THREADS=0", Some("4")),
        ("", "cpu num_processes=4 OMP_NUM_THREADS=3", None),
        ("", "cpu num_cpu_threads_per_process=5 OMP_NUM_THREADS=3", Some("5")),
        ("distributed_type: NO; use_cpu: true", "", Some("16")),
        ("distributed_type: NO", "", Some("1")),
        ("distributed_type: DEEPSPEED", "", None),
    ];
    for (yaml, words, threads) in cases {
        assert_eq!(
            job(yaml, words).variables().get("OMP_NUM_THREADS").map(String::as_str),
            threads,
            "{yaml} {words}"
        );
    }
}

#[test]
fn rtx_40_cards_on_an_old_driver_disable_p2p_and_infiniband() {
    const RTX: &str = "NVIDIA GeForce RTX 4090";
    let both = ["NCCL_IB_DISABLE", "NCCL_P2P_DISABLE"];
    let cases: [(&str, &[&str], &str, &[&str]); 8] = [
        ("multi_gpu", &[RTX, RTX], "535.104.05", &both),
        ("use_deepspeed", &["NVIDIA H100", RTX], "550.40.06", &both),
        ("use_fsdp gpu_ids=1", &[RTX], "535.1", &both),
        ("multi_gpu NCCL_P2P_DISABLE=0", &[RTX, RTX], "535.1", &both[..1]),
        ("multi_gpu", &[RTX, RTX], "550.40.07", &[]),
        ("multi_gpu", &["NVIDIA GeForce RTX 3090"; 2], "535.1", &[]),
        ("use_fsdp", &[RTX], "535.1", &[]),
        ("num_processes=1", &[RTX, RTX], "535.1", &[]),
    ];
    for (words, gpus, driver, expected) in cases {
        let variables = job("", words).variables_with(gpus, driver);
        let set: Vec<_> = variables.keys().filter(|name| name.starts_with("NCCL_")).collect();
        assert_eq!(set, expected, "{words} {gpus:?} {driver}");
    }
}
