"""How a command fails: one line for people or a problem for programs, and a status for build systems."""

import sys
from typing import NoReturn

from engine.errors import GradstitchError, Unreadable
from service.cli.terminal import note, print_json
from service.problems import to_problem

# sysexits.h: EX_SOFTWARE and EX_TEMPFAIL.
_EXIT_STATUSES = {500: 70, 503: 75, 504: 75}


def fail(error: GradstitchError | OSError, *, as_json: bool) -> NoReturn:
    if isinstance(error, OSError):
        error = Unreadable("file_error", f"{error.filename or 'Input or output'}: {error.strerror}.")
    problem = to_problem(error)
    if as_json:
        print_json(problem)
    note(f"error [{problem['code']}]: {problem['detail']}")
    sys.exit(_EXIT_STATUSES.get(problem["status"], 1))
