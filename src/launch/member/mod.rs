//! A job that this launcher shares with others.

mod company;

use self::company::Company;
use super::ending::{self, End};
use super::preflight::Preflight;
use super::running::Running;
use super::smoke::{Smoke, Trial};
use super::{interim, store};
use crate::model::attempt::Conclusion;
use crate::model::exit;
use crate::model::finding::{self, Fault, Finding, Severity};
use crate::model::node::{GpuInfo, NodeInfo, RendezvousSummary};
use crate::model::outcome::{Ending, Outcome};
use crate::placer::RendezvousPlan;
use crate::plan::{Placement, Worker};
use crate::report::{self, Record, json::Run};
use crate::request::{Mode, RendezvousOptions};

pub fn run(mut preflight: Preflight, meeting: &RendezvousPlan) -> u8 {
    let request = &preflight.request;
    let meets = match request.mode {
        Mode::Launch => true,
        // Elsewhere nobody has started the others, and a job of many nodes can be linted on one.
        Mode::Check => meeting.placer.starts_all_launchers && request.preflight.assume_gpus.is_none(),
        Mode::DryRun => false,
    };
    let smoke = Smoke::begin(&mut preflight);
    if !meets {
        return preview(preflight, meeting, smoke);
    }
    match Running::start(&preflight).and_then(|running| Company::join(meeting, &preflight.request, running)) {
        Ok(company) => Member { preflight, meeting, company, smoke, progress: Progress::default() }.run(),
        Err(trouble) => {
            preflight.findings.push(trouble);
            ending::unexamined(&preflight.request, &preflight.findings)
        }
    }
}

/// This node alone, placed as if the others were like it.
fn preview(mut preflight: Preflight, meeting: &RendezvousPlan, mut smoke: Option<Smoke>) -> u8 {
    if let Some(smoke) = &mut smoke {
        let by_itself = RendezvousOptions::default();
        let (held, finding) = store::reserve(&by_itself);
        preflight.add(finding);
        let place = store::placement(&by_itself, preflight.plan.workers.value, held.as_ref());
        if let Some(interrupted) = smoke.alone(&mut preflight, &place) {
            return interrupted;
        }
    }
    if meeting.placer.merges_output {
        // Every node's findings go to the one log.
        let node = preflight.node_name();
        preflight.findings.iter_mut().for_each(|finding| finding.node = Some(node.clone()));
    }
    let (plan, launchers) = (&preflight.plan, meeting.max_launchers);
    let rank = meeting.rank.as_ref().map_or(0, |rank| rank.value);
    let place = Placement {
        node_rank: rank / (launchers / plan.part.nodes).max(1),
        nodes: plan.part.nodes,
        first_rank: rank.saturating_mul(plan.workers.value),
        world_size: launchers.saturating_mul(plan.workers.value),
        master_addr: meeting.host.value.clone(),
        master_port: meeting.port.value,
        run_id: meeting.run_id.clone(),
    };
    let refusal = finding::refusal(&preflight.findings);
    let workers = if refusal.is_some() { Vec::new() } else { preflight.workers(&place, 0) };
    let exit_code = refusal.unwrap_or(exit::SUCCESS);
    let smoke = smoke.map(|smoke| smoke.summary(&preflight));
    ending::finish(
        &preflight,
        End { exit_code, workers: &workers, smoke: smoke.as_deref(), ..End::default() },
    )
}

struct Member<'a> {
    preflight: Preflight,
    meeting: &'a RendezvousPlan,
    company: Company,
    smoke: Option<Smoke>,
    progress: Progress,
}

/// How far the job got, for its last words.
#[derive(Default)]
struct Progress {
    /// Whether those are ours to say.
    prints: bool,
    nodes: Vec<NodeInfo>,
    all_have_torch: bool,
    /// The job's findings so far, from every node that we have heard of.
    findings: Vec<Finding>,
    place: Option<Placement>,
    /// The latest attempt's number and end.
    last: Option<(u32, Conclusion)>,
}

