"""Several launchers on loopback, with workers that run the code that the test gives them."""

import contextlib
import json
import socket
import threading

from support.driver import standin
from support.sandbox import wait_until

# Writes its variables to `up.RANK.ATTEMPT`, records the signals named in CATCH, and runs the code in
# `do.RANK.ATTEMPT` or `do.all` as soon as one of these files exists.
WORKER = """
    import json, os, pathlib, signal, sys, time

    name = f"{os.environ['RANK']}.{os.environ['TORCHELASTIC_RESTART_COUNT']}"

    def record(number, _frame):
        with open(f"signals.{name}", "a") as file:
            print(signal.Signals(number).name, file=file)

    for caught in os.environ.get("CATCH", "").split():
        signal.signal(signal.Signals[caught], record)
    pathlib.Path(f"new.{name}").write_text(json.dumps(dict(os.environ)))
    os.rename(f"new.{name}", f"up.{name}")
    # In this order, code for this worker is always found if it was written before `do.all`.
    while not (files := [file for file in ("do.all", f"do.{name}") if os.path.exists(file)]):
        time.sleep(0.02)
    exec(pathlib.Path(files[-1]).read_text())
"""


class Node:
    def __init__(self, process, log):
        self.process = process
        self.log = log

    @property
    def output(self):
        return self.log.read_text()

    def wait_for_output(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None, repr(text))
        assert text in self.output

    def exit(self):
        return self.process.wait(timeout=120)


class Job:
    def __init__(self, box):
        self.box = box
        self.nodes = []
        # Bound but not listening, so the kernel gives the port to no other test, and a launcher can bind it.
        self.held = socket.socket()
        self.held.bind(("127.0.0.1", 0))
        self.held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.port = self.held.getsockname()[1]
        box.write("worker.py", WORKER)

    def static(self, rank, nodes=2, port=None):
        address = ["--master-addr=127.0.0.1", f"--master-port={port or self.port}"]
        return [f"--nnodes={nodes}", f"--node-rank={rank}", *address]

    def c10d(self, nodes=2, port=None, name="job"):
        endpoint = f"--rdzv-endpoint=127.0.0.1:{port or self.port}"
        return [f"--nnodes={nodes}", "--rdzv-backend=c10d", endpoint, f"--rdzv-id={name}"]

    def start(self, *args, script="worker.py", gpus=1, driver=None, env=None):
        """Each node has GPUs of its own, unless `env` gives it the STANDIN_HOST of another node."""
        name = f"node{len(self.nodes)}"
        env = {**standin(gpus, **(driver or {})), "STANDIN_HOST": name, **(env or {})}
        log = self.box.path / f"{name}.log"
        with log.open("w") as file:
            self.nodes.append(Node(self.box.start(*args, script, env=env, stdout=file, stderr=file), log))
        return self.nodes[-1]

    def run(self, nodes, *args, **options):
        """Starts nodes with one worker each, and waits until every worker runs."""
        started = [self.start(*self.static(rank, nodes), *args, **options) for rank in range(nodes)]
        self.workers(nodes)
        return started

    def workers(self, count, attempt=0):
        """Waits until the workers run, and returns the variables of each."""
        files = [self.box.path / f"up.{rank}.{attempt}" for rank in range(count)]
        wait_until(lambda: all(file.exists() for file in files), f"{count} workers", seconds=90)
        return [json.loads(file.read_text()) for file in files]

    def has_started(self):
        return any(self.box.path.glob("up.*"))

    def execute(self, rank, code, attempt=0):
        """The worker runs this Python code, and then exits."""
        self.box.write("new-code", code).rename(self.box.path / f"do.{rank}.{attempt}")

    def finish(self):
        self.box.write("do.all", "")

    def signals(self, rank):
        file = self.box.path / f"signals.{rank}.0"
        return file.read_text().split() if file.exists() else []

    def exits(self):
        return [node.exit() for node in self.nodes]

    def close(self):
        for node in self.nodes:
            node.process.kill()
            node.process.wait()
            print(f"--- {node.log.name}\n{node.output}")
        self.held.close()


class Proxy:
    """A proxy to `port`. It can stall connections like an unplugged cable, or reset them like a firewall."""

    def __init__(self, port):
        self.target = ("127.0.0.1", port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.flowing = threading.Event()
        self.flowing.set()
        self.sockets = []
        self.carried = bytearray()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=self.listener.accept()[:1], daemon=True).start()

    def _connect(self, near):
        self.flowing.wait()
        with near, contextlib.suppress(OSError), socket.create_connection(self.target) as far:
            self.sockets += [near, far]
            back = threading.Thread(target=self._copy, args=(far, near), daemon=True)
            back.start()
            self._copy(near, far)
            back.join()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self.flowing.wait()
                self.carried += data
                sink.sendall(data)
        self.flowing.wait()
        self._shut(sink)

    @staticmethod
    def _shut(connection):
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def reset(self):
        for connection in list(self.sockets):
            self._shut(connection)

    def close(self):
        self._shut(self.listener)
        self.listener.close()
        self.reset()
        self.flowing.set()
