//! The finding for a port that the job needs but that is already in use.

use crate::facts::host::PortOwner;
use crate::model::finding::{Finding, codes};
use crate::model::source::{Source, Sourced};
use crate::text::printable;

codes! {
    /// Rank 0 must listen on this port, but another process is using it: usually another job on the same
    /// machine, or a worker that remains from an earlier job. On one machine, give no port, and gpulaunch
    /// chooses a free port. On several machines, choose another port and give it to every node. The message
    /// can name the process only if it is yours and is in your container.
    PORT_IN_USE = "port-in-use", Host, Job;
}

pub fn port_taken(port: &Sourced<u16>, holder: Option<&PortOwner>) -> Finding {
    let Sourced { value: number, source } = port;
    let by = match holder {
        Some(PortOwner { user, process: Some((pid, name)) }) => {
            format!(" by `{}` (pid {pid}, user {user})", printable(name))
        }
        Some(PortOwner { user, process: None }) => format!(" by a process of user {user}"),
        None => String::new(),
    };
    let other = number.checked_add(1).unwrap_or(29500);
    let change = match source {
        Source::Flag { name } if name.contains("endpoint") => {
            format!("use another port in `{name}`, such as `:{other}`")
        }
        Source::Flag { name } => format!("use another port, such as `{name} {other}`"),
        Source::File { .. } => format!("use another port, such as `--main_process_port {other}`"),
        _ => format!("use another port, such as `--master-port {other}`"),
    };
    let message = format!("port {number}, from {source}, is in use{by}");
    PORT_IN_USE
        .error(message, format!("{change}; on one machine, give no port and gpulaunch chooses a free port"))
        .about(source)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_holder_is_named_and_the_hint_uses_the_flag_as_typed() {
        let holder = PortOwner { user: "ada".into(), process: Some((41, "pt\x1bmain".into())) };
        let finding = port_taken(&Source::flag("--master_port").with_value(29500), Some(&holder));
        assert_eq!(
            finding.message,
            r"port 29500, from `--master_port`, is in use by `pt\u{1b}main` (pid 41, user ada)"
        );
        assert!(finding.hint.contains("`--master_port 29501`"));
    }
}
