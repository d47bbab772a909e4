//! What the node's state adds to a failure.

use super::jobs::{failed, rank};
use super::{cause, report};
use crate::facts::after_failure::{FactsAfterFailure, GpusAfterFailure};
use crate::facts::gpu::{Device, Driver, Gpus, Xid};
use crate::facts::host::Space;
use crate::model::failure::Failure;
use crate::model::finding::Fault;
use crate::model::outcome::Status::{Code, Signal};

const OWN_ADDRESS: &str = "0000:3b:00.0";

fn with_evidence(mut failure: Failure, facts: &FactsAfterFailure) -> Failure {
    failure.add_evidence(facts);
    failure
}

#[test]
fn the_cgroup_shows_whether_a_kill_was_for_memory() {
    let killed = |oom_kills| {
        let facts =
            FactsAfterFailure { oom_kills, memory_limit: Some(8 << 30), ..FactsAfterFailure::default() };
        with_evidence(failed(vec![rank(0, Signal(libc::SIGKILL), 9)]), &facts)
    };
    assert_eq!(cause(&killed(Some(1))), "host-oom");
    assert!(report(&killed(Some(1))).contains("1 OOM kill in the job's cgroup, whose limit is 8192 MiB"));
    assert!(report(&killed(Some(0))).contains("counts no OOM kill"));
    assert!(report(&killed(None)).contains("most often"));
}

#[test]
fn an_oom_kill_elsewhere_does_not_explain_an_exception() {
    let facts = FactsAfterFailure { oom_kills: Some(1), ..FactsAfterFailure::default() };
    assert_eq!(
        cause(&with_evidence(failed(vec![rank(0, Code(1), 9).raising(9, "KeyError: 1")]), &facts)),
        "unknown"
    );
}

#[test]
fn a_bus_error_shows_the_size_of_shared_memory() {
    let shared_memory = Some(Space { total_bytes: 64 << 20, free_bytes: 3 << 20 });
    let failure = failed(vec![rank(0, Signal(libc::SIGBUS), 9)]);
    let report =
        report(&with_evidence(failure, &FactsAfterFailure { shared_memory, ..FactsAfterFailure::default() }));
    assert!(report.contains("/dev/shm holds 64 MiB, of which 3 MiB are free"), "{report}");
}

fn after_a_crashed_kernel(visible: Driver, xids: &[(u32, &str)]) -> Failure {
    let mut failure =
        failed(vec![rank(0, Code(1), 9).raising(9, "RuntimeError: CUDA error: unspecified launch failure")]);
    assert!(failure.concerns_gpu());
    let xids = xids.iter().map(|&(number, address)| Xid { number, pci_address: address.into() }).collect();
    let gpus = Gpus { visible, ..Gpus::default() };
    failure.add_gpu_evidence(&GpusAfterFailure { gpus, mask: None, xids: Some(xids) });
    failure
}

#[test]
fn only_a_hardware_xid_of_the_jobs_gpus_blames_the_node() {
    let ready = || Driver::Ready {
        devices: vec![Device { pci_address: Some(OWN_ADDRESS.into()), ..Device::default() }],
    };
    let faulty = after_a_crashed_kernel(ready(), &[(31, OWN_ADDRESS), (48, OWN_ADDRESS)]);
    assert_eq!((faulty.fault, cause(&faulty), &faulty.rerun), (Some(Fault::Node), "gpu-fault", &None));
    assert!(report(&faulty).contains("fault: the node: the kernel logged Xid 48"));

    // There is no NVML here, so the job is not blamed either.
    let unknown = after_a_crashed_kernel(ready(), &[(31, OWN_ADDRESS), (48, "0000:5e:00.0")]);
    assert_eq!((unknown.fault, cause(&unknown)), (None, "illegal-access"));
}

#[test]
fn a_driver_that_no_longer_answers_blames_the_node() {
    assert_eq!(after_a_crashed_kernel(Driver::TimedOut, &[]).fault, Some(Fault::Node));
}
