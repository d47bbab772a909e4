//! Python packages and compiled extensions that are missing or do not fit together.

use super::signature::{CAUSE, EXCEPTION, SPECIAL_CASE, Signature, SpecialCase};
use crate::model::finding::Fault;

const EXTENSION_BUILD: Signature = Signature {
    code: "extension-build",
    heading: "Error building extension 'fused_adam'",
    patterns: &[
        "Error building extension",
        "Error compiling objects for extension",
        "ninja: build stopped",
        "Command '['ninja', '-v'",
        "Ninja build failed",
        "Ninja is required to load",
        "Unable to JIT load the",
        "CUDA_HOME does not exist",
        "CUDA_HOME environment variable is not set",
        "bin/nvcc' & No such file",
        "torch_extensions/ & .so: cannot open shared object file",
        "Failed to find C compiler",
        "Command '[ & -shared & non-zero exit status @ triton/",
        "CppCompileError",
    ],
    clues: &[
        "cannot find -l",
        "fatal error:",
        "nvcc fatal",
        "error: #error",
        "): error:",
        "nvcc: not found",
        "++: error:",
    ],
    cause: "an extension that is compiled at run time could not be built",
    hint: "read the compiler's first error in the log; the node needs ninja, a C++ compiler and a CUDA toolkit \
           of the version in `torch.version.cuda`",
    special_cases: &[
        SpecialCase {
            patterns: &["cannot find -lcu", "fatal error: cu & No such file"],
            cause: "an extension could not be built, because CUDA's development libraries or headers are missing",
            hint: "install or `module load` the whole CUDA toolkit of the version in `torch.version.cuda`; set \
                   CUDA_HOME to it, and add its library folder to LIBRARY_PATH",
            ..SPECIAL_CASE
        },
        SpecialCase {
            patterns: &[
                "CUDA_HOME does not exist",
                "CUDA_HOME environment",
                "nvcc: not found",
                "bin/nvcc' & No such file",
            ],
            cause: "an extension could not be built, because no CUDA toolkit (nvcc) was found; torch's wheels \
                    contain none",
            hint: "install or `module load` the CUDA toolkit of the version in `torch.version.cuda`, and set \
                   CUDA_HOME to it",
            ..SPECIAL_CASE
        },
        SpecialCase {
            patterns: &["Unsupported gpu architecture"],
            cause: "an extension could not be built, because this CUDA toolkit does not support the GPU",
            hint: "set CUDA_HOME to the toolkit of the version in `torch.version.cuda`; `nvcc --version` shows \
                   which toolkit is used now",
            ..SPECIAL_CASE
        },
        SpecialCase {
            patterns: &[
                "unsupported GNU version",
                "too old version of GCC",
                "unrecognized command line option & -std=",
            ],
            cause: "an extension could not be built, because CUDA or torch does not support this version of GCC",
            hint: "install or `module load` the GCC version that the compiler's error asks for, and set CC and \
                   CXX to it",
            ..SPECIAL_CASE
        },
        SpecialCase {
            patterns: &["Python.h: No such file"],
            cause: "an extension could not be built, because Python's headers are missing",
            hint: "install the development package of this Python, such as `python3-dev`, or use a Python from \
                   conda or uv",
            ..SPECIAL_CASE
        },
        SpecialCase {
            patterns: &["Ninja is required"],
            cause: "an extension could not be built, because `ninja` is not on PATH",
            hint: "run `pip install ninja`, and activate the environment so that its `bin` folder is on PATH",
            ..SPECIAL_CASE
        },
    ],
    ..CAUSE
};

