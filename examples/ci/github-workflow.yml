# Copy this to .github/workflows/ of a training repository, with a gpulaunch wheel in its wheels/.
name: gpulaunch
on: [push, pull_request]

jobs:
  # Any runner works: this checks the config and the command for a machine with 8 GPUs.
  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install wheels/gpulaunch-*.whl
      - run: gpulaunch check --strict --format github --assume-gpus 8 --config_file configs/multi_gpu.yaml -- python train.py

  # On a runner with GPUs: each GPU must compute correctly, and an all-reduce must pass if Python has torch.
  # Replace `gpu` with the label that you gave that runner.
  smoke:
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v4
      - run: pip install wheels/gpulaunch-*.whl
      - run: gpulaunch check --smoke --format github
