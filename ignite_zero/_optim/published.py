"""The optimizers of other packages that are known to treat each parameter on its own.

Only a step on real tensors shows whether an optimizer couples its parameters, and by then it is too late to choose. So
this table says it beforehand. ``python -m tests.optim.sweep`` checks every class, and with ``--options`` each switch.
A class that is missing here is still stepped rightly: see Note [The step runs once].
"""

import functools
import importlib.metadata
from collections.abc import Mapping
from typing import NamedTuple


class Requirements(NamedTuple):
    """What one class needs, depending on its options.

    An option is looked for in the groups, in ``defaults`` and among the optimizer's attributes.

    Args:
        whole_with: the options with which it needs whole tensors and is not elementwise. ``None`` if it always does.
        couples_with: the options with which it needs all parameters in one call.
    """

    whole_with: tuple[str, ...] | None = None
    couples_with: tuple[str, ...] = ()


_PER_TENSOR = Requirements()
_TENSOR_OPTIONS = ("adanorm", "cautious", "stable_adamw", "use_gc")  # each takes a norm or a mean of a tensor
_RANDOM_PROJECTION = ("projection_type=random",)

_ALWAYS_PER_TENSOR = """
    A2Grad AdaFactor AdaGO Adalite AdamMini AdamP AdaMuon AdaNorm AdaShift AdaTAM Aida Amos ApolloDQN CAME EmoFact FAdam
    FlashAdamW Fromage KLShampoo KLSOAP LARS MARS Muon MuonClip Nero NorMuon NovoGrad RACS Ranger ROSE ScalableShampoo
    SCION SCIONLight SGDP Shampoo SM3 SOAP SpectralSphere SPlus StableAdamW SWATS TAM
"""
_PER_TENSOR_WITH_OPTIONS = "AdaBelief AdaMax AdaPNM AdEMAMix ADOPT DiffGrad LaProp Lion RAdam"
_PYTORCH_OPTIMIZER = {
    **dict.fromkeys(_ALWAYS_PER_TENSOR.split(), _PER_TENSOR),
    **dict.fromkeys(_PER_TENSOR_WITH_OPTIONS.split(), Requirements(whole_with=_TENSOR_OPTIONS)),
    "AdamWSN": Requirements(whole_with=("sn",)),
    "Adan": Requirements(whole_with=_TENSOR_OPTIONS, couples_with=("max_grad_norm",)),
    "Conda": Requirements(couples_with=_RANDOM_PROJECTION),
    "Fira": Requirements(whole_with=("rank",), couples_with=_RANDOM_PROJECTION),
    "GaLore": Requirements(whole_with=("rank",), couples_with=_RANDOM_PROJECTION),
    "Lamb": Requirements(couples_with=("pre_norm",)),
    # ``warmup`` is the scheduler that ``t_max`` adds, which each call would advance.
    "StableSPAM": Requirements(couples_with=("warmup",)),
}

# By package: the major versions that have been checked, and the classes.
_TABLES = {
    "pytorch_optimizer": ((4,), _PYTORCH_OPTIMIZER),
    "madgrad": ((1,), {"MirrorMADGRAD": _PER_TENSOR}),
    "transformers": ((4, 5), {"Adafactor": _PER_TENSOR}),
}


@functools.cache
def _table_of(package: str) -> Mapping[str, Requirements]:
    """Return a package's classes by name, or none if the installed version has not been checked."""
    versions, table = _TABLES[package]
    try:
        major = importlib.metadata.version(package).partition(".")[0]
    except importlib.metadata.PackageNotFoundError:  # a copy of its source, of any age
        return {}
    return table if major in map(str, versions) else {}


def requirements_of(cls: type) -> Requirements | None:
    """Return what is known of exactly this class, in the version that is installed."""
    package = cls.__module__.partition(".")[0]
    return _table_of(package).get(cls.__qualname__) if package in _TABLES else None


def is_on(option: str, settings: Mapping[str, object]) -> bool:
    """Return whether an option is set. It is given by its name, or as ``name=value``."""
    name, _, value = option.partition("=")
    return settings.get(name) == value if value else bool(settings.get(name))
