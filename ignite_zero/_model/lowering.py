"""Under ``precision``: 16-bit aliases stand in for recast Parameters while the model runs.

The outermost call puts them into the modules' tables, and takes them out again. So does the backward of that call,
because activation checkpointing may run any of its code again. See Note [A Parameter keeps its dtype].
"""

import weakref

import torch
from torch import Tensor, nn

from ignite_zero import _torch
from ignite_zero._model.aliases import make_lasting_alias
from ignite_zero._sharding.member import LastingAlias, Member
from ignite_zero._tensors.handles import ParamHandle
from ignite_zero._tensors.search import tensors_in

# Attributes of a module.
LOWERED = "_zero_lowered"  # whether the aliases are in place; only on modules with recast parameters below them
COMPUTE_DTYPES = "_zero_compute_dtypes"  # by name, the compute dtype of each of the module's own recast parameters
OWNED = "_zero_aliases"  # the lasting aliases of its last call as the outermost module
ATTRIBUTES = LOWERED, COMPUTE_DTYPES, OWNED


class _Owned(list[LastingAlias]):
    """Keeps a module's lasting aliases alive. It is copied or pickled as empty, since a copy makes its own aliases."""

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[()]]:
        return list, ()


def raise_flags(modules: list[nn.Module], flag: str) -> list[dict[str, object]]:
    """Set the attribute ``flag`` on the modules that have it as ``False``, and return those modules' attributes."""
    raised = [attributes for attributes in map(vars, modules) if attributes.get(flag) is False]
    for attributes in raised:
        attributes[flag] = True
    return raised


def put_back(tables: list[dict[str, Tensor | None]], hidden: dict[int, Tensor]) -> None:
    """Replace each alias in the tables by what ``hidden`` has under its id.

    All entries are looked at, since forward may have tied or added some.
    """
    for table in filter(None, tables):
        for name, entry in table.items():
            if id(entry) in hidden:
                table[name] = hidden[id(entry)]


class Lowering:
    """The aliases that are in place below one module, until ``undo``."""

    def __init__(self) -> None:
        self._flagged: list[dict[str, object]] = []
        self._tables: list[dict[str, Tensor | None]] = []
        self._aliases: list[Tensor] = []  # kept alive, so that no other tensor gets one of their ids
        self._hidden: dict[int, Tensor] = {}  # by an alias's id, the tensor whose place it has taken
        self._members: list[tuple[Member, Tensor, LastingAlias]] = []

    def apply(self, root: nn.Module) -> None:
        """Put the aliases in place."""
        in_transform = _torch.in_functional_transform()  # there, each operator rounds the weights that it needs
        modules = _torch.all_modules(root)
        self._flagged = raise_flags(modules, LOWERED)
        self._tables = list(map(_torch.own_parameters, modules))
        for module in filter(_torch.own_parameters, modules):
            table = _torch.own_parameters(module)
            for name, entry in table.items():
                if entry is None:
                    continue
                handle = entry.__dict__.get("_zero")
                if type(handle) is not ParamHandle or handle.member.parameter() is not entry:
                    alias = _cast(entry, vars(module).get(COMPUTE_DTYPES, {}).get(name))
                elif handle.member.recast and not in_transform:
                    member = handle.member
                    if member.whole:  # inside gathered(), where an edit of the parameter is not seen at once
                        handle.chunk.notice_edits()
                    lasting = member.lasting()
                    if lasting is None or lasting.tensor is None or lasting.tensor.requires_grad != entry.requires_grad:
                        lasting = make_lasting_alias(entry, handle)
                    self._members.append((member, entry, lasting))
                    assert lasting.tensor is not None
                    alias = lasting.tensor
                else:
                    continue
                if alias is not entry:
                    table[name] = alias
                    self._aliases.append(alias)
                    self._hidden[id(alias)] = entry
        if self._members:
            root.__dict__[OWNED] = _Owned([lasting for _, _, lasting in self._members])
        self._follow_versions()

    def _follow_versions(self) -> None:
        """Count steps and edits on the aliases too, so that autograd refuses a backward through an earlier graph."""
        changed = []
        for member, parameter, lasting in self._members:
            version = _torch.version_of(parameter)
            if version != lasting.version and lasting.tensor is not None:
                lasting.version = version
                changed.append(lasting.tensor)
                if member.resident_view is not None:
                    member.alias_edits.skip_version()
        torch.autograd.graph.increment_version(changed)

    def undo(self) -> None:
        """Put the parameters back. It may be called again."""
        for attributes in self._flagged:
            attributes[LOWERED] = False
        put_back(self._tables, self._hidden)
        for _, parameter, lasting in self._members:  # an edit during the call has raised the alias's version already
            lasting.version = _torch.version_of(parameter)
        self._flagged = []
        self._tables = []
        self._aliases = []
        self._hidden = {}
        self._members = []

    __call__ = undo  # as autograd's callback at the end of a backward
    __del__ = undo  # if the backward fails, autograd drops its callbacks without calling them


def _cast(entry: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Return what to compute with for a tensor that has taken a recast parameter's place, as in ``functional_call``."""
    return entry.to(dtype) if dtype is not None and entry.is_floating_point() else entry


def lower_in_backward(module: nn.Module, output: object) -> None:
    """Have the aliases in place again from when a backward reaches ``output`` until it ends."""
    reference = weakref.ref(module)

    def before_node(gradients: object) -> None:
        module = reference()
        if module is not None and vars(module).get(LOWERED) is False:
            lowering = Lowering()
            _torch.after_backward(lowering)
            lowering.apply(module)

    if torch.is_grad_enabled() and not _torch.in_functional_transform():
        for node in {tensor.grad_fn for tensor in tensors_in(output)}:
            if node is not None:
                node.register_prehook(_torch.never_compiled(before_node))
