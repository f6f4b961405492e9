"""The ``ignite-zero`` command. Each subcommand's module has ``add_arguments`` and ``run``."""

import argparse
import os
import sys
from collections.abc import Sequence

from ignite_zero._cli import inspect
from ignite_zero._cli.estimate import command as estimate
from ignite_zero._cli.export import weights as export
from ignite_zero._cli.text import one_line

_COMMANDS = {"estimate": estimate, "inspect": inspect, "export": export}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status. A user's mistake is one line on stderr, not a traceback."""
    parser = argparse.ArgumentParser(prog="ignite-zero", description="Plan ZeRO runs and work with their checkpoints.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.HELP, description=f"{module.HELP.capitalize()}."))
    arguments = parser.parse_args(argv)
    try:
        status = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python flushes once more on exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        print(f"ignite-zero {arguments.command}: {one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
