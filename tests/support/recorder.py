"""Parts of scripts that call the guard's own handlers, as the guard's threads do for the launcher."""

# `in_thread(name)` returns the reply to one request. It runs in another thread, as in the guard.
HANDLERS = """
import concurrent.futures, json, os, sys, threading, time
import torch, torch.distributed as dist
RANK = int(os.environ["RANK"])

def handle(name):
    handlers = {
        **sys.modules["gpulaunch_guard.channel"].server.handlers,
        **sys.modules["gpulaunch_guard.reader"].HANDLERS,
    }
    return handlers[name]()

def in_thread(name):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(handle, name).result()

def until(condition):
    while not condition():
        time.sleep(0.01)
"""

# Repeats `train`, which returns its losses, until each rank has made `count` readings. The losses must
# always equal those of a last run without readings.
READ_DURING_TRAINING = """
def read_during(train, count, device):
    seen, stop = {"readings": 0, "entries": 0, "frames": 0}, threading.Event()

    def read():
        while not stop.is_set():
            handle("counters")
            dump = handle("entries") or {"buffers": {}}
            seen["entries"] += any(buffer.get("entries") for buffer in dump["buffers"].values())
            if seen["readings"] % 20 == 0:
                handle("stacks")
                seen["frames"] += any(handle("frames").values())
            seen["readings"] += 1
            time.sleep(0.0002)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        reading, runs, unfinished = pool.submit(read), [], 1
        try:
            while unfinished:
                runs.append(train())
                flag = torch.tensor(int(seen["entries"] < count and not reading.done()), device=device)
                dist.all_reduce(flag)
                unfinished = flag.item()
        finally:
            stop.set()
        reading.result()
    undisturbed = train()
    is_same = all(losses == undisturbed for losses in runs)
    print(json.dumps({**seen, "runs": len(runs), "is_same": is_same, "losses": undisturbed}), flush=True)
"""


def assert_unharmed(reports, count):
    """Checks what `read_during` printed on two ranks."""
    assert len(reports) == 2
    for report in reports:
        assert report["is_same"] and report["losses"][-1] < report["losses"][0]
        assert report["entries"] >= count and report["frames"] > 0
