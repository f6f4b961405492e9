"""``ignite-zero estimate``: will a model fit, and with which settings?"""

from ignite_zero._cli.estimate.command import HELP, add_arguments, run

__all__ = ["HELP", "add_arguments", "run"]
