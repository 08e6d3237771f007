"""A `python` that starts at once, because it is forked from a server that has already made the slow imports.

Importing torch, transformers and vLLM takes longer than most tests' runs. `python()` gives a command that stands in for
the interpreter. It passes its arguments, environment, files and signals to the fork, and exits as the fork does.

The fork is not that command's child. So a test of start-up, or of the processes that a run leaves, uses the real one.
"""

import atexit
import contextlib
import functools
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_MESSAGE_BYTES = 1 << 20
RAY_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def python():
    """The command. After CUDA has started nothing can be forked, so a machine with a GPU gets the real interpreter."""
    import torch

    return [sys.executable] if torch.cuda.is_available() else [sys.executable, "-I", "-S", __file__, _server()[0]]


def for_ray_workers():
    """The environment in which a Ray job starts its workers with `python()`."""
    return {RAY_JOB_CONFIG: json.dumps({"runtime_env": {"py_executable": " ".join(python())}})}


@functools.cache
def _server():
    """The socket's path, and what has to live as long as this process. The server ends when its input is closed."""
    folder = tempfile.TemporaryDirectory(prefix="preloaded-", dir="/tmp")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder.name}/socket")
        listener.listen()
        process = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve({listener.fileno()})"],
            cwd=os.path.join(os.path.dirname(__file__), "..", ".."),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    return f"{folder.name}/socket", folder, process


def serve(listener_fd):
    _preload()
    listener = socket.socket(fileno=listener_fd)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            message, files, _, _ = socket.recv_fds(client, _MESSAGE_BYTES, 3)
            if pid := os.fork():
                _follow(pid, client)
        _run(files, **json.loads(message))


def _preload():
    from easyr1.host_memory import importing_torch
    from easyr1.messages import quiet_libraries

    quiet_libraries()
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    with importing_torch():
        import av  # noqa: F401
        import datasets  # noqa: F401
        import peft  # noqa: F401

        import easyr1.training.run  # noqa: F401
        import tests.support.tiny_models  # noqa: F401

        with contextlib.suppress(ModuleNotFoundError):
            import vllm.entrypoints.llm
            import vllm.model_executor.models.registry

            # To read a model's class, vLLM would start another interpreter, only so as not to start CUDA in this one.
            vllm.model_executor.models.registry._run_in_subprocess = lambda function: function()


def _follow(pid, client):
    """Pass the client's signals to the fork, kill it if the client dies, and send back its exit code."""
    exited = os.pidfd_open(pid)
    while exited not in select.select([exited, client], [], [])[0]:
        os.kill(pid, int(client.recv(16) or signal.SIGKILL))
    with contextlib.suppress(OSError):
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run(files, arguments, folder, environment):
    """Become `python *arguments`."""
    os.setsid()
    for number, file in enumerate(files):
        os.dup2(file, number)
        os.close(file)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.path[1:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    try:
        _interpret(arguments)
        code = 0
    except SystemExit as request:
        code = request.code or 0
    # Exit handlers run, but the modules are not taken apart, which would take two seconds.
    threading._shutdown()
    atexit.unregister(gc.unfreeze)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _interpret(arguments):
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, vars(sys.modules["__main__"]))
        case _:
            sys.argv, sys.path[0] = arguments, os.path.dirname(arguments[0])
            runpy.run_path(arguments[0], run_name="__main__")


def _stand_in(address, *arguments):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        request = {"arguments": arguments, "folder": os.getcwd(), "environment": dict(os.environ)}
        socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2])
        for number in _FORWARDED:
            signal.signal(number, lambda number, _frame: server.send(b"%d" % number))
        code = int(server.recv(16))
    if code < 0:
        if -code in _FORWARDED:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


if __name__ == "__main__":
    _stand_in(*sys.argv[1:])
