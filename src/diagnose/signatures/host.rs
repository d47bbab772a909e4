//! Host memory, limits, the scheduler and processes that a signal ended.

use libc::{SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGKILL, SIGSEGV, SIGTERM, SIGUSR1, SIGUSR2};

use super::signature::{CAUSE, ErrorRole, SPECIAL_CASE, Signature, SpecialCase};
use crate::model::finding::Fault;

const THREAD_STILL_RUNNING: &str = "terminate called without an active exception";
/// Python's faulthandler prints the stacks below this.
const CRASH_STACK: &str = "Fatal Python error: ";

pub const HOST_OOM: Signature = Signature {
    code: "host-oom",
    heading: "Detected 1 oom_kill event, or DefaultCPUAllocator: can't allocate memory",
    patterns: &[
        "oom-kill event",
        "oom_kill event",
        ": Out Of Memory & srun: error",
        "Exceeded job memory limit",
        "Exceeded step memory limit",
        "Out of memory: Kill",
        "OOMKilled",
        "TERM_MEMLIMIT",
        "job killed: mem",
        "job killed: vmem",
        "DefaultCPUAllocator: can't allocate memory",
        "DefaultCPUAllocator: not enough memory",
        "[Errno 12] Cannot allocate memory",
        "std::bad_alloc",
        "_ArrayMemoryError",
        "due to the node running low on memory",
    ],
    fault: Some(Fault::Job),
    cause: "the job ran out of host memory (RAM, not GPU memory)",
    hint: "request more memory (`--mem` in SLURM), or use less: every rank and every DataLoader worker has \
           its own copy of the data, so lower `num_workers`",
    ..CAUSE
};

pub const KILLED: Signature = Signature {
    code: "killed",
    heading: "exitcode: -9, Signal 9 (SIGKILL), or DataLoader worker is killed by signal: Killed",
    patterns: &["killed by signal: Killed"],
    signals: &[SIGKILL],
    role: ErrorRole::Symptom,
    explained_by: &["host-oom"],
    cause: "SIGKILL ended a process from outside; most often the kernel sends it when host memory (RAM) \
            runs out",
    hint: "look for an OOM kill in `dmesg` or `sacct -o State,MaxRSS`; if there is one, request more memory \
           (`--mem`) or lower `num_workers`",
    ..CAUSE
};

pub const SHARED_MEMORY: Signature = Signature {
    code: "shared-memory",
    heading: "Unexpected bus error encountered in worker, or exits with return code = -7",
    patterns: &[
        "Unexpected bus error encountered in worker",
        "killed by signal: Bus error",
        "unable to write to file </torch_",
        "unable to allocate shared memory",
        "Error while creating shared memory segment",
        "failed to extend /dev/shm",
        "posix_fallocate failed",
        "No space left on device & /dev/shm",
    ],
    signals: &[SIGBUS],
    cause: "shared memory probably ran out: DataLoader workers and NCCL pass data through /dev/shm, and \
            a container gets 64 MB of it by default",
    hint: "start the container with `--shm-size=16g` or `--ipc=host` (in Kubernetes, mount a memory-backed \
           emptyDir at /dev/shm), or lower `num_workers`",
    ..CAUSE
};

pub const LOADER_WORKER_DIED: Signature = Signature {
    code: "loader-worker-died",
    heading: "DataLoader worker (pid(s) 1234) exited unexpectedly",
    patterns: &[
        "DataLoader worker (pid",
        "DataLoader worker is killed",
        "Pin memory thread exited unexpectedly",
    ],
    role: ErrorRole::Symptom,
    cause: "a DataLoader worker exited without an error message",
    hint: "run with `num_workers=0` to see the error in the main process; if the failure then disappears, \
           check host memory and /dev/shm",
    ..CAUSE
};

