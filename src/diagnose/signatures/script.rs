//! Mistakes in a script that appear only in a distributed run.

use super::signature::{CAUSE, Signature};
use crate::model::finding::Fault;

const MISTAKE: Signature = Signature { fault: Some(Fault::Job), ..CAUSE };

pub const SIGNATURES: &[&Signature] = &[
    &Signature {
        code: "local-rank-argument",
        heading: "unrecognized arguments: --local-rank=0",
        patterns: &[
            "unrecognized arguments: & --local-rank",
            "unrecognized arguments: & --local_rank",
            "not used by the HfArgumentParser & --local-rank",
            "arguments are required: --local_rank",
            "arguments are required: --local-rank",
        ],
        cause: "the script and its launcher disagree on `--local-rank`: torch.distributed.launch passes it \
                (as `--local_rank` before torch 2.0), torchrun and gpulaunch do not",
        hint: "read the LOCAL_RANK variable instead, and declare the option as optional under both spellings",
        ..MISTAKE
    },
    &Signature {
        code: "ambiguous-option",
        heading: "error: ambiguous option: --mo could match",
        patterns: &["ambiguous option: & could match"],
        cause: "an option was read as an abbreviation that matches several options; torchrun does that even \
                for the options after the script",
        hint: "write the full name of the option, or use gpulaunch, which does not parse anything after the script",
        ..MISTAKE
    },
    &Signature {
        code: "script-arguments",
        heading: "error: unrecognized arguments",
        patterns: &[
            "error: unrecognized arguments:",
            "error: the following arguments are required",
            ": error: argument -",
            "not used by the HfArgumentParser",
        ],
        cause: "the script rejected its command line",
        hint: "see the script's `--help`; put the launcher's options before the script, and the script's options after it",
        ..MISTAKE
    },
    &Signature {
        code: "not-launched",
        heading: "environment variable RANK expected, but not set",
        patterns: &[
            "expected, but not set & environment variable",
            "KeyError: 'LOCAL_RANK'",
            "KeyError: 'RANK'",
            "KeyError: 'WORLD_SIZE'",
        ],
        cause: "the script needs the rank variables, and was started without them",
        hint: "start it with `gpulaunch`, and not with `distributed_type: NO`",
        ..MISTAKE
    },
    &Signature {
        code: "no-process-group",
        heading: "Default process group has not been initialized",
        patterns: &[
            "Default process group has not been initialized",
            "Default process group is not initialized",
        ],
        cause: "the script used torch.distributed before it had joined the other ranks, or after it had left",
        hint: "call `dist.init_process_group()` first, on every rank",
        ..MISTAKE
    },
    &Signature {
        code: "unused-parameters",
        heading: "Expected to have finished reduction in the prior iteration before starting a new one",
        patterns: &["Expected to have finished reduction in the prior iteration"],
        cause: "some parameters got no gradient in the last step, and DDP is still waiting for them",
        hint: "freeze them, or pass `find_unused_parameters=True`; `TORCH_DISTRIBUTED_DEBUG=DETAIL` lists them",
        ..MISTAKE
    },
    &Signature {
        code: "marked-ready-twice",
        heading: "Expected to mark a variable ready only once",
        patterns: &["Expected to mark a variable ready only once"],
        cause: "DDP got two gradients for one parameter in a step; reentrant gradient checkpointing can cause this",
        hint: "checkpoint with `use_reentrant=False`, or pass `static_graph=True` to DDP",
        ..MISTAKE
    },
    &Signature {
        code: "mixed-devices",
        heading: "Expected all tensors to be on the same device",
        patterns: &[
            "Expected all tensors to be on the same device",
            "and weight type (torch. & should be the same",
        ],
        cause: "an operation got tensors that are on different devices",
        hint: "move the model and every input to `cuda:{LOCAL_RANK}`, and load checkpoints with \
               `map_location=\"cpu\"`",
        ..MISTAKE
    },
];
