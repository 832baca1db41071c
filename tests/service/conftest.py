import sys

import pytest

from service.cli import main


@pytest.fixture
def cli(monkeypatch, capsysbinary):
    """Runs the command line in this process. Returns its exit status, stdout and stderr."""
    monkeypatch.setattr("service.cli._start_quickly", lambda: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gradstitch", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *(stream.decode() for stream in capsysbinary.readouterr())

    return run
