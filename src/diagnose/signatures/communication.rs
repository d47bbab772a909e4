//! Errors of the rendezvous, the network and collectives.

use super::signature::{CAUSE, ErrorRole, GpuRelation, SPECIAL_CASE, Signature, SpecialCase};
use crate::model::finding::Fault;

pub const NCCL_WARNING: &str = "NCCL WARN";
/// At `NCCL_DEBUG=INFO`, the network interfaces follow this phrase.
pub const NCCL_INTERFACES: &str = "NET/Socket : Using";
/// torch's watchdog prints this before it aborts, after any error of NCCL.
pub const FAILED_OR_TIMED_OUT: &str = "Some NCCL operations have failed or timed out";

/// The reasons that NCCL gives in a warning, or after "Last error:".
const NCCL_REASONS: &[SpecialCase] = &[
    SpecialCase {
        patterns: &[
            "Connect to & ]veth",
            "Connect to & %veth",
            "Connect to & ]br-",
            "Connect to & ]docker",
            "Connect to & ]virbr",
            "Connect to 172.17.",
        ],
        cause: "NCCL could not connect: it chose a container's virtual interface (veth, docker or a bridge), \
                which other nodes cannot reach",
        hint: "set NCCL_SOCKET_IFNAME to the interface that links the nodes; `ip -br addr` lists them",
        ..SPECIAL_CASE
    },
    SpecialCase {
        patterns: &[
            "Connect to & unreachable",
            "Connect to & No route to host",
            "Connect to & timed out",
            "Connect to fe80:",
            "Connect to 169.254.",
            "connect returned No route to host",
        ],
        cause: "NCCL cannot reach the address of another rank: it chose an interface that does not link the \
                nodes, or a firewall blocks the connection",
        hint: "set NCCL_SOCKET_IFNAME to the interface that links the nodes, and allow all TCP ports between them",
        ..SPECIAL_CASE
    },
    SpecialCase {
        patterns: &["Connect to & failed", "connect returned Connection refused"],
        cause: "NCCL could not connect to another rank: that rank had already ended, or NCCL chose an interface \
                that does not link the nodes",
        hint: "read the log of the node at that address; if its ranks were running, set NCCL_SOCKET_IFNAME to \
               the interface that links the nodes",
        ..SPECIAL_CASE
    },
    SpecialCase {
        patterns: &["closed by remote peer", "NCCL WARN & Connection reset by peer"],
        cause: "another rank closed its NCCL connection, so this error is the consequence of a failure there",
        hint: "read the log of the node that NCCL names; if it shows no error, a rank was killed or the network \
               failed",
        ..SPECIAL_CASE
    },
    SpecialCase {
        patterns: &["NCCL WARN & Call to ibv_", "NCCL WARN NET/IB"],
        cause: "NCCL could not use InfiniBand or RoCE",
        hint: "run `ibstat` on the node, and check NCCL_IB_HCA and NCCL_IB_GID_INDEX; try `NCCL_IB_DISABLE=1` to \
               run without InfiniBand",
        ..SPECIAL_CASE
    },
    SpecialCase {
        patterns: &[NCCL_WARNING],
        cause: "NCCL failed, for the reason that it gives in the line above",
        hint: "`gpulaunch check --smoke` tries an all-reduce without your script; `NCCL_DEBUG=INFO` shows what \
               NCCL did before the error",
        ..SPECIAL_CASE
    },
];

/// Without the last case, which matches any reason.
const KNOWN_NCCL_REASONS: &[SpecialCase] = NCCL_REASONS.split_at(NCCL_REASONS.len() - 1).0;

pub const STORE_GONE: Signature = Signature {
    code: "store-gone",
    heading: "Broken pipe from the TCPStore after rank 0 has finished",
    fault: Some(Fault::Job),
    cause: "rank 0, which runs torch's store, had already exited; this does not happen under torchrun, \
            which runs the store itself",
    hint: "keep rank 0 running until the other ranks finish: end the script with `dist.barrier()` and \
           `dist.destroy_process_group()`",
    ..CAUSE
};

pub const LEFT_EARLY: Signature = Signature {
    code: "left-early",
    heading: "Connection closed by peer after another rank has finished",
    fault: Some(Fault::Job),
    cause: "a rank exited with 0 while other ranks still needed it for a collective",
    hint: "give every rank the same number of steps (`DistributedSampler`, `drop_last=True` or \
           `model.join()`), and end the script with `dist.barrier()`",
    ..CAUSE
};

