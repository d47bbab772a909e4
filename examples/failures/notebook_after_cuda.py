"""accelerate's `notebook_launcher` fails after the notebook has used CUDA.

    python notebook_after_cuda.py accelerate    fails: its workers are forks (needs two GPUs)
    python notebook_after_cuda.py               finishes

In a notebook, the fix is to change only the import.
"""

import sys

import torch

if sys.argv[1:] == ["accelerate"]:
    from accelerate import notebook_launcher
else:
    from gpulaunch import notebook_launcher


def train(size: int) -> None:
    print(f"the sum on the GPU is {torch.ones(size, device='cuda').sum().item()}")


if torch.cuda.is_available():  # After this call, forked processes cannot use CUDA.
    notebook_launcher(train, args=(3,), num_processes=torch.cuda.device_count())
else:
    sys.exit("this example needs a GPU")
