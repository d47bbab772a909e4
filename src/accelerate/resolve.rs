//! Builds the settings from a config and flags, and collects their findings.

use super::choices::Given;
use super::file::Config;
use super::settings::AccelerateSettings;
use super::{ignored, invalid, method, unknown, unsupported};
use crate::model::environment::Environment;
use crate::model::finding::{Finding, refusal};

/// `given` may also contain torchrun's `rdzv_backend`, `nnodes` and `nproc_per_node`. They show that the
/// corresponding keys of the file are not needed.
pub fn resolve(
    config: Option<&Config>,
    given: &Given,
    environment: &Environment,
) -> (AccelerateSettings, Vec<Finding>) {
    let settings = AccelerateSettings::new(config, given);
    let AccelerateSettings { choices, method, .. } = &settings;
    if let Some(finding) = unsupported::platform(choices, method) {
        // The rest of such a file follows other rules, so further findings would be misleading.
        return (settings, vec![finding]);
    }
    let mut findings = invalid::values(choices, method);
    findings.extend(method::conflicting_flags(choices));
    findings.extend(config.map(|config| unknown::in_file(config, method)).unwrap_or_default());
    findings.extend(unsupported::launcher(choices, method, environment));
    if refusal(&findings).is_some() {
        // Which settings are ignored depends on values that the user must correct first.
        return (settings, findings);
    }
    findings.extend(ignored::all(&settings, given, environment));
    findings.extend(config.map(|config| ignored::in_file(config, given)).unwrap_or_default());
    (settings, findings)
}