pub const SIGNATURES: &[&Signature] = &[
    &SHARED_MEMORY,
    &HOST_OOM,
    &KILLED,
    &Signature {
        code: "open-files",
        heading: "received 0 items of ancdata, or Too many open files",
        patterns: &["items of ancdata", "Too many open files"],
        cause: "the process reached its limit on open files; each tensor that a DataLoader worker shares \
                uses one open file",
        hint: "raise the limit with `ulimit -n 65536`, or call \
               `torch.multiprocessing.set_sharing_strategy(\"file_system\")`",
        ..CAUSE
    },
    &Signature {
        code: "shared-tensor-lost",
        heading: "unable to open shared memory object </torch_1234_5678> in read-write mode",
        patterns: &["unable to open shared memory object", "could not unlink the shared memory file"],
        role: ErrorRole::Symptom,
        explained_by: &["open-files", "shared-memory"],
        cause: "torch could not open a tensor that it shares through /dev/shm: the limit on open files was \
                reached, or something deleted the file",
        hint: "raise the limit with `ulimit -n 65536`; systemd empties /dev/shm when your last session on \
               the node ends, unless you run `loginctl enable-linger`",
        ..CAUSE
    },
    &Signature {
        code: "process-limit",
        heading: "can't start new thread",
        patterns: &[
            "can't start new thread",
            "pthread_create failed",
            "Thread creation failed: Resource temporarily unavailable",
            "fork: Resource temporarily unavailable",
        ],
        cause: "the job reached its limit on processes and threads",
        hint: "raise `ulimit -u` (in a container, `--pids-limit`), or lower `num_workers` and OMP_NUM_THREADS",
        ..CAUSE
    },
    &Signature {
        code: "disk-full",
        heading: "No space left on device, or PytorchStreamWriter failed writing file",
        patterns: &[
            "No space left on device",
            "Disk quota exceeded",
            "PytorchStreamWriter failed writing file",
            "unexpected pos & inline_container",
        ],
        cause: "a write failed because a disk or a quota is full",
        hint: "`df -h` and `quota` show which is full; check the checkpoint folder, TMPDIR and ~/.cache",
        ..CAUSE
    },
    &LOADER_WORKER_DIED,
    &Signature {
        code: "native-crash",
        heading: "Segmentation fault, or exitcode: -11",
        patterns: &["killed by signal: Segmentation fault & DataLoader", "Unexpected segmentation fault"],
        signals: &[SIGSEGV, SIGILL, SIGFPE, SIGABRT],
        role: ErrorRole::Symptom,
        cause: "native code crashed: an extension, a library that torch uses, or torch itself",
        hint: "`PYTHONFAULTHANDLER=1` prints the Python stack at the crash; rebuild extensions against the \
               installed torch",
        clues: &[THREAD_STILL_RUNNING, CRASH_STACK],
        special_cases: &[
            SpecialCase {
                patterns: &[THREAD_STILL_RUNNING],
                cause: "a C++ thread was still running when it was destroyed, most often while Python exits",
                hint: "if the script had finished, its results are complete; end it with \
                   `dist.destroy_process_group()`, and close data loaders and streams before that",
                ..SPECIAL_CASE
            },
            SpecialCase {
                signals: &[SIGILL],
                cause: "native code used an instruction that this node's CPU does not have (SIGILL): a package was \
                    compiled for another CPU",
                hint: "`PYTHONFAULTHANDLER=1` shows which package; rebuild it on this kind of node, and clear \
                   ~/.cache/torch_extensions",
                ..SPECIAL_CASE
            },
            SpecialCase {
                patterns: &[CRASH_STACK],
                cause: "native code crashed, and Python printed the stack of the crash",
                hint: "the first frame below `Current thread` in the log is the call that crashed; if it is in an \
                       extension, rebuild that against the installed torch",
                ..SPECIAL_CASE
            },
        ],
        ..CAUSE
    },
    &Signature {
        code: "node-failure",
        heading: "CANCELLED DUE TO NODE FAILURE",
        patterns: &["=DUE TO NODE FAILURE", "srun: error: Node failure on"],
        fault: Some(Fault::Node),
        cause: "SLURM lost one of the job's nodes",
        hint: "submit the job again; `sinfo -R` shows what happened to the node",
        ..CAUSE
    },
    &Signature {
        code: "warning-signal",
        heading: "User defined signal 1",
        signals: &[SIGUSR1, SIGUSR2],
        cause: "a warning signal, for example from SLURM's `--signal`, ended a process that has no handler \
                for it",
        hint: "handle the signal in the script with `signal.signal`; gpulaunch forwards SIGUSR1 and SIGUSR2 \
               to the workers, but they end torchrun itself",
        ..CAUSE
    },
    &Signature {
        code: "time-limit",
        heading: "CANCELLED DUE TO TIME LIMIT",
        patterns: &["=DUE TO TIME LIMIT", "TERM_RUNLIMIT", "job killed: walltime"],
        role: ErrorRole::EndedByScheduler,
        explained_by: &["extension-lock", "grace-expired"],
        cause: "the job reached its time limit",
        hint: "request more time with `--time`, or save a checkpoint on the signal that `#SBATCH \
               --signal=USR1@300` sends, and resume from that checkpoint",
        special_cases: &[SpecialCase {
            patterns: &["TERM_RUNLIMIT", "job killed: walltime"],
            cause: "the job reached its time limit in PBS or LSF",
            hint: "request more time (`-l walltime=` in PBS, `-W` in LSF), or save checkpoints and resume from the \
                   last one",
            ..SPECIAL_CASE
        }],
        ..CAUSE
    },
    &Signature {
        code: "preempted",
        heading: "CANCELLED DUE TO PREEMPTION",
        patterns: &["=DUE TO PREEMPTION", "=DUE TO JOB REQUEUE"],
        role: ErrorRole::EndedByScheduler,
        explained_by: &["grace-expired"],
        cause: "SLURM took the job's nodes back: the job was preempted or requeued",
        hint: "save a checkpoint on SIGTERM, and submit with `--requeue` to resume from that checkpoint",
        ..CAUSE
    },
    &Signature {
        code: "grace-expired",
        heading: "Unable to shutdown process via Signals.SIGTERM, forcefully exiting via Signals.SIGKILL",
        patterns: &["forcefully exiting via"],
        role: ErrorRole::Stopped,
        in_warnings: true,
        cause: "the job was told to stop, and torchrun killed workers that were still running 30 seconds \
                later, so a checkpoint may be incomplete",
        hint: "give the workers more time with `--shutdown-timeout SECONDS`",
        ..CAUSE
    },
    &Signature {
        code: "stopped",
        heading: "SignalException: Process 1234 got signal: 15",
        patterns: &[
            "got signal: & SignalException",
            "death signal, shutting down workers",
            "KeyboardInterrupt",
            "CANCELLED AT & ***",
            "killed by signal: Terminated",
            "killed by signal: Hangup",
            "killed by signal: Interrupt",
        ],
        signals: &[SIGTERM, SIGINT, SIGHUP],
        role: ErrorRole::Stopped,
        explained_by: &["extension-lock", "grace-expired", "host-oom"],
        in_warnings: true,
        cause: "a signal from outside stopped the job: Ctrl-C (2), `scancel` or `kill` (15), or a terminal \
                that was closed (1)",
        hint: "nothing in the job failed; to keep a job running after its terminal closes, use `tmux` or \
               `setsid`, because `nohup` does not protect torchrun",
        clues: &["CANCELLED AT"],
        special_cases: &[
            SpecialCase {
                patterns: &["CANCELLED AT"],
                cause: "SLURM cancelled the job, and gave no reason: most often someone ran `scancel`",
                hint: "nothing in the job failed; `sacct -j JOB -o State%30` shows who cancelled it",
                ..SPECIAL_CASE
            },
            // These two come before SIGHUP, because "got signal: 1" is the start of "got signal: 10" and "15".
            SpecialCase {
                patterns: &["got signal: 10", "got signal: 12", "Received 10 death", "Received 12 death"],
                cause: "SIGUSR1 or SIGUSR2 stopped the job, because torchrun's `--signals-to-handle` names it",
                hint: "nothing in the job failed; SLURM's `--signal` sends such a signal before the time limit",
                ..SPECIAL_CASE
            },
            SpecialCase {
                patterns: &[
                    "got signal: 15",
                    "Received 15 death",
                    "SIGTERM death",
                    "signal: Terminated",
                    "KeyboardInterrupt: terminated",
                ],
                signals: &[SIGTERM],
                cause: "SIGTERM stopped the job from outside: `kill`, `timeout`, a scheduler or a container \
                        runtime sent it",
                hint: "nothing in the job failed before that; the scheduler's record, such as `sacct -j JOB` or \
                       `kubectl describe pod`, may give the reason",
            },
            SpecialCase {
                patterns: &["got signal: 1", "Received 1 death", "SIGHUP death", "signal: Hangup"],
                signals: &[SIGHUP],
                cause: "SIGHUP stopped the job: its terminal or ssh connection was closed",
                hint: "nothing in the job failed; start it in `tmux` or with `setsid`, because `nohup` does not \
                       protect torchrun",
            },
            SpecialCase {
                patterns: &[
                    "got signal: 2",
                    "Received 2 death",
                    "SIGINT death",
                    "signal: Interrupt",
                    "KeyboardInterrupt",
                ],
                signals: &[SIGINT],
                cause: "Ctrl-C (SIGINT) stopped the job",
                hint: "nothing in the job failed; if you stopped it because it hung, its tracebacks show where \
                       it was waiting",
            },
        ],
        ..CAUSE
    },
];
