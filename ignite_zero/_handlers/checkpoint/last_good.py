"""Keeping NaN and infinity from replacing the last good checkpoint, without refusing masks and best scores."""

import logging
from collections.abc import Collection, Sequence

from ignite_zero._checkpoint.finite import Finding, Severity
from ignite_zero._checkpoint.formats.common import Extras
from ignite_zero._handlers.checkpoint.retention import Plan


class LastGood:
    """One handler's memory of which values are meant not to be finite. It is the same on every rank.

    A NaN or infinity is *meant*, like the ``-inf`` of a mask, if it was there when the handler was built or at the
    run's first save. NaN in a module must have been there when the handler was built. For any other value, its
    ``Severity`` decides. ``FATAL`` and ``SPOILED`` stop the save. ``DOUBTFUL`` is saved, but the last checkpoint
    without that value is *spared*: it is kept beyond ``n_saved`` until the value has gone.
    """

    def __init__(self) -> None:
        self._meant: set[str] | None = None  # the labels of findings; None before the run's first save
        self._spared: str | None = None  # the name of a checkpoint

    def continue_from(self, extras: Extras, present: Collection[str]) -> None:
        """Take over from the run that saved these extras. ``present`` are the names of its checkpoints."""
        self._meant = set(extras["nonfinite"]) if "nonfinite" in extras else None
        spared = extras.get("spared")
        self._spared = spared if spared in present else None

    def extras(self) -> Extras:
        """Return what a checkpoint must hold for ``continue_from``."""
        return Extras(nonfinite=sorted(self._meant or ()), spared=self._spared)

    def _is_meant(self, finding: Finding) -> bool:
        if finding.severity is Severity.FATAL:
            return False
        if self._meant is not None:
            return finding.label in self._meant
        is_new_nan_in_module = finding.in_module and finding.value == "nan" and finding.severity is Severity.SPOILED
        return not is_new_nan_in_module

    def _unexpected(self, findings: Sequence[Finding]) -> list[Finding]:
        return [finding for finding in findings if not self._is_meant(finding)]

    def refusal(self, findings: Sequence[Finding], overwrites: bool) -> str | None:
        """Return the name of a value that stops the save, if there is one.

        Args:
            overwrites: whether the save would replace a file of the same name, which could then not be spared.
        """
        for finding in self._unexpected(findings):
            if finding.severity is not Severity.DOUBTFUL or (overwrites and finding.value == "nan"):
                return finding.name
        return None

    def protect(self, plan: Plan, findings: Sequence[Finding], latest: str | None) -> Plan:
        """Return the plan of a save that goes ahead, changed to keep a spared checkpoint or to delete it at last.

        Args:
            latest: the name of the checkpoint to spare, if none is spared yet.
        """
        doubts = self._unexpected(findings)
        if self._meant is None:
            self._meant = {finding.label for finding in findings}
        if not doubts:
            return self._deleting_spared(plan)
        self._spared = self._spared or latest
        if self._spared in plan.obsolete:
            message = "%s is kept beyond n_saved, because %s has become %s since."
            logging.getLogger("ignite_zero").warning(message, self._spared, doubts[0].name, doubts[0].value)
        return plan._replace(obsolete=[name for name in plan.obsolete if name != self._spared])

    def _deleting_spared(self, plan: Plan) -> Plan:
        """Stop sparing a checkpoint. Return the plan, changed to delete it unless ``n_saved`` still has room for it."""
        spared = self._spared
        self._spared = None
        kept_names = [name for _, name in plan.kept]
        if spared is None or spared in plan.obsolete or spared in kept_names:
            return plan
        return plan._replace(obsolete=[*plan.obsolete, spared])
