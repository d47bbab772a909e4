"""CUDA_VISIBLE_DEVICES and CUDA_LAUNCH_BLOCKING are set after the driver has read them.

torchrun variable_set_too_late.py     silently ignores both assignments
gpulaunch variable_set_too_late.py    warns about each assignment, with its line number
"""

import os

import torch

torch.cuda.is_available()  # Often hidden in an import. The driver reads the mask here.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

ones = torch.ones(1, device="cuda")  # The driver reads the other variable here.
os.environ["CUDA_LAUNCH_BLOCKING"] = "1"

print(f"every GPU was hidden, yet this tensor is on {ones.device}")
