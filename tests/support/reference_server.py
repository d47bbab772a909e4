"""Imports torchrun and accelerate once, then runs each launch that it reads from stdin in a fork.

Importing torch takes seconds, and a fork is fast. Only the functions that detect GPUs are replaced.
torchrun and accelerate parse options, merge configs and start workers with their own code.
"""

import importlib
import json
import os
import sys
import tempfile
import traceback

import torch
import torch.distributed.run as torchrun
from accelerate.commands import launch
from accelerate.commands.config import config_args


def flags():
    """For each launcher and each spelling of a flag, a valid value, or None for a switch."""

    def sample(action):
        return None if action.nargs == 0 else next(iter(action.choices or ["1"]))

    parsers = {"torchrun": torchrun.get_args_parser(), "accelerate": launch.launch_command_parser()}
    return {
        launcher: {name: sample(action) for action in parser._actions for name in action.option_strings}
        for launcher, parser in parsers.items()
    }


def run_launcher(launcher, args, env, cwd, log, gpus):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    tempfile.tempdir = None
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    torch.cuda.is_available = torch.cuda.is_bf16_supported = lambda *_, **__: gpus > 0
    torch.cuda.device_count = lambda: gpus
    # accelerate looks for its default config when it is imported.
    launch.default_config_file = importlib.reload(config_args).default_config_file
    sys.argv = [launcher, *args]
    {"torchrun": torchrun, "accelerate": launch}[launcher].main()


def start(request):
    pid = os.fork()
    if pid == 0:
        code = 1
        try:
            run_launcher(**request)
            code = 0
        except SystemExit as exit:
            code = exit.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)
    return pid


if __name__ == "__main__":
    # The stand-ins for deepspeed and torchao are added only now, because accelerate's imports fail on them.
    sys.path.append(sys.argv[1])
    print(json.dumps(flags()), flush=True)
    for line in sys.stdin:
        pids = [start(request) for request in json.loads(line)]
        print(json.dumps([os.waitpid(pid, 0)[1] == 0 for pid in pids]), flush=True)
