//! Builds a [`Failure`] from the incident that is the root cause.

use super::assertion;
use super::incident::{Incident, RootCause};
use super::quote::error_of;
use super::scan::{Scan, interleaved};
use super::signatures::{CUDA_IN_FORK, DEVICE_ASSERT, ErrorRole, GARBAGE_IN_FORK, GpuRelation, Signature};
use crate::model::failure::{Cause, Failure};

/// torch adds one of these phrases to every CUDA error. It adds a note on CUDA_LAUNCH_BLOCKING only if launch
/// blocking was off.
const CUDA_FOOTERS: &[&str] = &["TORCH_USE_CUDA_DSA", "Search for `cuda"];

const RERUN: &str = "gpulaunch --launch-blocking -- COMMAND, or any launcher with CUDA_LAUNCH_BLOCKING=1";
const RERUN_NOTEBOOK: &str = "`%env CUDA_LAUNCH_BLOCKING=1` in the first cell, after the restart";
const NOTEBOOK_FORK: &str = "accelerate's `notebook_launcher` forks the notebook's kernel; `from gpulaunch \
                             import notebook_launcher` starts new processes instead";

impl From<&Signature> for Cause {
    fn from(signature: &Signature) -> Self {
        Self {
            code: signature.code.to_owned(),
            message: signature.cause.to_owned(),
            hint: signature.hint.to_owned(),
        }
    }
}

impl Failure {
    /// Fills in everything that the text shows. `is_blocking` is true if launch blocking is known to have
    /// been on.
    pub(super) fn of(root_cause: RootCause<'_>, scan: &Scan, is_blocking: bool) -> Self {
        let RootCause { incident, explanation, .. } = root_cause;
        let mut failure = Self {
            error: error_of(incident),
            frame: incident.frame.clone(),
            evidence: explanation.evidence.clone(),
            last_lines: incident.last_lines.clone(),
            notes: incident.note_on_chain().into_iter().chain(incident.note_on_checkpoint()).collect(),
            ..Self::default()
        };
        let has_special_case = explanation.signature.is_some_and(|signature| {
            failure.set_cause(signature);
            failure.apply_special_case(signature, root_cause, &scan.clues)
        });
        if failure.is(&DEVICE_ASSERT) {
            failure.quote_assertion(&scan.incidents);
        }
        if let Some(evidence) = &mut failure.evidence {
            let own = interleaved::later_line(evidence, explanation.headline());
            if Signature::of_text(own) == Signature::of_text(evidence) {
                evidence.truncate(own.len());
            }
        }
        if let (Some(error), Some(evidence)) = (&failure.error, &failure.evidence)
            && error.contains(evidence)
        {
            failure.evidence = None;
        }
        if failure.is_asynchronous() {
            failure.note_asynchrony(incident, is_blocking);
        }
        let in_notebook = scan.incidents.iter().any(|incident| incident.in_notebook);
        if failure.is(&CUDA_IN_FORK) && in_notebook && !has_special_case {
            failure.notes.push(NOTEBOOK_FORK.to_owned());
        }
        if let Some(place) = &scan.first_cuda
            && (failure.is(&CUDA_IN_FORK) || failure.is(&GARBAGE_IN_FORK))
        {
            failure.notes.push(format!("the parent first initialised CUDA at {place}"));
        }
        failure
    }

    /// Whether the GPU's health could change the diagnosis.
    pub fn concerns_gpu(&self) -> bool {
        self.signature().is_some_and(|signature| signature.gpu != GpuRelation::Unrelated)
    }

    pub(super) fn is_asynchronous(&self) -> bool {
        self.signature().is_some_and(|signature| signature.gpu == GpuRelation::Asynchronous)
    }

    pub(super) fn is(&self, signature: &Signature) -> bool {
        self.signature() == Some(signature)
    }

    pub(super) fn set_cause(&mut self, signature: &Signature) {
        self.cause = Some(signature.into());
        self.fault = signature.fault;
    }

    /// Gives the cause more exact words, and keeps its code.
    pub(super) fn explain(&mut self, message: &str, hint: &str) {
        if let Some(cause) = &mut self.cause {
            (cause.message, cause.hint) = (message.to_owned(), hint.to_owned());
        }
    }

    pub(super) fn is_timeout(&self) -> bool {
        self.signature().is_some_and(|signature| signature.role == ErrorRole::Timeout)
    }

    pub(super) fn signature(&self) -> Option<&'static Signature> {
        Signature::named(&self.cause.as_ref()?.code)
    }

    fn quote_assertion(&mut self, incidents: &[Incident]) {
        let Some(assertion) = incidents.iter().find_map(|incident| assertion::read(&incident.text)) else {
            return;
        };
        if self.frame.is_none() && self.error.as_deref().and_then(assertion::read).is_some() {
            self.error = None;
        }
        self.evidence = Some(assertion.quote);
        if let Some((meaning, hint)) = assertion.meaning {
            self.explain(meaning, hint);
        }
    }

    fn note_asynchrony(&mut self, incident: &Incident, is_blocking: bool) {
        let has_footer = CUDA_FOOTERS.iter().any(|footer| incident.text.contains(footer));
        let shows_blocking = has_footer && !incident.text.contains("CUDA_LAUNCH_BLOCKING");
        let line = self.frame.as_ref().and_then(|frame| frame.line);
        let line = line.map_or_else(|| "the traceback's line".to_owned(), |line| format!("line {line}"));
        if is_blocking || shows_blocking {
            let note = format!("launch blocking was on, so {line} is the line that failed");
            self.notes.extend((!incident.stack.is_empty()).then_some(note));
        } else {
            let is = if self.is(&DEVICE_ASSERT) { "is probably not" } else { "may not be" };
            self.notes.push(format!("{line} {is} the cause: CUDA reports a kernel's error at a later call"));
            self.rerun = Some(if incident.in_notebook { RERUN_NOTEBOOK } else { RERUN }.to_owned());
        }
        if incident.in_notebook {
            self.notes.push("restart the notebook's kernel: every CUDA call fails until you do".to_owned());
        }
    }
}
