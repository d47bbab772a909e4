//! Looks at this node, makes its plan, and checks the one against the other.

use crate::checks::{self, Case};
use crate::facts::gpu::{self, Linger};
use crate::facts::slurm::Slurm;
use crate::facts::{self, Facts};
use crate::model::finding::{Finding, Severity, Topic, codes};
use crate::placer::Assignment;
use crate::plan::{Placement, Plan, Worker};
use crate::report::{self, Record};
use crate::request::Request;
use crate::text::count;

codes! {
    /// Before a restart the GPUs are checked again, and the driver now shows fewer than when the job
    /// began. One has most likely fallen off the bus. See `nvidia-smi` and the Xid lines of `dmesg`, and
    /// move the job to another node.
    GPU_VANISHED = "gpu-vanished", Gpus, Node;
}

pub struct Preflight {
    pub request: Request,
    pub facts: Facts,
    pub plan: Plan,
    /// With `--allow` and `--strict` applied.
    pub findings: Vec<Finding>,
    pub linger: Linger,
}

impl Preflight {
    /// `findings` are those made so far.
    pub fn run(
        mut request: Request,
        slurm: Option<Slurm>,
        part: Assignment,
        mut findings: Vec<Finding>,
    ) -> Self {
        let (mut facts, linger) = facts::look(&request, slurm);
        findings.extend(part.renumber(&mut request, &mut facts.gpus));
        let plan = Plan::make(&request, &facts, part);
        tracing::debug!(gpus = ?facts.gpus, host = ?facts.host, ?plan, "looked");
        findings.extend(checks::run(Case { request: &request, facts: &facts, plan: &plan }));
        findings.extend(request.reporting.file.as_ref().and_then(report::file::try_out));
        let findings = request.preflight.policy.apply(findings);
        Self { request, facts, plan, findings, linger }
    }

    pub fn case(&self) -> Case<'_> {
        Case { request: &self.request, facts: &self.facts, plan: &self.plan }
    }

    pub fn record(&self) -> Record<'_> {
        Record { findings: &self.findings, case: Some(self.case()), ..Record::default() }
    }

    pub fn node_name(&self) -> String {
        self.facts.node_name().to_owned()
    }

    pub fn workers(&self, place: &Placement, attempt: u32) -> Vec<Worker> {
        self.plan.workers(&self.request, &self.facts, place, attempt)
    }

    pub fn add(&mut self, findings: impl IntoIterator<Item = Finding>) {
        self.findings.extend(self.request.preflight.policy.apply(findings));
    }

    /// Checks the GPUs again before a restart, and returns what is new. The plan stays as it is: a job
    /// that shrank in silence would train with another batch size.
    pub fn recheck(&mut self) -> Vec<Finding> {
        if !self.plan.on_gpus {
            return Vec::new();
        }
        let before = self.facts.gpus.visible.count().unwrap_or(0);
        (self.facts.gpus, self.linger) = gpu::look(&self.request);

        let mut found = checks::run(self.case());
        found.retain(|finding| matches!(finding.topic, Topic::Driver | Topic::Gpus));
        let is_explained = found.iter().any(|finding| finding.severity == Severity::Error);
        if let Some(now) = self.facts.gpus.visible.count().filter(|now| *now < before && !is_explained) {
            let message = format!("the driver shows {}, and showed {before} at the start", count(now, "GPU"));
            found.push(GPU_VANISHED.error(message, "see `nvidia-smi` and `dmesg`, and use another node"));
        }
        // `--strict` is for the start. A warning is no reason to give up a job that has run for days.
        let lenient =
            crate::model::finding::FindingPolicy { strict: false, ..self.request.preflight.policy.clone() };
        let mut found = lenient.apply(found);
        found.retain(|finding| !self.findings.contains(finding));
        self.findings.extend(found.clone());
        found
    }
}
