"""Starts the tests' Python processes by forking one that has already done the imports.

Importing Pilothouse takes over a second, and the tests start about a thousand processes. Once installed,
this serves `python -m pilothouse ...` and `python script.py ...`, whoever starts them through `subprocess`
or asyncio. The result is an ordinary child, with its own environment, folder and streams, to signal and to
wait for. Any other command line, such as one with `-c` or `-X importtime`, gets a new interpreter. So does
everything in a test marked `cold_start`, or with `pytest --cold-start`.

This file is both halves: `ForkServers` runs in pytest, and `main` is the server.
"""

import atexit
import ctypes
import gc
import importlib
import inspect
import os
import pickle
import pkgutil
import runpy
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

_PACKAGES = ("pilothouse", "pilothouse_session", "pilothouse_runner", "pilothouse_judge", "pilothouse_tools")
# Imported late by the packages above or by their libraries.
_LIBRARIES = (
    *("sqlalchemy.dialects.sqlite", "sqlalchemy.dialects.postgresql", "httpcore", "anyio._backends._asyncio"),
    *(
        "numpy",
        "scipy.optimize",
        "scipy.special",
        "onnx",
        "tokenizers",
        "jsonschema_rs",
        "nats",
        "mcp.server",
    ),
)
# Each starts a thread or reads the environment on import. A fork imports them, and their importers, itself.
_NOT_PRELOADED = ("onnxruntime", "huggingface_hub", "matplotlib", "torch", "transformers")
# Variables that are read only as a process starts, so that a fork cannot take other values.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "LD_", "GRPC_")
_ABOUT_BYTECODE = ("PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE")
_PR_SET_CHILD_SUBREAPER = 36
_MAX_REQUEST_BYTES = 128 * 1024

_execute_child = subprocess.Popen._execute_child


class ForkServers:
    """One server for each set of start-up variables, started on first use."""

    def __init__(self):
        self.enabled = True
        self._usual_variables = _start_up_variables(os.environ)
        self._servers = {}
        self._lock = threading.Lock()

    @contextmanager
    def installed(self):
        def execute_child(popen, *arguments):
            options = inspect.signature(_execute_child).bind(popen, *arguments).arguments
            if not (self.enabled and self._fork(popen, options)):
                _execute_child(popen, *arguments)

        # Only Linux lets a process adopt another's child.
        if sys.platform == "linux":
            subprocess.Popen._execute_child = execute_child
        try:
            yield self
        finally:
            subprocess.Popen._execute_child = _execute_child
            for server in self._servers.values():
                server.close()

    def _fork(self, popen, options):
        """Does the work of `Popen._execute_child`. False means that this command needs a new interpreter."""
        if not _is_forkable(options):
            return False
        given = os.environ if options["env"] is None else options["env"]
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        variables = _start_up_variables(environment)
        folder = os.path.abspath(options["cwd"] or ".")  # noqa: PTH100
        arguments = [os.fsdecode(argument) for argument in options["args"][1:]]
        request = pickle.dumps((arguments, environment, folder, options["start_new_session"]))
        if not (variables <= self._usual_variables and os.access(folder, os.X_OK)):
            return False
        if len(request) > _MAX_REQUEST_BYTES:
            return False
        ends = [
            options[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        ]
        streams = [number if end == -1 else end for number, end in enumerate((ends[0], ends[3], ends[5]))]
        with self._lock:
            if variables not in self._servers:
                self._servers[variables] = _Server(variables)
            popen.pid = self._servers[variables].fork(request, streams)
        popen._child_created = True
        popen._close_pipe_fds(*ends)
        return True


def _start_up_variables(environment):
    return frozenset(
        (name, value)
        for name, value in environment.items()
        if name.startswith(_READ_AT_START) and name not in _ABOUT_BYTECODE
    )


def _is_forkable(options):
    if any(options[name] for name in ("shell", "executable", "preexec_fn", "pass_fds", "uid", "gid")):
        return False
    if options["process_group"] != -1 or options["umask"] != -1:
        return False
    match [str(word) for word in options["args"]]:
        case [sys.executable, "-m", "pilothouse", *_]:
            return True
        case [sys.executable, script, *_]:
            return script.endswith(".py")
    return False


class _Server:
    def __init__(self, variables):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # Its streams are pipes, so that Python never tries to seek in the ones that replace them.
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=dict(variables),
            )
        self._receive()

    def fork(self, request, streams):
        """The server forks twice. As a subreaper, this process inherits the orphan, and can wait for it."""
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            socket.send_fds(self._socket, [request], streams)
            return int(self._receive())
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    def _receive(self):
        if reply := self._socket.recv(64):
            return reply
        raise RuntimeError(f"the fork server ended:\n{self._process.stderr.read().decode()}")

    def close(self):
        self._socket.close()
        self._process.kill()
        self._process.communicate()


def main():
    exit_codes = []
    # The first to be registered runs last.
    atexit.register(_exit_without_teardown, exit_codes)
    with socket.socket(fileno=int(sys.argv[1])) as connection:
        _preload()
        connection.send(b"ready")
        arguments = _serve(connection)
    try:
        _run(arguments)
        exit_codes.append(0)
    except SystemExit as ending:
        if isinstance(ending.code, int):
            exit_codes.append(ending.code)
        raise


def _run(arguments):
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, os.getcwd())  # noqa: PTH109
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.realpath(arguments[0])))  # noqa: PTH120
        runpy.run_path(arguments[0], run_name="__main__")


def _exit_without_teardown(exit_codes):
    """Threads and exit handlers have finished. Freeing every module would add half to a short command."""
    # Output that cannot be flushed is left to the interpreter, which reports it.
    with suppress(OSError, ValueError):
        for code in exit_codes:
            # What was left open still gets to warn.
            gc.collect()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)


def _preload():
    gc.disable()
    sys.modules.update(dict.fromkeys(_NOT_PRELOADED))
    for name in _PACKAGES:
        _import_all(importlib.import_module(name))
    for name in _LIBRARIES:
        importlib.import_module(name)
    for name in _NOT_PRELOADED:
        del sys.modules[name]
    # A collection in a fork would otherwise touch, and so copy, every page.
    gc.freeze()
    gc.enable()


def _import_all(package):
    for _, name, is_package in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        # An adapter imports its framework, which no process has until it hosts such an agent.
        is_adapter = is_package and package.__name__ == "pilothouse._hosted"
        if not (is_adapter or name.endswith(("__main__", "_pytest_plugin"))):
            with suppress(ImportError):
                module = importlib.import_module(name)
                if is_package:
                    _import_all(module)


def _serve(connection):
    """Returns only in a fork, with the arguments of its command."""
    while True:
        request, streams, _, _ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, 3)
        if not request:
            sys.exit()
        read_pid, write_pid = os.pipe()
        if not (middle := os.fork()):
            if os.fork():
                os._exit(0)
            arguments = _take_over(streams, *pickle.loads(request))
            os.write(write_pid, b"%d" % os.getpid())
            os.close(read_pid)
            os.close(write_pid)
            return arguments
        for descriptor in (write_pid, *streams):
            os.close(descriptor)
        os.waitpid(middle, 0)
        connection.send(os.read(read_pid, 64))
        os.close(read_pid)


def _take_over(streams, arguments, environment, folder, new_session):
    if new_session:
        os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdout.reconfigure(line_buffering=sys.stdout.isatty())
    return arguments


if __name__ == "__main__":
    main()
