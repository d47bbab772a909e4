//! Our own environment as a value, so that decisions about it stay pure.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;

use crate::model::source::{Source, Sourced};

/// The secret that the launchers of one job share.
pub const TOKEN_VARIABLE: &str = "GPULAUNCH_TOKEN";

/// It can contain users' secrets, so it cannot be serialised and its `Debug` shows nothing.
#[derive(Clone, Default)]
pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn current() -> Self {
        std::env::vars_os().collect()
    }

    pub fn get_os(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    /// The value as text, with bytes that are not UTF-8 replaced.
    pub fn get(&self, name: &str) -> Option<String> {
        self.get_os(name).map(|value| value.to_string_lossy().into_owned())
    }

    /// Like [`Self::get`], but an empty value counts as unset.
    pub fn non_empty(&self, name: &str) -> Option<String> {
        self.get(name).filter(|value| !value.is_empty())
    }

    pub fn sourced(&self, name: &str) -> Option<Sourced<String>> {
        self.get(name).map(|value| Source::variable(name).with_value(value))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.get_os(name).is_some()
    }

    /// The scheduler that started us, which controls the GPU mask and the deadline after a SIGTERM.
    pub fn scheduler(&self) -> Option<&'static str> {
        const SCHEDULERS: [(&str, &str); 4] = [
            ("SLURM_JOB_ID", "SLURM"),
            ("PBS_JOBID", "PBS"),
            ("LSB_JOBID", "LSF"),
            ("KUBERNETES_SERVICE_HOST", "Kubernetes"),
        ];
        SCHEDULERS.into_iter().find(|(variable, _)| self.contains(variable)).map(|(_, name)| name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().filter_map(|name| name.to_str())
    }
}

impl<N: Into<OsString>, V: Into<OsString>> FromIterator<(N, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Environment").finish_non_exhaustive()
    }
}

/// The variables that we set or change for a worker, in addition to the variables that it inherits.
pub type Variables = BTreeMap<String, Sourced<OsString>>;
