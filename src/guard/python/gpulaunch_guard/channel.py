"""The guard's connections to the launcher. `src/guard/protocol.rs` describes the messages."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import atexit
import faulthandler
import os

from . import stacks
from .encoding import json_line
from .errors import ignore_errors, print_if_verbose
from .settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

# For each request, the function that returns the body of the reply. It runs on the guard's thread.
HANDLERS: dict[str, Callable[[], object]] = {
    "stacks": stacks.read_stacks,
}

CONNECT_TIMEOUT_SECONDS = 5
STOP_TIMEOUT_SECONDS = 1

# This reference keeps the socket open in a forked child, which may have reused the descriptor's number.
server: Server | None = None


def connect(settings: Settings, first_message: object) -> _socket.socket:
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.settimeout(CONNECT_TIMEOUT_SECONDS)
        connection.connect("\0" + settings.socket)
        connection.sendall(json_line(first_message), _socket.MSG_NOSIGNAL)
    except OSError:
        connection.close()
        raise
    return connection


def send_event(settings: Settings, event: object) -> None:
    """Sends one message on a new connection. Any thread or forked child can call this."""
    connection = connect(settings, event)
    try:
        # Wait until the launcher has handled it and closed the connection, so that an exit cannot lose it.
        connection.recv(1)
    finally:
        connection.close()


def start_server(settings: Settings) -> None:
    global server
    server = Server(connect(settings, {"rank": settings.rank}))
    server.start()


def register_forced_stack() -> None:
    """Makes SIGURG write the main thread's stack to the launcher.

    That works without the GIL, but it can crash the process. The launcher sends it only just before a kill.
    """
    if server:
        faulthandler.register(_signal.SIGURG, server.descriptor, all_threads=False)


class Server:
    """A thread that sleeps until the launcher sends a request, and then replies."""

    def __init__(self, connection: _socket.socket) -> None:
        connection.settimeout(None)
        self.connection = connection
        self.descriptor = connection.fileno()
        self.inode = os.fstat(self.descriptor).st_ino
        self.pid = os.getpid()
        # Locked until the thread ends.
        self.running = _thread.allocate_lock()

    def start(self) -> None:
        self.running.acquire()
        # The thread inherits this mask, so every signal still goes to one of the script's threads.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            # Unlike a `threading.Thread`, it does not appear in the script's list of threads.
            _thread.start_new_thread(self.run, ())
            atexit.register(self.stop)
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def stop(self) -> None:
        """Ends the thread. A thread that wakes while Python shuts down can abort the process."""
        try:
            if self.owns_descriptor():
                self.connection.shutdown(_socket.SHUT_RDWR)
                self.running.acquire(timeout=STOP_TIMEOUT_SECONDS)
        except BaseException as error:  # Includes a SystemExit from one of the script's signal handlers.
            print_if_verbose(error)
        self.connection.detach()

    def owns_descriptor(self) -> bool:
        """False in a forked child, and if the script closed the descriptor and reused its number."""
        return os.getpid() == self.pid and os.fstat(self.descriptor).st_ino == self.inode

    def run(self) -> None:
        try:
            self.serve()
        except BaseException as error:
            print_if_verbose(error)
        self.running.release()

    def serve(self) -> None:
        unfinished = b""
        while self.owns_descriptor() and (received := self.connection.recv(4096)):
            *lines, unfinished = (unfinished + received).split(b"\n")
            # Requests queue up while native code holds the GIL. Only the newest of each kind is still wanted.
            newest = {request: int(serial) for serial, request in (line.decode().split() for line in lines)}
            for request, serial in newest.items():
                with ignore_errors():
                    self.reply(serial, HANDLERS[request]())

    def reply(self, serial: int, body: object) -> None:
        line = json_line({"serial": serial, "body": body})
        if self.owns_descriptor():
            self.connection.sendall(line, _socket.MSG_NOSIGNAL)
