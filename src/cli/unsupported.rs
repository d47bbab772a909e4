//! torchrun's options that name something we do not have.

use super::options::Options;
use crate::model::finding::{Finding, codes};
use crate::model::source::Sourced;

codes! {
    /// An option names a part of torchrun that gpulaunch does not have: an etcd or file rendezvous, or
    /// a Python plug-in for rendezvous, events or logs. Ignoring it would change the run, so the job is
    /// refused. The hint names the nearest thing that gpulaunch has.
    UNSUPPORTED_OPTION = "unsupported-option", Config, Job;
}

pub fn findings(options: &Options) -> Vec<Finding> {
    let store_type =
        options.rdzv_conf.clone().and_then(|conf| Some(conf.source.gave(conf.value.store_type?)));
    let rows: [(_, &[&str], _, _); 4] = [
        (
            &options.rdzv_backend,
            &["static", "c10d"],
            "rendezvous backend",
            "use `--rdzv-backend c10d --rdzv-endpoint HOST:PORT`, naming one of the job's nodes",
        ),
        (
            &store_type,
            &["tcp"],
            "rendezvous store",
            "leave out `store_type`, and give `--rdzv-endpoint HOST:PORT`, naming one of the job's nodes",
        ),
        (
            &options.event_log_handler,
            &["null"],
            "Python event handler",
            "leave it out; `--report FILE` records the launch as JSON",
        ),
        (
            &options.logs_specs,
            &["default"],
            "Python log plug-in",
            "leave it out, and use `--log-dir`, `--tee` and `--redirects`",
        ),
    ];
    let refusals = rows.into_iter().filter_map(|(given, supported, what, hint)| {
        let Sourced { value, source } = given.as_ref().filter(|given| !supported.contains(&&*given.value))?;
        let message = format!("the {what} `{value}`, from {source}, is not supported");
        Some(UNSUPPORTED_OPTION.error(message, hint).about(source))
    });
    refusals.collect()
}
