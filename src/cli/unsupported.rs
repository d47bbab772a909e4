//! torchrun's options that select a feature that gpulaunch does not have.

use super::options::Options;
use crate::model::finding::{Finding, codes};
use crate::model::source::Sourced;

codes! {
    /// An option selects a feature of torchrun that gpulaunch does not have: an etcd or file rendezvous, or a
    /// Python plug-in for rendezvous, events or logs. Ignoring the option would change how the job runs, so
    /// the job is refused. The hint gives the most similar feature of gpulaunch.
    UNSUPPORTED_OPTION = "unsupported-option", Config, Job;
}

pub fn findings(options: &Options) -> Vec<Finding> {
    let store_type =
        options.rdzv_conf.clone().and_then(|conf| Some(conf.source.with_value(conf.value.store_type?)));
    let rows: [(_, &[&str], _, _); 4] = [
        (
            &options.rdzv_backend,
            &["static", "c10d"],
            "rendezvous backend",
            "use `--rdzv-backend c10d --rdzv-endpoint HOST:PORT`, where HOST is one of the job's nodes",
        ),
        (
            &store_type,
            &["tcp"],
            "rendezvous store",
            "remove `store_type`, and give `--rdzv-endpoint HOST:PORT`, where HOST is one of the job's nodes",
        ),
        (
            &options.event_log_handler,
            &["null"],
            "Python event handler",
            "remove the option; `--report FILE` records the launch as JSON",
        ),
        (
            &options.logs_specs,
            &["default"],
            "Python log plug-in",
            "remove the option, and use `--log-dir`, `--tee` and `--redirects`",
        ),
    ];
    let refusals = rows.into_iter().filter_map(|(given, supported, what, hint)| {
        let Sourced { value, source } = given.as_ref().filter(|given| !supported.contains(&&*given.value))?;
        let message = format!("the {what} `{value}`, from {source}, is not supported");
        Some(UNSUPPORTED_OPTION.error(message, hint).about(source))
    });
    refusals.collect()
}
