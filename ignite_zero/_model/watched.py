"""Seeing every parameter that a module gets while it is being built.

torch's registration hook misses two ways in which large models get their weights. Loaders such as diffusers' write to
the module's table of parameters directly, and ``nn.TransformerEncoder`` makes its layers with ``copy.deepcopy``.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ignite_zero import _torch

OnParameter = Callable[[nn.Module, str, nn.Parameter], None]


class ModuleWatcher:
    """Calls ``on_parameter`` for each parameter that a watched module gets. A copy of such a module is watched too.

    Attributes:
        modules: those that are watched, by their ids.
    """

    def __init__(self, on_parameter: OnParameter) -> None:
        self.on_parameter: OnParameter | None = on_parameter
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def watch(self, module: nn.Module) -> None:
        table = _torch.own_parameters(module)
        if not isinstance(table, dict):  # TorchScript's is in C++
            return
        self.modules[id(module)] = module
        if not (isinstance(table, _WatchedTable) and table.watcher is self):
            _torch.set_own_parameters(module, _WatchedTable(self, module, table))

    def close(self) -> None:
        """Give the modules ordinary tables again."""
        self.on_parameter = None
        for module in self.modules.values():
            _torch.set_own_parameters(module, dict(_torch.own_parameters(module)))


class _WatchedTable(dict[str, Tensor | None]):
    def __init__(self, watcher: ModuleWatcher, module: nn.Module, parameters: dict[str, Tensor | None]) -> None:
        super().__init__(parameters)
        self.watcher = watcher
        self._module = weakref.ref(module)

    def __setitem__(self, name: str, parameter: Tensor | None) -> None:
        super().__setitem__(name, parameter)
        module = self._module()
        if self.watcher.on_parameter and module is not None and isinstance(parameter, nn.Parameter):
            self.watcher.on_parameter(module, name, parameter)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Tensor | None]:
        twin = memo.get(id(self._module()))  # deepcopy enters the new module there before it copies the attributes
        table: dict[str, Tensor | None] = {}
        if isinstance(twin, nn.Module) and self.watcher.on_parameter:
            self.watcher.modules[id(twin)] = twin
            table = _WatchedTable(self.watcher, twin, {})
        for name, parameter in self.items():
            table[name] = copy.deepcopy(parameter, memo)
        return table

    def __reduce__(self) -> tuple[type, tuple[dict[str, Tensor | None]]]:
        return dict, (dict(self),)