impl Member<'_> {
    fn run(mut self) -> u8 {
        let exit_code = match self.preflight.request.mode {
            Mode::Launch => self.launch(),
            _ => self.check(),
        };
        let Self { mut preflight, meeting, company, smoke, progress } = self;
        drop(company);
        if !progress.prints {
            return exit_code;
        }
        let failure = progress.last.as_ref().and_then(|(_, verdict)| verdict.decision.failure.as_ref());
        let is_bad = |finding: &&Finding| finding.severity == Severity::Error && finding.fault == Fault::Node;
        let refused = progress.findings.iter().filter(is_bad).filter(|_| exit_code == exit::NODE_FAULT);
        let failed = failure.filter(|failure| failure.fault == Some(Fault::Node));
        let bad_hosts = refused.map(|finding| &finding.node).chain(failed.map(|failure| &failure.host));
        // Where every launcher prints, one alone may requeue the job.
        let is_in_charge = meeting.placer.merges_output || meeting.is_coordinator == Some(true);
        let bad_hosts = bad_hosts.flatten().filter(|_| is_in_charge).cloned().collect();

        preflight.findings = progress.findings;
        let restarts = progress.last.as_ref().map_or(0, |(restarts, _)| *restarts);
        let workers = progress.place.map(|place| preflight.workers(&place, restarts)).unwrap_or_default();
        let run =
            progress.last.as_ref().map(|(_, verdict)| Run { restarts, outcome: &verdict.outcome, failure });
        let smoke = smoke.map(|smoke| smoke.summary(&preflight));
        let end = End {
            exit_code,
            workers: &workers,
            smoke: smoke.as_deref(),
            run,
            nodes: &progress.nodes,
            bad_hosts,
        };
        ending::finish(&preflight, end)
    }

    /// The hosting launcher answers for all, whichever node is at fault.
    fn check(&mut self) -> u8 {
        let place = match self.roll_call(self.preflight.findings.clone()) {
            Ok(place) => place,
            Err(exit_code) => return exit_code,
        };
        let Self { preflight, company, smoke, progress, .. } = self;
        let smoke = smoke.as_mut().filter(|_| progress.all_have_torch);
        let trial =
            smoke.as_ref().and_then(|_| Trial::begin(preflight, &place, &company.running).transpose());
        let ended = match &trial {
            Some(Ok(trial)) => company.attempt(preflight, (&place, 0), &trial.workers),
            Some(Err(trouble)) => Err(trouble.clone()),
            None => Ok(Outcome { ending: Ending::Finished, ranks: Vec::new() }),
        };
        let Conclusion { outcome, decision: blame, mut errors, prints_failure: reports, .. } =
            company.conclude(preflight, ended, (0, 0));
        if matches!(outcome.ending, Ending::Signalled(_)) {
            progress.prints = false;
            return blame.exit_code;
        }
        if let (Some(smoke), Some(Ok(trial)), []) = (smoke, trial, &errors[..]) {
            let failure = blame.failure.as_ref().filter(|_| outcome.ending == Ending::RankFailed);
            company.running.say(&failure.filter(|_| reports).map(report::failure::text).unwrap_or_default());
            let node = failure.and_then(|failure| failure.host.clone());
            let failed = smoke.conclude(trial, outcome.ending, failure).err();
            errors =
                preflight.request.preflight.policy.apply(failed.map(|failed| Finding { node, ..failed }));
        }
        progress.findings.extend(errors);
        finding::refusal(&progress.findings).unwrap_or(exit::SUCCESS)
    }

    fn launch(&mut self) -> u8 {
        let most = self.preflight.request.supervision.max_restarts;
        let (mut findings, mut attempt) = (self.preflight.findings.clone(), 0);
        loop {
            let place = match self.roll_call(findings) {
                Ok(place) => place,
                Err(exit_code) => return exit_code,
            };
            match attempt {
                _ if !self.progress.prints => {}
                0 if self.preflight.request.reporting.quiet => {}
                0 => self.company.running.say(&report::plan::launch_line(self.preflight.case(), &place)),
                _ => self.company.running.say(&report::plan::restart_line(attempt, most)),
            }
            let known = self.preflight.findings.len();
            let workers = self.preflight.workers(&place, attempt);
            let ended = self.company.attempt(&mut self.preflight, (&place, attempt), &workers);
            self.progress.findings.extend_from_slice(&self.preflight.findings[known..]);

            let verdict = self.company.conclude(&self.preflight, ended, (attempt, most));
            self.progress.prints = verdict.prints_failure || !self.meeting.placer.merges_output;
            self.keep(attempt, &workers, &verdict);
            let verdict = self.pronounce(verdict);
            self.keep(attempt, &workers, &verdict);
            let (exit_code, restart) = (verdict.decision.exit_code, verdict.decision.restart);
            self.progress.last = Some((attempt, verdict));
            if !restart {
                return exit_code;
            }
            // A signal can cross the verdict on its way. The roll call then ends the job.
            let is_stopping = self.company.running.supervisor.stop_signal().is_some();
            findings = if is_stopping { Vec::new() } else { self.preflight.recheck() };
            attempt += 1;
        }
    }

    /// Brings this node's new findings, and comes back with its place or the job's exit code.
    fn roll_call(&mut self, findings: Vec<Finding>) -> Result<Placement, u8> {
        let entry = entry(&self.preflight, findings);
        // With a log of its own, a node need not wait for the others to say what it has found.
        if !self.meeting.placer.merges_output {
            self.note(&Vec::from_iter(entry.placed_findings()), true);
        }
        let (RendezvousSummary { findings, nodes, all_have_torch, prints }, place) =
            self.company.muster(entry);
        (self.progress.nodes, self.progress.prints) = (nodes, prints);
        self.progress.all_have_torch = all_have_torch;
        self.note(&findings, prints);
        self.progress.place = place.clone().ok().or(self.progress.place.take());
        place
    }

    /// Keeps what is new among these findings, and in a launch may print it.
    fn note(&mut self, findings: &[Finding], prints: bool) {
        let news = report::nodes::news(&self.progress.findings, findings);
        if prints && self.preflight.request.mode == Mode::Launch {
            let unsaid = report::nodes::unsaid(&self.progress.findings, &news);
            self.company.running.say_findings(&report::nodes::merged(&unsaid));
        }
        self.progress.findings.extend(news);
    }

    fn keep(
        &self,
        restarts: u32,
        workers: &[Worker],
        Conclusion { outcome, decision: blame, .. }: &Conclusion,
    ) {
        let Progress { prints, findings, nodes, .. } = &self.progress;
        if *prints {
            let record = Record { findings, workers, nodes, ..self.preflight.record() };
            let run = Run { restarts, outcome, failure: blame.failure.as_ref() };
            interim::keep(&self.preflight.request, record, Some(run));
        } else {
            interim::withdraw();
        }
    }

    fn pronounce(&mut self, mut verdict: Conclusion) -> Conclusion {
        self.note(&verdict.errors, self.progress.prints);
        let running = &self.company.running;
        match &mut verdict.decision.failure {
            Some(failure) if verdict.prints_failure => {
                if failure.host == Some(self.preflight.node_name()) {
                    running.add_evidence(&self.preflight, failure);
                }
                running.say(&report::failure::text(failure));
            }
            Some(failure) if self.progress.prints => running.say(&report::nodes::failed_elsewhere(failure)),
            _ => {}
        }
        verdict
    }
}

fn entry(preflight: &Preflight, findings: Vec<Finding>) -> NodeInfo {
    let Preflight { facts, plan, .. } = preflight;
    let devices = plan.used_devices(facts);
    NodeInfo {
        host: preflight.node_name(),
        findings,
        workers: plan.workers.value,
        gpus: devices.iter().map(|gpu| GpuInfo { uuid: gpu.uuid.clone(), model: gpu.name.clone() }).collect(),
        driver: facts.gpus.versions.driver.clone(),
        torch: facts.python().and_then(|python| Some(python.torch.as_ref()?.version.clone())),
        ..NodeInfo::default()
    }
}
