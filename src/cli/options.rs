//! Every launch option but those that only accelerate has, as one table.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use clap_complete::Shell;
use nix::sys::signal::Signal;

use super::values::{Endpoint, Filters, GpuCount, RendezvousSettings, StartMethod, Value};
use crate::model::source::Sourced;
use crate::request::{Binding, Format, NodeRange, OnHang, StreamChoice, Workers};

/// Whose option it is, which decides where else its value may come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Ours,
    /// Ours, and only for `check`.
    Check,
    Torchrun,
    /// torchrun's, with no `PET_` variable.
    TorchrunFlagOnly,
    Accelerate,
    /// accelerate's, and interpreted by its own table.
    AccelerateTable,
    BothPeers,
}

#[derive(Clone, Debug)]
pub struct Spec {
    /// With hyphens, and without the leading two.
    pub name: String,
    pub owner: Owner,
    pub short: Option<char>,
    /// What help calls its value. A switch has none.
    pub value: Option<&'static str>,
    /// Words for a shell to offer as its value. Others may be valid too.
    pub choices: &'static [&'static str],
    pub help: String,
    /// Help leaves out an option that has none.
    pub heading: Option<&'static str>,
}

/// The options that `-h` shows.
pub const PROMINENT: &[&str] = &[
    "config-file",
    "nproc-per-node",
    "num-processes",
    "gpu-ids",
    "cpu",
    "fit",
    "dry-run",
    "allow",
    "launch-blocking",
    "max-restarts",
    "module",
    "log-dir",
    "report",
    "format",
    "smoke",
    "assume-gpus",
];

