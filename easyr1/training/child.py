"""Calling a function in a new process, for a run that is followed by another.

An engine may start only once in a process, and nothing frees a GPU as surely as an exit.
"""

import logging
import os
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from easyr1.messages import UserError, speak_on_console
from easyr1.supervisor.child import TrainerConnection
from easyr1.supervisor.process import SupervisedProcess
from easyr1.training.interrupts import Interrupts

_EXIT_SECONDS = 60  # for the libraries' own clean-up


def call_in_child(function: Callable[..., str], *arguments: Any) -> str:
    """The function's result, or its `UserError`. A signal to this process is passed on, and the child dies with it."""
    with Interrupts() as interrupts, closing(SupervisedProcess(__name__, stdout=None)) as child:
        try:
            pid = child.receive()["pid"]
            interrupts.forward_to(lambda number: _signal(pid, number))
            child.send((function, arguments))
            result = child.receive()
        except ConnectionError:
            interrupts.check()
            raise UserError(f"The run did not finish. {child.explain_death().reason}") from None
        child.kill(grace=_EXIT_SECONDS)
        if "error" in result:
            error = UserError(result["error"])
            vars(error)["exit_code"] = result["exit_code"]
            raise error
        interrupts.check()
    return str(result["value"])


def _signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def serve(connection: TrainerConnection) -> None:
    """The child's side."""
    connection.send({"pid": os.getpid()})
    function, arguments = connection.receive()
    speak_on_console()
    logging.root.addHandler(logging.NullHandler())  # or a library's first root message makes ours print twice
    try:
        connection.send({"value": function(*arguments)})
    except UserError as error:
        text = "\n".join([str(error), *getattr(error, "__notes__", [])])
        connection.send({"error": text, "exit_code": getattr(error, "exit_code", 1)})
