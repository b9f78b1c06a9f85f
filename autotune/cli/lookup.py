"""`autotune lookup`."""

from autotune.cli.options import Arch, Json, ProblemText, Tables, load_tables, print_json, problem_from
from autotune.errors import GpuError


def lookup(problem: ProblemText, arch: Arch = None, tables: Tables = None, json: Json = False) -> None:
    """Show the config that a call would run, and why."""
    import autotune

    load_tables(tables)
    try:
        choice = autotune.lookup(problem_from(problem), arch=arch)
    except GpuError as error:
        raise GpuError(f"{error}; with --arch sm90, lookup needs no GPU") from error
    if json:
        print_json(choice)
        return
    print(f"config  {choice.config}\norigin  {choice.origin}\nreason  {choice.reason}")
    if entry := choice.entry:
        library = f"; {entry.library} {entry.library_us:.2f} us" if entry.library_us else ""
        print(f"stored  {entry.time_us:.2f} ± {entry.spread_us:.2f} us{library}{' (replayed)' * entry.replayed}")
