"""Faults that strike a job's process part of the way through writing one of its files."""

import os
import resource
import signal
from pathlib import Path

from autotune.report import measurements
from autotune.runtime import table

WRITERS = {"table.json": table, "measurements.json": measurements}


def _before_writing(name, prepare):
    write = WRITERS[name].write_atomically

    def prepare_and_write(path, data):
        prepare(data)
        write(path, data)

    WRITERS[name].write_atomically = prepare_and_write


def fill_disk_while_writing(name):
    """The kernel takes half of the bytes and refuses the rest, then and from then on."""
    _before_writing(name, lambda data: resource.setrlimit(resource.RLIMIT_FSIZE, (len(data) // 2,) * 2))


def kill_while_writing(name, share):
    """SIGKILL comes when this share of the bytes is in whichever file the writer opens."""
    plain_open = Path.open

    def open_to_be_torn(path, mode="r", *rest, **keywords):
        file = plain_open(path, mode, *rest, **keywords)

        def write(data):
            os.write(file.fileno(), data[: int(share * len(data))])
            os.kill(os.getpid(), signal.SIGKILL)

        file.write = write
        return file

    _before_writing(name, lambda data: setattr(Path, "open", open_to_be_torn))