pub const HANG: Signature = Signature {
    code: "hang",
    heading: "Exit code 124 with --on-hang kill",
    role: ErrorRole::Timeout,
    explained_by: &["extension-lock"],
    cause: "the job made no progress for the length of `--hang-timeout`",
    hint: "if the ranks' stacks are printed above this report, start with the stack that differs from the \
           others; if the job is only slow, raise `--hang-timeout`",
    ..CAUSE
};

pub const WORKER_FAILED: Signature = Signature {
    code: "worker-failed",
    heading: "torch.distributed.elastic.multiprocessing.errors.ChildFailedError",
    patterns: &["ChildFailedError", "ProcessExitedException", "ProcessRaisedException"],
    role: ErrorRole::Launcher,
    cause: "this is only the launcher's report that a worker failed; the worker's own error is not in this \
            log",
    hint: "diagnose the whole log, stderr included; `exitcode: -9` there usually means that host memory \
           ran out",
    ..CAUSE
};

pub const COLLECTIVE_MISMATCH: Signature = Signature {
    code: "collective-mismatch",
    heading: "Detected mismatch between collectives on ranks",
    patterns: &[
        "Detected mismatch between collectives",
        "DDP expects same model across all ranks",
        "appears not to match sizes of the same param",
        "op.preamble.length <= op.nbytes",
        "message truncated & bytes",
        "message truncated & NCCL",
        "MPI_ERR_TRUNCATE",
        "Message truncated, error stack",
    ],
    fault: Some(Fault::Job),
    cause: "the ranks disagree: they called different collectives, used tensors of different sizes, or built different models",
    hint: "look for code that only some ranks run; `TORCH_DISTRIBUTED_DEBUG=DETAIL` shows the first call \
           that differs",
    ..CAUSE
};

pub const NCCL_ERROR: Signature = Signature {
    code: "nccl-error",
    heading: "NCCL error: unhandled cuda error, or invalid usage",
    patterns: &[
        "ncclUnhandledCudaError",
        "NCCL error & unhandled cuda error",
        "ncclInvalidUsage",
        "NCCL error & invalid usage",
        "ncclInvalidArgument",
        "nccl hit async error & unhandled",
        "nccl hit async error & invalid",
        "nccl hit async error & internal",
    ],
    role: ErrorRole::Symptom,
    gpu: GpuRelation::PossibleCause,
    cause: "NCCL failed, and its error message gives no reason",
    hint: "run again with `NCCL_DEBUG=WARN`: the first `NCCL WARN` line gives the reason; \
           `gpulaunch check --smoke` tries an all-reduce",
    clues: &[NCCL_WARNING],
    special_cases: NCCL_REASONS,
    ..CAUSE
};

pub const COLLECTIVE_TIMEOUT: Signature = Signature {
    code: "collective-timeout",
    heading: "Watchdog caught collective operation timeout",
    patterns: &[
        "Watchdog caught collective operation timeout",
        FAILED_OR_TIMED_OUT,
        "Timed out waiting & operation to complete",
        "failed to pass monitoredBarrier",
        "watchdog got stuck for",
        "Heartbeat monitor timed out",
        "Caught collective operation timeout",
        "[TC][rank= & Operation timed out after",
        "timeout watchdog detected operation timeout",
        "NCCL operation timed out",
        "store->get( & timeout",
    ],
    role: ErrorRole::Timeout,
    explained_by: &["extension-lock", "infiniband"],
    gpu: GpuRelation::PossibleCause,
    cause: "ranks waited in a collective that another rank never joined: it skipped the call, ran out of \
            data first, or was stuck",
    hint: "look for saving, logging or evaluation that only the main process does; start with the rank \
           that did not time out",
    special_cases: &[SpecialCase {
        patterns: &["SeqNum=1,"],
        cause: "the group's first collective timed out: a rank was still preparing its data or model, or the \
                GPUs cannot reach each other",
        hint: "`gpulaunch check --smoke` tries an all-reduce: if that hangs too, try `NCCL_P2P_DISABLE=1`; if it \
               works, raise the `timeout` of `init_process_group`",
        ..SPECIAL_CASE
    }],
    ..CAUSE
};

