import gc
import sys

import pytest

from service.cli import main


@pytest.fixture
def cli(monkeypatch, capsysbinary):
    """Runs the command line in this process. Returns its exit status, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gradstitch", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        gc.enable()
        return stopped.value.code, *(stream.decode() for stream in capsysbinary.readouterr())

    return run
