"""``ignite-zero export``: the weights of a model from any checkpoint, as plain files."""

from ignite_zero._cli.export.arguments import HELP, add_arguments
from ignite_zero._cli.export.output import run

__all__ = ["HELP", "add_arguments", "run"]
