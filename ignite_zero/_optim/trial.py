"""Finding out whether an optimizer that needs whole tensors treats each of them on its own.

Note [Tried before every step]: an optimizer may begin to couple its parameters at any step, or hide that while its
learning rate is 0. So a few small parameters with made-up gradients take every step first, with the true settings and
counters: once together, with each operator watched, and once in two calls, which must give the same.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ignite_zero import _torch
from ignite_zero._optim.outline import State, copied, is_empty, mapped, taken_apart, values_in
from ignite_zero._optim.shared import Calls, Coupled, Snapshot, describe, facts
from ignite_zero._optim.standin import aten, makes_new, name_of, rows
from ignite_zero._optim.wrapped import Call, Unsupported, Wrapped, absent, as_parameter, parameters_of, standing_in
from ignite_zero._sharding.shards import FileTensor
from ignite_zero._torch import Args, Kwargs, Result

_LONGEST = 128  # the size to which each dimension is cut
_LONGEST_ONCE, _LONGEST_OF_ALL = 512, 16  # the same in two trials of the first step: of larger tensors, and of all
_SCALES = (1e2, 1e-2, 1.0)  # of the gradients; wide apart, so that a shared norm or limit shows
_CPU = torch.device("cpu")
_READS = (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default)
_SEVERAL = -1  # the owner of a tensor in which those of several parameters lie side by side


@dataclasses.dataclass
class _Outcome:
    """What a call has left. Each parameter has its weights, its gradient and its state."""

    parameters: dict[Tensor, tuple[Tensor, Tensor | None, State]]
    result: object


class Trial:
    """The small parameters and their state.

    Attributes:
        edits_gradients: whether the optimizer has been seen to change them.
        dtypes: those that it has been seen to give its state, each with its key.
    """

    def __init__(self, wrapped: Wrapped, dtype_of: Callable[[Tensor], torch.dtype], longest: int = _LONGEST) -> None:
        self._wrapped, self._dtype_of, self._longest = wrapped, dtype_of, longest
        self._widened = False
        self._states: dict[Tensor, State] = {}
        self._first: dict[Tensor, State] = {}
        self._steps, self.edits_gradients = 0, False
        self.dtypes: set[tuple[object, torch.dtype | None]] = set()

    def _small(self, tensor: Tensor) -> tuple[int, ...]:
        longest = self._longest if tensor.dim() <= 2 else min(self._longest, _LONGEST)
        return tuple(min(size, longest) for size in tensor.shape)

    def _alike(self) -> list[list[Tensor]]:
        """The parameters, by all that an optimizer is likely to tell them apart by."""
        alike: dict[object, list[Tensor]] = {}
        for index, group in enumerate(self._wrapped.optimizer.param_groups):
            for each in (each for each in parameters_of(group) if each.is_floating_point() or each.is_complex()):
                marks = sorted(name for name in vars(each) if not name.startswith("_"))
                alike.setdefault((index, self._small(each), each.dtype, each.requires_grad, *marks), []).append(each)
        return list(alike.values())

    def sample(self) -> list[Tensor]:
        """Of the trained parameters that are alike, the first and the last."""
        return list(dict.fromkeys(it for same in self._alike() for it in (same[0], same[-1]) if it.requires_grad))

    def take_state(self, states: Mapping[Tensor, State], replace: bool = False) -> None:
        """Go on from the true state of these parameters, so that its counters are the true ones."""
        if replace:
            self._states.clear()
        for parameter in [each for each in self.sample() if each in states] if states else ():
            with contextlib.suppress(Exception):  # a quantised tensor may not be fit to cut
                self._states[parameter] = mapped(
                    states[parameter], functools.partial(_cut, parameter, self._small(parameter))
                )

    def take_first_state(self, states: Mapping[Tensor, State]) -> None:
        """The same for the state that the optimizer has come with, which is kept to start again from."""
        self.take_state(states)
        self._first |= {each: self._states[each] for each in states if each in self._states}

    def _start_again(self, call: Call, sample: list[Tensor]) -> None:
        """With state that the optimizer itself has made for the small parameters, and the counters so far."""
        earlier, self._states = self._states, dict(self._first)
        self._states = self._compare(call, sample, [])
        for parameter, state in self._states.items():
            if isinstance(state, dict) and isinstance(old := earlier.get(parameter), dict):
                state.update((key, it) for key, it in old.items() if isinstance(it, int) or key == "step")

    def measure(self, call: Call) -> float:
        """The bytes of state that one step leaves, as a multiple of the parameters' bytes."""
        inputs = self._inputs(self.sample())
        with self._taken_back() as before, _Watch(self._wrapped.name, [], strict=False):
            outcome = self._run(call, inputs, before)
        held = weight = 0.0
        for parameter, (weights, _, state) in outcome.parameters.items():
            share = parameter.numel() / max(weights.numel(), 1)
            held += share * sum(each.nbytes for each in values_in(state) if isinstance(each, Tensor) and each.dim())
            weight += share * weights.nbytes
            taken_apart(state, lambda key, value: self.dtypes.add((key, getattr(value, "dtype", None))))
        return held / (weight or 1)

    def check(self, call: Call, idle: set[Tensor], keep: bool) -> None:
        """Raise ``Coupled`` if the call needs several parameters at once, or any other error if that cannot be told.

        Args:
            idle: the parameters that the true call will leave out, since they have no gradient.
            keep: whether the true call follows, so that the small state goes on from this one.
        """
        sample = self.sample()
        unused = [same[-1] for same in self._alike() if not idle.isdisjoint(same)] if idle else []
        try:
            states = self._compare(call, sample, [])
        except (Coupled, Unsupported):
            raise
        except Exception:  # the small state may have become what no true one is, or may have been cut wrongly
            self._start_again(call, sample)
            states = self._compare(call, sample, [])
        if unused:
            self._compare(call, [each for each in sample if not any(each is it for it in unused)], unused)
        if call.is_step and not self._widened:
            self._widen(call, sample)
        if keep:
            self._states, self._steps = states, self._steps + 1

    def _widen(self, call: Call, sample: list[Tensor]) -> None:
        """Look once for a coupling of only the large parameters, or of only some that are not in the sample."""
        larger, of_all = (Trial(self._wrapped, self._dtype_of, size) for size in (_LONGEST_ONCE, _LONGEST_OF_ALL))
        trained = [each for same in self._alike() for each in same if each.requires_grad]
        trials = [(larger, larger.sample())] if any(larger._small(it) != self._small(it) for it in trained) else []
        for trial, parameters in trials + [(of_all, trained)] * (len(trained) > len(sample)):
            try:
                trial._compare(call, parameters, [])
            except Coupled:
                raise
            except Exception:  # these have no state, which it may expect
                continue
        self._widened = True

    def _compare(self, call: Call, sample: list[Tensor], unused: list[Tensor]) -> dict[Tensor, State]:
        inputs = self._inputs(sample) | {each: (self._inputs([each])[each][0], None) for each in unused}
        with self._taken_back() as before:
            together = self._run(call, inputs, before, watched=True)
            after = before.again()
            if after.drew_since(before):
                raise Coupled("draws random numbers")
            expected = after.changes_since(before)
            before.restore()
            calls, apart = Calls(before), {each: (*inputs[each], self._states.get(each, {})) for each in unused}
            for half in (sample[0::2], sample[1::2]) if len(sample) > 1 else [sample]:
                with calls:
                    outcome = self._run(call, {each: inputs[each] for each in half}, before)
                apart |= outcome.parameters
                if outcome.result != together.result:
                    raise Coupled("returns a value that depends on several parameters")
        for place in (*expected, *calls.changes):
            if facts(expected.get(place)) != facts(calls.changes.get(place)):
                raise Coupled(f"keeps in {describe(place)} a value that depends on several parameters")
        for parameter, found in together.parameters.items():
            if not _same(found, apart[parameter]):
                alone = any(parameter is each for each in unused)
                raise Coupled("also updates parameters that have no gradient" if alone else "mixes their values")
            self.edits_gradients |= not _same(found[1], inputs[parameter][1])
        return {parameter: together.parameters[parameter][2] for parameter in sample}

    @contextlib.contextmanager
    def _taken_back(self) -> Iterator[Snapshot]:
        before, wrapped = Snapshot(self._wrapped), self._wrapped
        others = {each: absent(each, self._dtype_of(each), _CPU) for each in wrapped.parameters()}
        try:
            with standing_in(others), torch.compiler.set_stance("force_eager"):
                yield before
        finally:
            before.restore()

    def _inputs(self, sample: Sequence[Tensor]) -> dict[Tensor, tuple[Tensor, Tensor | None]]:
        generator = torch.Generator().manual_seed(self._steps)
        inputs: dict[Tensor, tuple[Tensor, Tensor | None]] = {}
        for index, parameter in enumerate(sample):
            weights, gradient = torch.randn(2, *self._small(parameter), generator=generator, device=_CPU)
            dtype, scale = self._dtype_of(parameter), _SCALES[(index + self._steps) % len(_SCALES)]
            inputs[parameter] = weights.to(dtype), (scale * gradient).to(dtype)
        return inputs

    def _run(
        self, call: Call, inputs: Mapping[Tensor, tuple[Tensor, Tensor | None]], before: Snapshot, watched: bool = False
    ) -> _Outcome:
        states = {each: mapped(self._states[each], copied) for each in inputs if each in self._states}
        tensors = {
            each: as_parameter(each, weights.clone(), None if gradient is None else gradient.clone())
            for each, (weights, gradient) in inputs.items()
        }

        def moved() -> bool:
            return not all(torch.equal(each, weights) for each, (weights, _) in inputs.items())

        with standing_in(tensors):
            own = [(each, each.grad, *values_in(states.get(each))) for each in inputs if watched]
            watch = _Watch(self._wrapped.name, [list(filter(torch.is_tensor, each)) for each in own])
            with watch if watched else contextlib.nullcontext():
                result = call(states, lambda: _unwatched(moved))
            if watch.finding:  # the optimizer has caught it
                raise Coupled(watch.finding)
            found = {each: (each.detach(), each.grad, states.get(each, {})) for each in inputs}
            return _Outcome(found, before.save(result).facts)


