"""The errors that users see. The command prints each as one message and exits 2."""


class AutotuneError(Exception):
    """The base of every error whose message is meant for the user."""


class InputError(AutotuneError, ValueError):
    """A workload, table, epilogue or operand that cannot be used."""


class RefusedError(InputError):
    """A config that cannot run: names the rule and gives its numbers."""

    def __init__(self, rule: str, reason: str) -> None:
        super().__init__(rule, reason)
        self.rule, self.reason = rule, reason

    def __str__(self) -> str:
        return f"refused by rule '{self.rule}': {self.reason}"


class BuildError(AutotuneError):
    """The compiler failed, or gave a kernel that serialises its MMAs."""


class GpuError(AutotuneError, RuntimeError):
    """There is no usable GPU, or the driver reported a fault."""