/// Gives each row a typed field in [`Options`] and a [`Spec`] for the parser and the help.
macro_rules! options {
    ($($heading:literal {$(
        $(#[doc = $help:literal])+
        $field:ident: $type:ty $(as $value:literal)?, $owner:ident $(, $short:literal)?;
    )+})+) => {
        /// What was typed or came from `PET_*`. A switch that is on holds `()`.
        #[derive(Debug, Default)]
        pub struct Options {
            $($(pub $field: Option<Sourced<$type>>,)+)+
        }

        impl Options {
            pub fn specs() -> Vec<Spec> {
                vec![$($(Spec {
                    name: stringify!($field).replace('_', "-"),
                    owner: Owner::$owner,
                    short: None$(.or(Some($short)))?,
                    value: None$(.or(Some($value)))?,
                    choices: <$type>::CHOICES,
                    help: concat!($($help),+).trim().to_owned(),
                    heading: Some($heading),
                },)+)+]
            }

            /// Takes one occurrence of the option, or says what is wrong with its value.
            pub fn set(&mut self, name: &str, text: Sourced<&std::ffi::OsStr>) -> Result<(), String> {
                match name.replace('-', "_").as_str() {
                    $($(stringify!($field) => {
                        let value = <$type>::parse(text.value)?;
                        let earlier = self.$field.take().map(|earlier| earlier.value);
                        self.$field = Some(text.source.gave(value.after(earlier)));
                    })+)+
                    _ => return Err("no such option".to_owned()),
                }
                Ok(())
            }
        }
    };
}

options! {
    "Workers" {
        /// An accelerate config [default: the one that `accelerate config` wrote]
        config_file: PathBuf as "FILE", Accelerate;
        /// Do not read accelerate's default config
        no_config: (), Ours;
        /// Workers on this node: a number, `gpu`, `cpu` or `auto` [default: one per GPU]
        nproc_per_node: Workers as "N", Torchrun;
        /// Take the GPUs and nodes that are there, if they are not what was asked for
        fit: (), Ours;
        /// Show each worker only its own GPU, with LOCAL_RANK=0
        virtual_local_rank: (), Torchrun;
        /// Hold each worker to CPUs near its GPU: `node`, `socket`, `exclusive` or `core-complex`
        numa_binding: Binding as "MODE", TorchrunFlagOnly;
    }
    "Target" {
        /// Run the target as a Python module
        module: (), BothPeers, 'm';
        /// Run the target itself, not with Python
        no_python: (), BothPeers;
        /// Run the target through Python's `runpy`
        run_path: (), Torchrun;
    }
    "Checks" {
        /// Check, show each worker's command and variables, and start nothing
        dry_run: (), Ours;
        /// Let this finding through; may be repeated [variable: GPULAUNCH_ALLOW]
        allow: BTreeSet<String> as "CODE", Ours;
        /// Refuse on warnings too
        strict: (), Ours;
        /// How long the driver may take to answer [default: 60]
        probe_timeout: Duration as "SECONDS", Ours;
        /// Check for a machine with this many GPUs, and look at no hardware
        assume_gpus: GpuCount as "N", Check;
        /// Prove that the GPUs compute and that an all-reduce works
        smoke: (), Check;
        /// How long the all-reduce of `--smoke` may take [default: 180]
        smoke_timeout: Duration as "SECONDS", Check;
    }
    "Failures" {
        /// Set CUDA_LAUNCH_BLOCKING=1, so that a CUDA error names its true line (slow)
        launch_blocking: (), Ours;
        /// Start all workers again after a failure, at most this often [default: 0]
        max_restarts: u32 as "N", BothPeers;
        /// How long a worker has between SIGTERM and SIGKILL [default: 30]
        shutdown_timeout: Duration as "SECONDS", Torchrun;
        /// Signals that are forwarded and end the job [default: SIGTERM,SIGINT,SIGHUP,SIGQUIT]
        signals_to_handle: Vec<Signal> as "LIST", Torchrun;
        /// Show the workers' stacks after this long without output; 0 never does [default: 5m]
        hang_timeout: Duration as "TIME", Ours;
        /// What to do with a silent job: `report` or `kill` [default: report]
        on_hang: OnHang as "ACTION", Ours;
        /// Do not load the guard into Python workers
        no_guard: (), Ours;
    }
    "Output" {
        /// Write the plan, findings and outcome to this file as JSON
        report: PathBuf as "FILE", Ours;
        /// For `check` and `--dry-run`: `text`, `json`, `junit` or `github`
        format: Format as "FORMAT", Ours;
        /// Leave out the launch line and notes
        quiet: (), Ours, 'q';
        /// Trace what the launcher does [variable: GPULAUNCH_LOG, a filter]
        verbose: (), Ours, 'v';
        /// Where `--tee` and `--redirects` put each worker's log files
        log_dir: PathBuf as "DIR", BothPeers;
        /// Streams for both a file and the console: 1 stdout, 2 stderr, 3 both, or by rank as `0:3,1:2`
        tee: StreamChoice as "STREAMS", BothPeers, 't';
        /// Streams for a file alone, written as for `--tee`
        redirects: StreamChoice as "STREAMS", Torchrun, 'r';
        /// Show only the output of these local ranks
        local_ranks_filter: BTreeSet<u32> as "LIST", Torchrun;
        /// ROLE_NAME, and the start of the `--tee` prefix [default: default]
        role: String as "NAME", BothPeers;
        /// The `--tee` prefix, from ${role_name}, ${local_rank}, ${rank} and ${hostname}
        log_line_prefix_template: String as "TEMPLATE", Torchrun;
        /// Copy teed stdout lines that hold any of these to a file of their own
        duplicate_stdout_filters: Filters as "LIST", Torchrun;
        /// Copy teed stderr lines that hold any of these to a file of their own
        duplicate_stderr_filters: Filters as "LIST", Torchrun;
    }
    "Several nodes" {
        /// How many nodes, or MIN:MAX [default: those of the SLURM job, else 1]
        nnodes: NodeRange as "N", Torchrun;
        /// This node's place among them
        node_rank: u32 as "N", Torchrun;
        /// The address of node 0
        master_addr: String as "HOST", Torchrun;
        /// The port of rank 0 [default on one node: a free one]
        master_port: u16 as "PORT", Torchrun;
        /// A job on this node alone, on a free port
        standalone: (), Torchrun;
        /// `static`, where `--node-rank` orders the nodes, or `c10d`
        rdzv_backend: String as "NAME", BothPeers;
        /// Where the nodes meet
        rdzv_endpoint: Endpoint as "HOST[:PORT]", Torchrun;
        /// The job's name, and TORCHELASTIC_RUN_ID
        rdzv_id: String as "ID", Torchrun;
        /// `timeout`, `join_timeout`, `last_call_timeout` and `is_host`
        rdzv_conf: RendezvousSettings as "KEY=VALUE,...", BothPeers;
        /// The address at which other nodes reach this one
        local_addr: String as "HOST", Torchrun;
        /// How long a node that has finished waits for the others
        exit_barrier_timeout: Duration as "SECONDS", Torchrun;
        /// In a SLURM job, do not call `srun` to reach the other nodes
        no_srun: (), Ours;
        /// Requeue the SLURM job without a faulty node, at most this often
        requeue_bad_nodes: u32 as "N", Ours;
    }
    "Also taken from torchrun" {
        /// Has no effect: an exit is seen at once
        monitor_interval: Duration as "SECONDS", BothPeers;
        /// Has no effect: every worker is a fresh process
        start_method: StartMethod as "METHOD", Torchrun;
        /// Only `null`
        event_log_handler: String as "NAME", Torchrun;
        /// Only `default`
        logs_specs: String as "NAME", TorchrunFlagOnly;
        /// The same as `gpulaunch completions SHELL`
        print_completion: Shell as "SHELL", TorchrunFlagOnly;
    }
}

impl Owner {
    pub fn is_torchruns(self) -> bool {
        self.is_only_torchruns() || self == Self::BothPeers
    }

    pub fn is_only_torchruns(self) -> bool {
        matches!(self, Self::Torchrun | Self::TorchrunFlagOnly)
    }
}

impl Spec {
    /// The variable that torchrun reads where the flag is not given.
    pub fn variable(&self) -> Option<String> {
        let has_one = matches!(self.owner, Owner::Torchrun | Owner::BothPeers);
        has_one.then(|| format!("PET_{}", self.name.replace('-', "_").to_uppercase()))
    }
}