const LIBRARY_MISMATCH: Signature = Signature {
    code: "library-mismatch",
    heading: "undefined symbol: __nvJitLinkComplete_12_4, and other libraries that do not load",
    patterns: &[
        "undefined symbol: __nvJitLink",
        "undefined symbol: nccl",
        "undefined symbol: cu",
        "undefined symbol: & libcu",
        "undefined symbol: _Z & 3c10",
        "undefined symbol: _Z & 2at",
        "undefined symbol: _Z & 5torch",
        "undefined symbol: _Z & 6caffe2",
        "ImportError: & undefined symbol:",
        "OSError: & undefined symbol:",
        "operator torchvision::nms does not exist",
        "were compiled with different CUDA",
        "ImportError: libcu",
        "OSError: libcu",
        "ImportError: libnccl",
        "ImportError: libtorch",
        "ImportError: libc10",
        "Could not load library libcudnn",
        "cuDNN version incompatibility",
        "does not match the version torch was compiled with",
        "mismatches the version that was used to compile",
    ],
    fault: Some(Fault::Job),
    cause: "a CUDA library or an extension is missing, or its version differs from the one that torch was built with",
    hint: "try with LD_LIBRARY_PATH unset, so that torch loads its own libraries; rebuild extensions \
           against the installed torch",
    special_cases: &[
        SpecialCase {
            patterns: &[
                "undefined symbol: _Z & 3c10",
                "undefined symbol: _Z & 2at",
                "undefined symbol: _Z & 5torch",
                "undefined symbol: _Z & 6caffe2",
                "torchvision::nms",
                "were compiled with different CUDA",
                "ImportError: libtorch_cuda_",
            ],
            cause: "a compiled extension was built for another version of torch than the installed one",
            hint: "install the build of that package that matches this torch, or rebuild it: `pip install \
                   --force-reinstall --no-deps --no-cache-dir --no-build-isolation PACKAGE`",
            ..SPECIAL_CASE
        },
        SpecialCase {
            patterns: &["the version torch was compiled with", "the version that was used to compile"],
            cause: "an extension must be compiled, and the CUDA toolkit has another version than the one that \
                    torch was built with",
            hint: "set CUDA_HOME to a toolkit of the version in `torch.version.cuda`, or install a torch that \
                   was built for this toolkit",
            ..SPECIAL_CASE
        },
    ],
    ..CAUSE
};

