"""The ``ignite-zero`` command. Each subcommand's module adds a parser whose ``run`` does the work."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from ignite_zero._cli import estimate, export, inspect


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status. A user's mistake is one line on stderr, not a traceback."""
    parser = argparse.ArgumentParser(prog="ignite-zero", description="Plan ZeRO runs and work with their checkpoints.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in (estimate, inspect, export):
        command.add_parser(subparsers)
    arguments = parser.parse_args(argv)
    try:
        status = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python flushes once more on exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        print(f"ignite-zero {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status or 0
