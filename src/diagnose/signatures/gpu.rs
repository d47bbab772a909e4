//! Errors of kernels, GPU memory, forks and the hardware.

use super::signature::{CAUSE, EXCEPTION, ErrorRole, GpuRelation, SPECIAL_CASE, Signature, SpecialCase};
use crate::model::finding::Fault;

pub const GPU_FAULT: Signature = Signature {
    code: "gpu-fault",
    heading: "uncorrectable ECC error encountered, or GPU has fallen off the bus (Xid 79)",
    patterns: &[
        "uncorrectable ECC error",
        "cudaErrorECCUncorrectable",
        "CUDA_ERROR_ECC_UNCORRECTABLE",
        "uncorrectable NVLink error",
        "over nvlink or a hardware error",
        "fallen off the bus",
        "GPU is lost",
        "GPU requires reset",
        "Unable to determine the device handle for GPU",
    ],
    fault: Some(Fault::Node),
    gpu: GpuRelation::PossibleCause,
    cause: "the GPU itself failed: its memory, a link or its connection to the bus",
    hint: "run on another node, and give its administrator the output of `nvidia-smi -q` and \
           `dmesg | grep Xid`; the GPU needs a reset or a repair",
    ..CAUSE
};

pub const DEVICE_ASSERT: Signature = Signature {
    code: "device-assert",
    heading: "CUDA error: device-side assert triggered",
    patterns: &[
        "device-side assert triggered",
        "cudaErrorAssert",
        "CUDA_ERROR_ASSERT",
        "block: [ & thread: [ & Assertion",
    ],
    fault: Some(Fault::Job),
    gpu: GpuRelation::Asynchronous,
    cause: "a kernel was given a value that it does not accept, most often an index out of range",
    hint: "check labels, token ids and other indices against the sizes that they index; run the same step on \
           the CPU to see the bad value",
    ..CAUSE
};

/// torch's allocator says "CUDA out of memory". The wording "CUDA error: out of memory" comes from another call,
/// and in these frames that is the call that creates the process's context.
pub const GPU_OCCUPIED: Signature = Signature {
    code: "gpu-occupied",
    heading: "CUDA error: out of memory, when a GPU is first used",
    patterns: &[
        "error: out of memory @ set_device",
        "error: out of memory @ _cuda_setDevice",
        "error: out of memory @ in _lazy_init",
        "error: out of memory @ mem_get_info",
        "error: out of memory @ init_process_group",
        "error: out of memory @ modules/module.py in _apply",
        "Cuda failure & out of memory @ init_process_group",
        "Failed to CUDA calloc @ init_process_group",
        "cuda runtime error (2) : @ set_device",
        "cuda runtime error (2) : @ in _lazy_init",
        "less than desired GPU memory utilization",
    ],
    cause: "other processes hold the GPU's memory: another job, a process left over from an earlier one, or \
            other ranks on the same GPU",
    hint: "`gpulaunch check` shows who uses each GPU, and `--gpu-ids free` avoids those; each rank must use \
           only `cuda:{LOCAL_RANK}`. A smaller batch is not the fix",
    ..CAUSE
};

pub const CUDA_OOM: Signature = Signature {
    code: "cuda-oom",
    heading: "CUDA out of memory",
    patterns: &[
        "CUDA out of memory",
        "HIP out of memory",
        "CUDA error: out of memory",
        "HIP error: out of memory",
        "CUDA driver error: out of memory",
        "cuda runtime error (2) :",
        "Cuda failure & out of memory",
        "[CUDA]: out of memory",
        "cudaErrorMemoryAllocation",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "Failed to CUDA calloc",
        "torch.OutOfMemoryError",
        "cuda.OutOfMemoryError",
        "cuda.memory.OutOfMemoryError",
        "OOM when allocating tensor",
        "RESOURCE_EXHAUSTED: Out of memory",
    ],
    fault: Some(Fault::Job),
    cause: "the GPU ran out of memory",
    hint: "lower the batch size or the sequence length, or use gradient checkpointing, bf16 or \
           sharding; `nvidia-smi` or `amd-smi` shows whether other processes use this GPU",
    special_cases: &[
        SpecialCase {
            patterns: &[
                "out of memory @ in restore_location",
                "out of memory @ in _deserialize",
                "out of memory @ in _cuda_deserialize",
            ],
            cause: "the GPU ran out of memory in `torch.load`, which puts each tensor on the GPU that it was \
                    saved from, for every rank",
            hint: "load the checkpoint with `map_location=\"cpu\"`",
            ..SPECIAL_CASE
        },
        SpecialCase {
            patterns: &[
                "out of memory @ modules/module.py in _apply",
                "out of memory @ in from_pretrained",
                "out of memory @ in set_module_tensor_to_device",
                "out of memory @ in _load_state_dict_into_meta_model",
            ],
            cause: "the GPU ran out of memory while the model was moved to it: the model's weights do not fit",
            hint: "load the model in bf16 or quantised, shard it with FSDP or ZeRO-3, or use a larger GPU; a \
                   smaller batch does not help",
            ..SPECIAL_CASE
        },
        SpecialCase {
            patterns: &["Failed to CUDA calloc", "Cuda failure & out of memory & NCCL"],
            cause: "the GPU had no memory left for NCCL's own buffers, which NCCL takes when a group or a kind of \
                    collective is first used",
            hint: "at the start of a job, another process holds the memory, and `gpulaunch check` shows which; \
                   later, call `torch.cuda.empty_cache()` before this collective, or lower the batch size",
            ..SPECIAL_CASE
        },
    ],
    ..CAUSE
};

