//! Compares the job's Python with the environment that the user activated.

use super::common::runs_here;
use crate::checks::case::Case;
use crate::model::finding::{Finding, codes};
use crate::model::source::Source;
use crate::text::shell_word;

codes! {
    /// A virtual or conda environment is active, but the job would run with another Python, and therefore
    /// with other packages. Usually a directory was added to the start of `PATH` after the activation (for
    /// example by `module load`), or a console script belongs to another installation. Activate the
    /// environment last. If you want the other Python, deactivate the environment.
    OUTSIDE = "python-outside-environment", Python, Job;
}

pub fn outside_the_environment(case: Case<'_>) -> Vec<Finding> {
    let Some(python) = case.facts.python().filter(|_| runs_here(case)) else { return Vec::new() };
    let Some(active) = &python.outside_of else { return Vec::new() };
    let (used, own, variable) = (shell_word(&python.path), shell_word(&active.python), active.variable);
    let finding = OUTSIDE.warning(
        format!("the job would run with `{used}`, which is not in the active environment ({variable})"),
        format!("run it with `{own}`, or deactivate that environment"),
    );
    vec![finding.about(&Source::variable(variable))]
}
