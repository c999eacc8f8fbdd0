"""These tests need the programs that `make proof` installs, so `make test` leaves them out."""

import subprocess

import pytest


@pytest.fixture
def spawn(tmp_path):
    """Start a program, to be killed when the test ends. Its `output()` is what it has printed."""
    started = []

    def start(command, **options):
        log = tmp_path / f"{len(started)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(command, stdout=file, stderr=file, **options)
        process.output = log.read_text
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()
        print(process.args, process.output()[-3000:], sep="\n")
