import pytest

from autotune.cli import main


def status_of(*words):
    """Runs `autotune WORDS...` in this process."""
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, words)))
    return ended.value.code