pub const GARBAGE_IN_FORK: Signature = Signature {
    code: "cuda-garbage-in-fork",
    heading: "CUDA error: initialization error (Exception raised from insert_events)",
    patterns: &[
        "initialization error & insert_events",
        "initialization error & what():",
        "initialization error & ~TensorImpl",
        "initialization error & CUDA warning",
    ],
    fault: Some(Fault::Job),
    cause: "a forked child, such as a DataLoader worker, garbage-collected a CUDA object of its parent; \
            it looks random because it depends on when the collector runs",
    hint: "gpulaunch's guard prevents it; without the guard, call \
           `os.register_at_fork(after_in_child=gc.freeze)` at the start of the script",
    ..CAUSE
};

pub const CUDA_IN_FORK: Signature = Signature {
    code: "cuda-in-fork",
    heading: "Cannot re-initialize CUDA in forked subprocess, or CUDA error: initialization error",
    patterns: &[
        "Cannot re-initialize CUDA in forked subprocess",
        "CUDA error: initialization error",
        "CUDA driver error: initialization error",
        "cuda runtime error (3) :",
        "cudaErrorInitializationError",
        "CUDA has been initialized before the `notebook_launcher`",
        "Could not start distributed process. Libraries known to initialize",
        "Lightning can't create new processes if CUDA is already initialized",
    ],
    fault: Some(Fault::Job),
    cause: "a forked child, such as a DataLoader worker, used CUDA after its parent had initialised it",
    hint: "keep the dataset, its transforms and `collate_fn` on the CPU and move batches to the GPU in \
           the training loop, or start children with spawn: `multiprocessing_context=\"spawn\"`",
    clues: &["before the `notebook_launcher`"],
    special_cases: &[
        SpecialCase {
            patterns: &[
                "`notebook_launcher`",
                "Libraries known to initialize",
                "CUDA @ accelerate/launchers.py",
            ],
            cause: "the notebook had used CUDA before accelerate's `notebook_launcher` forked its kernel",
            hint: "use `from gpulaunch import notebook_launcher`, which starts new processes; or restart the \
                   kernel, and use CUDA only inside the launched function",
            ..SPECIAL_CASE
        },
        SpecialCase {
            patterns: &["Lightning can't create"],
            cause: "the process had used CUDA before Lightning forked it to start the ranks",
            hint: "use CUDA only inside the LightningModule, and restart a notebook's kernel; or run a script \
                   with `strategy=\"ddp\"`",
            ..SPECIAL_CASE
        },
    ],
    ..CAUSE
};

pub const SIGNATURES: &[&Signature] = &[
    &GPU_FAULT,
    &DEVICE_ASSERT,
    &GPU_OCCUPIED,
    &CUDA_OOM,
    &Signature {
        code: "kv-cache",
        heading: "No available memory for the cache blocks",
        patterns: &[
            "No available memory for the cache blocks",
            "tokens that can be stored in KV cache",
            "larger than the available KV cache memory",
        ],
        fault: Some(Fault::Job),
        cause: "vLLM has too little GPU memory left for its KV cache after it has loaded the model",
        hint: "lower `max_model_len`, or raise `gpu_memory_utilization` or `tensor_parallel_size`",
        ..EXCEPTION
    },
    &GARBAGE_IN_FORK,
    &CUDA_IN_FORK,
    &Signature {
        code: "illegal-access",
        heading: "CUDA error: an illegal memory access was encountered",
        patterns: &[
            "illegal memory access",
            "cudaErrorIllegalAddress",
            "CUDA_ERROR_ILLEGAL_ADDRESS",
            "error: misaligned address",
            "an illegal instruction was encountered",
            "unspecified launch failure",
        ],
        role: ErrorRole::Symptom,
        explained_by: &["gpu-fault", "device-assert"],
        gpu: GpuRelation::Asynchronous,
        cause: "a kernel crashed because of a bad index, a tensor on another GPU or a bug in an extension; \
                less often, the GPU is faulty",
        hint: "find the kernel with launch blocking, then run it under `compute-sanitizer`; if it happens on \
               only one GPU, that GPU may be faulty",
        ..CAUSE
    },
    &Signature {
        code: "cuda-library",
        heading: "CUBLAS_STATUS_EXECUTION_FAILED, CUDNN_STATUS_NOT_INITIALIZED and similar errors",
        patterns: &[
            "CUBLAS_STATUS_",
            "CUDNN_STATUS_",
            "CUSOLVER_STATUS_",
            "CUSPARSE_STATUS_",
            "CUFFT_INTERNAL_ERROR",
            "cublas runtime error",
            "cublasLt ran into an error",
            "Unable to find a valid cuDNN algorithm",
            "unable to find an engine to execute this computation",
        ],
        role: ErrorRole::Symptom,
        gpu: GpuRelation::Asynchronous,
        cause: "cuBLAS, cuDNN or a similar library failed; usually the GPU had no memory left for it, or an \
                earlier kernel had crashed",
        hint: "try a smaller batch, then launch blocking; if the very first call fails, remove other CUDA \
               versions from LD_LIBRARY_PATH",
        ..CAUSE
    },
    &Signature {
        code: "cuda-error",
        heading: "Any other CUDA error",
        patterns: &["CUDA error: ", "cuda runtime error (", "CUDA driver error: ", "Triton Error [CUDA]"],
        role: ErrorRole::Symptom,
        gpu: GpuRelation::Asynchronous,
        cause: "a CUDA call failed, and its error message gives no reason",
        hint: "find the call with launch blocking; `gpulaunch check --smoke` shows whether the GPUs work",
        ..CAUSE
    },
];
