//! Findings, and the list of their stable codes.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::model::exit;
use crate::model::source::Source;
use crate::text::{nearest, printable};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    Note,
    Warning,
    Error,
}

/// What must be fixed, which decides the exit code. If there are several faults, the greatest is used,
/// because another node does not help while the job is also wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    Node,
    Job,
    NotExecutable,
    NotFound,
    Usage,
}

impl Fault {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Node => exit::NODE_FAULT,
            Self::Job => exit::JOB_FAULT,
            Self::NotExecutable => exit::NOT_EXECUTABLE,
            Self::NotFound => exit::NOT_FOUND,
            Self::Usage => exit::USAGE,
        }
    }
}

/// The line of `gpulaunch check` that a finding belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Topic {
    Config,
    Shape,
    Driver,
    Gpus,
    Environment,
    Host,
    Python,
    Cluster,
    Smoke,
}

impl Topic {
    pub const ALL: [Self; 9] = [
        Self::Config,
        Self::Shape,
        Self::Driver,
        Self::Gpus,
        Self::Environment,
        Self::Host,
        Self::Python,
        Self::Cluster,
        Self::Smoke,
    ];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// A kind of finding, with its manual entry. Declared with [`codes!`].
#[derive(Debug)]
pub struct Code {
    pub name: &'static str,
    pub topic: Topic,
    pub fault: Fault,
    /// Markdown. Each element is one line of the doc comment.
    pub manual: &'static [&'static str],
}

inventory::collect!(&'static Code);

/// Declares finding codes beside the code that raises them. The doc comment is the manual entry
/// that `gpulaunch explain` prints and `docs/findings.md` is made from.
macro_rules! codes {
    ($($(#[doc = $line:literal])+ $vis:vis $id:ident = $name:literal, $topic:ident, $fault:ident;)+) => {$(
        $(#[doc = $line])+
        $vis static $id: $crate::model::finding::Code = $crate::model::finding::Code {
            name: $name,
            topic: $crate::model::finding::Topic::$topic,
            fault: $crate::model::finding::Fault::$fault,
            manual: &[$($line),+],
        };
        inventory::submit!(&$id);
    )+};
}
pub(crate) use codes;

impl Code {
    /// Every code, by topic and name.
    pub fn all() -> Vec<&'static Self> {
        let mut all: Vec<_> = inventory::iter::<&Self>.into_iter().copied().collect();
        all.sort_by_key(|code| (code.topic, code.name));
        all
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        inventory::iter::<&Self>.into_iter().copied().find(|code| code.name == name)
    }

    pub fn error(&self, message: impl Into<String>, hint: impl Into<String>) -> Finding {
        self.at(Severity::Error, message, hint)
    }

    pub fn warning(&self, message: impl Into<String>, hint: impl Into<String>) -> Finding {
        self.at(Severity::Warning, message, hint)
    }

    pub fn note(&self, message: impl Into<String>, hint: impl Into<String>) -> Finding {
        self.at(Severity::Note, message, hint)
    }

    pub fn at(&self, severity: Severity, message: impl Into<String>, hint: impl Into<String>) -> Finding {
        Finding {
            code: self.name.to_owned(),
            severity,
            message: message.into(),
            hint: hint.into(),
            topic: self.topic,
            fault: self.fault,
            source: None,
            node: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub code: String,
    pub severity: Severity,
    /// What was seen and where it came from.
    pub message: String,
    /// How to fix it. Empty if there is nothing to do.
    pub hint: String,
    pub topic: Topic,
    pub fault: Fault,
    /// The setting to change, for programs to read. The message names the same setting for people.
    pub source: Option<Source>,
    /// The host that reported it, in a multi-node job.
    pub node: Option<String>,
}

impl Finding {
    #[must_use]
    pub fn about(self, source: &Source) -> Self {
        Self { source: Some(source.clone()), ..self }
    }
}

/// `--allow` and `--strict`.
#[derive(Clone, Debug, Default)]
pub struct FindingPolicy {
    pub allow: BTreeSet<String>,
    pub strict: bool,
}

impl FindingPolicy {
    /// `--allow` turns any finding into a note, and `--strict` turns a warning into an error.
    pub fn apply(&self, findings: impl IntoIterator<Item = Finding>) -> Vec<Finding> {
        let adjust = |finding: Finding| match finding.severity {
            Severity::Note => finding,
            _ if self.allow.contains(&finding.code) => {
                let message = format!("{} (allowed)", finding.message);
                Finding { severity: Severity::Note, message, hint: String::new(), ..finding }
            }
            _ if self.strict => Finding { severity: Severity::Error, ..finding },
            _ => finding,
        };
        findings.into_iter().map(adjust).collect()
    }
}

/// Finds `typed` in `known`, ignoring case and the difference between `-` and `_`. The error suggests a
/// fix.
pub fn find_code<'a>(typed: &str, known: &[&'a str]) -> Result<&'a str, String> {
    let name = typed.to_lowercase().replace('_', "-");
    known.iter().copied().find(|code| *code == name).ok_or_else(|| {
        let advice = match nearest(&name, known.iter().copied()) {
            Some(near) => format!("did you mean `{near}`?"),
            None => "`gpulaunch explain` lists them".to_owned(),
        };
        format!("no finding has the code `{}`; {advice}", printable(typed))
    })
}

/// The exit code, if these findings contain an error that refuses the job.
pub fn refusal(findings: &[Finding]) -> Option<u8> {
    let errors = findings.iter().filter(|finding| finding.severity == Severity::Error);
    errors.map(|finding| finding.fault).max().map(Fault::exit_code)
}
