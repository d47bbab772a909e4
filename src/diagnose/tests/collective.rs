//! When the analysis of the collectives replaces the diagnosis from the output.

use libc::{SIGKILL, SIGTERM};

use super::jobs::rank;
use super::{cause, report};
use crate::diagnose::{JobContext, exit_code, job};
use crate::model::collective::Collective;
use crate::model::collective::CollectiveProblem::{self, Exited, Mismatch, Missing};
use crate::model::evidence::{CollectiveEvidence, HangEvidence};
use crate::model::outcome::Status::{Code, Signal};
use crate::model::outcome::{Ending, Outcome, RankEnd};

const WATCHDOG: &str = "[rank0]:[E1225 11:28:06.6 ProcessGroupNCCL.cpp:689] [Rank 0] Watchdog caught collective \
    operation timeout: WorkNCCL(SeqNum=12, OpType=ALLREDUCE) ran for 10000 milliseconds before timing out.";
const CLOSED: &str =
    "RuntimeError: [gloo/transport/tcp/pair.cc:561] Connection closed by peer [127.0.0.1]:4022";
const TRUNCATED: &str =
    "torch.distributed.DistBackendError: message truncated : receiving 8 bytes instead of 4";

/// Rank 0 waited, and rank 1 is the suspect.
fn evidence(problem: CollectiveProblem) -> HangEvidence {
    let collective = Collective {
        problem,
        operation: "all_reduce".into(),
        sequence: 12,
        group: vec![0, 1],
        waiting: vec![0],
        suspects: vec![1],
    };
    let found = CollectiveEvidence {
        collective,
        rank: Some(1),
        host: Some("node1".into()),
        gpu: None,
        frame: None,
        summary: "the summary".into(),
        hint: "the hint".into(),
        lines: vec!["the analysis".into()],
    };
    HangEvidence { collective: Some(found), stacks: Vec::new() }
}

fn stopped(number: u32) -> RankEnd {
    let end = rank(number, Signal(SIGTERM), 20);
    RankEnd { stopped: Some(end.ended), ..end }
}

#[test]
fn the_analysis_explains_only_errors_that_come_from_waiting() {
    let raises = |error| rank(0, Code(1), 10).raising(10, error);
    let own_error = rank(1, Code(3), 11).raising(9, "ValueError: a bad batch");
    let table = [
        (
            "the watchdog",
            [stopped(0).printing(10, WATCHDOG), stopped(1)],
            Missing,
            (1, true, "collective-timeout", 134),
        ),
        ("different sizes", [raises(TRUNCATED), stopped(1)], Mismatch, (1, true, "collective-mismatch", 1)),
        ("a rank finished", [raises(CLOSED), rank(1, Code(0), 9)], Exited, (1, true, "left-early", 1)),
        (
            "a network error, and a late rank",
            [raises(CLOSED), stopped(1)],
            Missing,
            (0, false, "peer-lost", 1),
        ),
        ("an exception", [raises(CLOSED), own_error], Exited, (1, false, "unknown", 3)),
        ("a kill", [raises(CLOSED), rank(1, Signal(SIGKILL), 9)], Exited, (1, false, "killed", 137)),
    ];
    for (case, ranks, problem, expected) in table {
        let outcome = Outcome { ending: Ending::RankFailed, ranks: ranks.into() };
        let failure =
            job(&outcome, &JobContext { hang: Some(&evidence(problem)), ..JobContext::default() }).unwrap();
        let is_explained = failure.collective.is_some();
        assert_eq!(
            (failure.rank.unwrap(), is_explained, cause(&failure), exit_code(&outcome)),
            expected,
            "{case}"
        );
        assert_eq!(report(&failure) == "the analysis\n", is_explained, "{case}");
        assert!(failure.stacks.is_some(), "{case}");
    }
}
