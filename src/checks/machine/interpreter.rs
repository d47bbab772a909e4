//! The job's Python against the environment that the user activated.

use super::{runs_here, typed};
use crate::checks::Case;
use crate::model::finding::{Finding, codes};
use crate::model::source::Source;

codes! {
    /// A virtual or conda environment is active, but the job would run with another Python, and so
    /// with other packages. Usually something was put in front on `PATH` after the activation (a
    /// `module load`, say), or a console script belongs to another installation.
    /// Activate the environment last. If the other Python is meant, deactivate the environment.
    OUTSIDE = "python-outside-environment", Python, Job;
}

pub fn outside_the_environment(case: Case<'_>) -> Vec<Finding> {
    let Some(python) = case.facts.python().filter(|_| runs_here(case)) else { return Vec::new() };
    let Some(active) = &python.outside_of else { return Vec::new() };
    let (used, own, variable) = (typed(&python.path), typed(&active.python), active.variable);
    let finding = OUTSIDE.warning(
        format!("the job would run with `{used}`, which is not in the active environment ({variable})"),
        format!("run it with `{own}`, or deactivate that environment"),
    );
    vec![finding.about(&Source::variable(variable))]
}