pub const SIGNATURES: &[&Signature] = &[
    &EXTENSION_BUILD,
    &LIBRARY_MISMATCH,
    &Signature {
        code: "extension-not-loaded",
        heading: "'_OpNamespace' object has no attribute, or Couldn't load custom C++ ops",
        patterns: &[
            "'_OpNamespace' & object has no attribute",
            "Tried to instantiate class & does not exist",
            "Couldn't load custom C++ ops",
            "No such operator & ::",
            // The extensions of PyTorch Geometric
            "'NoneType' object has no attribute 'origin' @ /torch_",
            "operator & :: & does not exist @ torch/_library/",
        ],
        clues: &["Failed to import from", "Failed to load image Python extension"],
        cause: "a package's compiled extension was not loaded, so its operators are missing: it was built for \
                another torch or another kind of GPU, or not built at all",
        hint: "check the spelling of the operator; then install the build of that package that matches this torch, or \
               rebuild it",
        ..EXCEPTION
    },
    &Signature {
        code: "system-library",
        heading: "version `GLIBCXX_3.4.29' not found, or cannot open shared object file",
        patterns: &[
            "version `GLIBC & not found",
            "version `CXXABI & not found",
            "ImportError: & cannot open shared object file",
            "OSError: & cannot open shared object file",
        ],
        cause: "a package needs a shared library that this node or container does not have",
        hint: "install the library that the error names, or add its folder to LD_LIBRARY_PATH",
        special_cases: &[
            SpecialCase {
                patterns: &["version `GLIBCXX", "version `CXXABI"],
                cause: "a package needs a newer C++ library (libstdc++) than the one that was loaded",
                hint: "`module load` a newer GCC; under conda, install `libstdcxx-ng` and put \
                       `$CONDA_PREFIX/lib` first in LD_LIBRARY_PATH",
                ..SPECIAL_CASE
            },
            SpecialCase {
                patterns: &["version `GLIBC_"],
                cause: "a package was built for a newer Linux (glibc) than this node has",
                hint: "build that package on this node, install an older build of it, or run in a container",
                ..SPECIAL_CASE
            },
        ],
        ..EXCEPTION
    },
    &Signature {
        code: "numpy-version",
        heading: "numpy.dtype size changed, or Numpy is not available",
        patterns: &[
            "numpy.dtype size changed",
            "numpy.ndarray size changed",
            "numpy.core.multiarray failed to import",
            "Numpy is not available",
            "was removed in the NumPy",
        ],
        cause: "a package was built or written for another version of NumPy than the installed one",
        hint: "upgrade the package in the traceback, or run `pip install 'numpy<2'`",
        ..EXCEPTION
    },
    &Signature {
        code: "mkl-threading",
        heading: "MKL_THREADING_LAYER=INTEL is incompatible with libgomp.so.1 library",
        patterns: &["MKL_THREADING_LAYER=INTEL is incompatible"],
        cause: "conda's NumPy and torch use different OpenMP libraries",
        hint: "run `export MKL_THREADING_LAYER=GNU`",
        ..CAUSE
    },
    &Signature {
        code: "package-requirement",
        heading: "Using the `Trainer` with `PyTorch` requires `accelerate>=0.26.0`",
        patterns: &[
            "ImportError: & requires",
            "ImportError: & is required",
            "ImportError: & pip install",
            "ImportError: & not installed",
            "FlashAttention2 has been toggled on",
            "does not recognize this architecture",
            "we now require users to upgrade torch",
            "PackageNotFoundError",
            "DistributionNotFound",
        ],
        cause: "a package that the job needs is missing or has the wrong version",
        hint: "install the version that the error asks for, in the environment that the job uses",
        ..EXCEPTION
    },
    &Signature {
        code: "missing-module",
        heading: "ModuleNotFoundError: No module named 'name'",
        patterns: &["No module named"],
        cause: "the job's Python cannot find that module: it is not installed there, or its folder is not on \
                Python's path",
        hint: "activate the right environment in the job's script, and install the package in it; for your own \
               code, start in the project's folder or set PYTHONPATH",
        special_cases: &[SpecialCase {
            patterns: &[
                "named 'torch.",
                "named 'torchvision.",
                "named 'transformers.",
                "named 'accelerate.",
                "named 'deepspeed.",
                "named 'diffusers.",
                "named 'huggingface_hub.",
                "named 'pytorch_lightning.",
                "named 'vllm.",
                "named 'numpy.",
            ],
            cause: "the package is installed, but its version does not have that module: it is older or newer \
                    than the code expects",
            hint: "compare `pip show PACKAGE` with the version that the importing code requires",
            ..SPECIAL_CASE
        }],
        ..EXCEPTION
    },
    &Signature {
        code: "missing-name",
        heading: "ImportError: cannot import name 'name' from 'package'",
        patterns: &[
            "cannot import name",
            "AttributeError: module ' & has no attribute",
            "AttributeError: partially initialized module",
        ],
        cause: "the installed version of that module does not have this name: it is older or newer than the \
                code expects",
        hint: "compare `pip show PACKAGE` with the version that the code requires; a file of your own with the \
               package's name has the same effect",
        special_cases: &[SpecialCase {
            patterns: &["partially initialized module"],
            cause: "a module was used before its import had finished: two modules import each other, or an \
                    earlier import of it failed",
            hint: "follow the imports in the traceback; rename any file of your own that has the name of an \
                   installed package",
            ..SPECIAL_CASE
        }],
        ..EXCEPTION
    },
    &Signature {
        code: "unknown-keyword",
        heading: "TypeError: __init__() got an unexpected keyword argument",
        patterns: &["got an unexpected keyword argument"],
        cause: "the caller passes an argument that the function does not take",
        hint: "if the function is your own, add the argument; if it belongs to a library, install the version \
               that the calling code was written for",
        ..EXCEPTION
    },
];