def _unwatched(work: Callable[[], bool]) -> bool:
    with _torch.internal_ops():
        return work()


def _cut(parameter: Tensor, small: tuple[int, ...], value: object) -> object:
    """A value of a parameter's state, for the small parameter."""
    if not isinstance(value, Tensor):
        return copied(value)
    sizes = {parameter.numel(): math.prod(small), **dict(zip(parameter.shape, small))}
    whole = value.whole() if isinstance(value, FileTensor) else value
    return whole[tuple(slice(sizes.get(size, size)) for size in value.shape)].to(_CPU, copy=True)


def _same(first: State, second: State) -> bool:
    """Objects of other classes than tensors and numbers are left out: they show in the weights."""
    ours, theirs = ([] if is_empty(each) else values_in(each) for each in (first, second))

    def close(a: object, b: object) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            if (a.shape, a.dtype) != (b.shape, b.dtype):
                return False
            return torch.equal(a, b) or (a.itemsize > 1 and torch.allclose(a, b, 1e-6, 0, equal_nan=True))
        return repr(a) == repr(b) if isinstance(a, int | float | None) else type(a) is type(b)

    return len(ours) == len(theirs) and all(map(close, ours, theirs))


class _Watch(_torch.DispatchMode):
    """Follows which parameter each tensor comes from. That finds a coupling also where it has no effect yet.

    Args:
        tensors: for each parameter, its weights and then its other tensors.
        strict: if false, it only keeps the optimizer from communicating.
    """

    def __init__(self, name: str, tensors: Sequence[Sequence[Tensor]], strict: bool = True) -> None:
        super().__init__()
        self._name = name
        self._owners = {_torch.storage_id(each): owner for owner, own in enumerate(tensors) for each in own}
        self._weights, self._strict = {_torch.storage_id(own[0]) for own in tensors}, strict
        self._read: list[int] = []  # the owners of the values that Python has seen, in order
        self._alive = [
            each.untyped_storage() for own in tensors for each in own
        ]  # so that no storage's number is used again
        self.finding = ""

    def _found(self, finding: str) -> None:
        self.finding = finding
        raise Coupled(finding)

    def __torch_dispatch__(
        self, func: _torch.Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Result:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            raise Unsupported(
                f"{self._name} communicates with other ranks itself, so its state may differ between them. Use its "
                "form for one process. If every rank keeps the same state, set optimizer_sharding='replicated'."
            )
        result = func(*args, **kwargs)
        if not self._strict or (makes_new(func) and result.numel() == 1):  # a constant is nobody's
            return result
        if func.__name__.startswith(("_foreach_", "_fused_")):
            for index, row in enumerate(rows([each for each in args if not isinstance(each, list) or each])):
                written = _torch.written_arguments(func, row, {}) if name_of(func).startswith("_foreach_") else row[0]
                self._follow(func, row, [*written, *([result[index]] if result else [])])
        else:
            self._follow(func, (args, kwargs), [*_torch.written_arguments(func, args, kwargs), result])
        return result

    def _follow(self, func: _torch.Operator, arguments: object, results: list[object]) -> None:
        inputs, outputs = (
            [it for it in _torch.tree_leaves(each) if torch.is_tensor(it)] for each in (arguments, results)
        )
        found = [(self._owners.get(_torch.storage_id(each)), each) for each in inputs]
        owners = {owner for owner, _ in found if owner is not None}
        if not owners or func.is_view:
            return
        single = owners - {_SEVERAL}
        packs = func in (aten.stack.default, aten.cat.default)
        reduces = any(owner == _SEVERAL and each.numel() > 1 for owner, each in found) and not single
        if (len(single) > 1 and not packs) or (reduces and all(each.numel() == 1 for each in outputs)):
            self._found("mixes their values")
        owner = single.pop() if len(single) == 1 and not (packs and _SEVERAL in owners) else _SEVERAL
        if func in _READS and self._read[-1:] != [owner]:
            self._read.append(owner)
        for tensor in outputs:
            storage = _torch.storage_id(tensor)
            if storage in self._weights and owner in self._read[:-1] and self._read[-1] != owner:
                self._found("looks at the values of several before it updates the first")
            if self._owners.get(storage) != _SEVERAL:
                self._owners[storage] = owner
            self._alive.append(tensor.untyped_storage())
