"""The two variables, set by the script in time and too late, against the stand-in driver."""

import pytest
from support.driver import standin

MASK, BLOCKING = "CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING"
STAGES = {
    "start": "pass",
    "loaded": "ctypes.CDLL('libcuda.so.1')",
    "initialised": "ctypes.CDLL('libcuda.so.1').cuInit(0)",
    "context": "d = ctypes.CDLL('libcuda.so.1'); d.cuInit(0); "
    "d.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)",
}


def run(box, stage, *lines, options=(), env=None):
    """The given lines start at line 3."""
    box.write("job.py", "\n".join(["import ctypes, os", STAGES[stage], *lines]))
    result = box.run(*options, "job.py", env={**standin(gpus=2), **(env or {})})
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    ("stage", "variable", "warnings"),
    [
        ("start", MASK, 0),
        ("loaded", MASK, 0),
        ("initialised", MASK, 1),
        ("start", BLOCKING, 0),
        ("initialised", BLOCKING, 0),
        ("context", BLOCKING, 1),
    ],
)
def test_each_variable_is_too_late_from_a_different_stage(box, stage, variable, warnings):
    result = run(box, stage, f"os.environ['{variable}'] = '1'", f"os.environ['{variable}'] = '2'")
    assert result.stderr.count("set-too-late") == warnings
    assert result.stderr.count(f"job.py:3 sets {variable}=1 too late") == warnings


@pytest.mark.parametrize(
    "change", [f"os.environ.update({MASK}='1')", f"os.environ.setdefault('{MASK}', '1')"]
)
def test_the_line_is_the_scripts_however_it_is_set(box, change):
    assert f"job.py:3 sets {MASK}=1" in run(box, "initialised", change, "os._exit(0)").stderr


@pytest.mark.parametrize(
    "harmless",
    [
        f"os.environ['{MASK}'] = '0,1'",
        "saved = dict(os.environ); os.environ.clear(); os.environ.update(saved)",
        f"dict(os.environ)['{MASK}'] = '1'",
    ],
)
def test_no_warning_if_the_value_is_unchanged(box, harmless):
    assert "set-too-late" not in run(box, "context", harmless).stderr


def test_the_warning_can_be_allowed(box):
    result = run(box, "context", f"os.environ['{MASK}'] = '1'", options=["--allow", "set-too-late"])
    assert "too late" not in result.stderr


def test_the_check_does_not_load_the_driver(box):
    result = run(box, "start", f"os.environ['{MASK}'] = '1'", "print(open('/proc/self/maps').read())")
    assert "libc.so" in result.stdout and "libcuda" not in result.stdout


@pytest.mark.parametrize(
    ("variable", "before", "options", "env", "expected"),
    [
        (BLOCKING, "", [], {}, "1"),
        (BLOCKING, "", [], {BLOCKING: "0"}, "0"),
        (BLOCKING, f"os.environ['{BLOCKING}'] = '0'", [], {}, "0"),
        (MASK, "", [], {}, "1"),
        (MASK, "", [], {MASK: "0,1"}, "0,1"),
        (MASK, "", ["--gpu-ids", "0"], {}, "0"),
        (MASK, "", ["--cpu"], {}, ""),
    ],
)
def test_setdefault_replaces_only_the_launchers_default(box, variable, before, options, env, expected):
    lines = [before, f"os.environ.setdefault('{variable}', '1')", f"os.system('echo =${variable}')"]
    result = run(box, "start", *lines, options=options, env=env)
    assert set(result.stdout.split()) == {f"={expected}"}
    assert "set-too-late" not in result.stderr