pub const SIGNATURES: &[&Signature] = &[
    &Signature {
        code: "port-in-use",
        heading: "Address already in use",
        patterns: &["Address already in use", "EADDRINUSE"],
        cause: "another process uses the port: a second job on this machine, or a process left over from \
                the previous job",
        hint: "choose another port with `--master-port`, or omit it so that gpulaunch finds a free port; \
               `ss -ltnp` shows which process uses the port",
        ..CAUSE
    },
    &Signature {
        code: "nccl-interface",
        heading: "Bootstrap : no socket interface found",
        patterns: &["no socket interface found", "is neither AF_INET", "no usable listening interface found"],
        cause: "NCCL found no network interface to use, most often because NCCL_SOCKET_IFNAME matches no \
                interface of this node",
        hint: "set NCCL_SOCKET_IFNAME to an interface that `ip -br addr` lists on every node, or unset it",
        ..CAUSE
    },
    &Signature {
        code: "gloo-interface",
        heading: "Unable to find address for: eth0",
        patterns: &["Unable to find address for", "Unable to find interface for"],
        cause: "gloo was given a network interface that this node does not have; GLOO_SOCKET_IFNAME takes \
                whole names, with no prefixes and no `^`",
        hint: "set GLOO_SOCKET_IFNAME to an interface that `ip -br addr` lists on every node, or unset it",
        ..CAUSE
    },
    &Signature {
        code: "locked-memory",
        heading: "Call to ibv_reg_mr failed",
        patterns: &["ibv_reg_mr & failed", "ibv_create_cq failed", "ibv_create_qp failed"],
        cause: "InfiniBand could not lock memory, most often because of the limit on locked memory",
        hint: "run `ulimit -l unlimited`; in Docker, use `--ulimit memlock=-1`",
        ..CAUSE
    },
    &Signature {
        code: "peer-access",
        heading: "Cuda failure 217 'peer access is not supported between these two devices'",
        patterns: &["peer access is not supported between", "cudaErrorPeerAccessUnsupported"],
        cause: "one GPU tried to access another GPU's memory directly, which this machine does not allow",
        hint: "try `NCCL_P2P_DISABLE=1`, and switch off any custom all-reduce; `nvidia-smi topo -p2p r` shows \
               which pairs of GPUs support direct access",
        ..CAUSE
    },
    &COLLECTIVE_MISMATCH,
    &NCCL_ERROR,
    &COLLECTIVE_TIMEOUT,
    &Signature {
        code: "rendezvous",
        heading: "The client socket has timed out, or RendezvousTimeoutError",
        patterns: &[
            "RendezvousTimeoutError",
            "client socket has timed out",
            "client socket has failed to connect to any",
            "waiting for clients & Timed out after",
            "Timed out initializing process group in store based barrier",
            "connect() timed out",
            "=Socket Timeout",
            "Timeout waiting for key",
            "DistStoreError: Wait timeout",
            "wait timeout after & keys:",
            "Gloo connectFullMesh failed & Connection refused",
            "Gloo connectFullMesh failed & timed out",
            "DistNetworkError & Name or service not known",
        ],
        role: ErrorRole::Timeout,
        cause: "not all ranks joined the rendezvous: a node never started, two nodes use the same node \
                rank, or the first node's address cannot be reached",
        hint: "check that the launcher runs on every node (`srun`) with the same `--nnodes` and the same \
               endpoint, and that every node can resolve and reach that endpoint",
        special_cases: &[
            SpecialCase {
                patterns: &["connectFullMesh & [127.", "connectFullMesh & [::1]"],
                cause: "gloo tried to reach another rank at a loopback address: that node's host name resolves \
                        to loopback, which works only on one node",
                hint: "set GLOO_SOCKET_IFNAME to the interface that links the nodes, or correct the host name's \
                       line in /etc/hosts",
                ..SPECIAL_CASE
            },
            SpecialCase {
                patterns: &["Name or service not known"],
                cause: "this node cannot resolve the name of the first node",
                hint: "check MASTER_ADDR or the endpoint for a mistake, or give an IP address",
                ..SPECIAL_CASE
            },
            SpecialCase {
                patterns: &["waiting for clients", "store based barrier"],
                cause: "fewer ranks joined than the world size requires: the others never started, had already \
                        failed, or use another address",
                hint: "check that the launcher runs on every node (`srun`), and that the world size equals the \
                       number of processes that start",
                ..SPECIAL_CASE
            },
            SpecialCase {
                patterns: &["keys: /default_pg/0//cpu//"],
                cause: "a rank did not call `init_process_group` in time; the last number of the key in the error \
                        is the first such rank",
                hint: "read that rank's log; if it has none, check that the launcher runs on its node",
                ..SPECIAL_CASE
            },
            SpecialCase {
                patterns: &["client socket has"],
                cause: "this process could not connect to the first node: nothing listens at that address, or it \
                        cannot be reached from here",
                hint: "check that node rank 0 was started and is still running, that the address in the error is \
                       that node's, and that no firewall blocks the port",
                ..SPECIAL_CASE
            },
        ],
        ..CAUSE
    },
    &Signature {
        code: "infiniband",
        heading: "NET/IB : Got completion from peer with error 12",
        patterns: &["Got completion & NET/IB", "ibv_modify_qp failed"],
        role: ErrorRole::ConnectionLost,
        cause: "a transfer over InfiniBand or RoCE failed: a link is down or misconfigured, or the other \
                rank ended",
        hint: "read the log of the node that the error names, and run `ibstat` on both nodes; check \
               NCCL_IB_HCA and NCCL_IB_GID_INDEX; try `NCCL_IB_DISABLE=1` to run without InfiniBand",
        ..CAUSE
    },
    &Signature {
        code: "peer-lost",
        heading: "Connection reset by peer, Connection closed by peer, or ncclRemoteError",
        patterns: &[
            "Connection closed by peer",
            "Connection closed by remote peer",
            "RuntimeError & Connection reset by peer",
            "Connection reset by peer & gloo",
            "Connection reset by peer & NCCL",
            "Broken pipe & RuntimeError",
            "Broken pipe & NCCL",
            "ncclRemoteError",
            "remote process exited or there was a network error",
            "NCCL communicator was aborted",
            "Connection was likely closed",
            "failed to recv, got 0 bytes",
            "DistNetworkError",
            "RendezvousConnectionError",
            "RendezvousClosedError",
            "Gloo connectFullMesh failed",
            "dump signal from another rank",
            "Received a dump signal",
            "ConnectionResetError: [Errno",
        ],
        role: ErrorRole::ConnectionLost,
        explained_by: &["infiniband"],
        cause: "the process at the other end closed the connection; between ranks, that is the consequence \
                of a failure in another rank",
        hint: "read the logs of the other ranks and nodes; if none shows an error, a rank was killed or the \
               network failed",
        clues: &[NCCL_WARNING],
        special_cases: KNOWN_NCCL_REASONS,
        ..CAUSE
    },
    &Signature {
        code: "nccl-network",
        heading: "ncclSystemError or ncclInternalError",
        patterns: &[
            "ncclSystemError",
            "NCCL error & unhandled system error",
            "ncclInternalError",
            "NCCL error & internal error",
        ],
        role: ErrorRole::ConnectionLost,
        explained_by: &[
            "infiniband",
            "shared-memory",
            "locked-memory",
            "nccl-interface",
            "open-files",
            "cuda-oom",
            "gpu-fault",
            "driver-mismatch",
            "nvml-lost-gpu",
            "nvml-unavailable",
            "nvls-failed",
            "mnnvl-failed",
        ],
        cause: "NCCL could not reach another rank: it chose the wrong network interface, a firewall blocks \
                the connection, /dev/shm is too small, or that rank ended",
        hint: "run again with `NCCL_DEBUG=WARN`: the first `NCCL WARN` line gives the reason; set \
               NCCL_SOCKET_IFNAME to the network that all nodes share",
        clues: &[NCCL_WARNING],
        special_cases: NCCL_REASONS,
        ..CAUSE
    },
    &STORE_GONE,
    &LEFT_EARLY,
    &Signature {
        code: "extension-lock",
        heading: "The job hangs after \"Using ~/.cache/torch_extensions as PyTorch extensions root...\"",
        patterns: &["as PyTorch extensions root", "file_baton.py & in wait"],
        role: ErrorRole::Stall,
        in_warnings: true,
        cause: "the job hung while loading a C++ extension, probably on a build lock that a killed \
                job left behind",
        hint: "delete that torch_extensions folder, or set TORCH_EXTENSIONS_DIR to a new folder on a local disk",
        ..CAUSE
    },
    &Signature {
        code: "unresolved-host",
        heading: "The IPv6 network addresses of (node1, 29500) cannot be retrieved (gai error: -2)",
        patterns: &["cannot be retrieved (gai error"],
        role: ErrorRole::Stall,
        in_warnings: true,
        cause: "the job hung while torch kept looking up the first node's name, which this node \
                cannot resolve",
        hint: "add the name in the warning to /etc/hosts, or give an IP address as `--master-addr`; \
               torchrun's c10d rendezvous needs `--local-addr` too",
        ..CAUSE
    },
    &HANG,
    &WORKER_FAILED,
];
