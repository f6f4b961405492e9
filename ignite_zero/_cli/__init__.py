"""The ``ignite-zero`` command. Each subcommand's module has ``add_arguments`` and ``run``."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from ignite_zero._cli import estimate, export, inspect
from ignite_zero._cli.text import one_line

_COMMANDS = {"estimate": estimate, "inspect": inspect, "export": export}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status. A user's mistake is one line on stderr, not a traceback."""
    parser = argparse.ArgumentParser(prog="ignite-zero", description="Plan ZeRO runs and work with their checkpoints.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.HELP, description=f"{module.HELP.capitalize()}.")
        module.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    try:
        status = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python flushes once more on exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE  # as a shell reports a process that the signal has ended
    except (ValueError, OSError) as error:
        print(f"ignite-zero {arguments.command}: {one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
