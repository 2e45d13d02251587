"""An optimizer's state by the names of its parameters, and back in the form that it loads."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stepwell._tensors import is_dtensor
from stepwell.checkpoint._manifest import Entry
from stepwell.checkpoint._values import Encoded, Encoder, MalformedError
from stepwell.optim import _checkpoint, _keys
from stepwell.optim._control import Control, unwrap
from stepwell.optim._in_backward import SQUARES
from stepwell.optim._options import SHARED_BY_GROUPS
from stepwell.optim._status import CARRIED

_SPAN_A_STEP = (*SHARED_BY_GROUPS, *CARRIED)  # All groups have the same.

Optimizers = Optimizer | Sequence[Optimizer] | None

# Each group's rule, parameters and settings; the state by parameter; and the rest. Values are JSON.
EncodedOptimizer = tuple[list[tuple[str, list[str], dict[str, str]]], dict[str, str], str]

# Decodes a value. Its tensors that have the given one's shape are laid out and placed like that.
Decode = Callable[[Encoded, Tensor | None], Any]


def _rule_name(optimizer: object) -> str:
    """The name of the class, or of the one in PyTorch that it derives from."""
    for base in type(optimizer).__mro__:
        if (base.__module__, base.__name__) == ("transformers.optimization", "Adafactor"):
            return "AdafactorTransformers"  # Its settings and state are not those of PyTorch's.
        if base.__module__.startswith("torch.optim") and base.__name__ != "Optimizer":
            return base.__name__
    return type(optimizer).__name__


def _has_usual_layout(state_dict: dict[str, Any]) -> bool:
    if not {"state", "param_groups"} <= state_dict.keys():
        return False
    return all(type(key) is int for group in state_dict["param_groups"] for key in group["params"])


class LiveOptimizer:
    def __init__(self, call: str, optimizer: Optimizer, names: dict[Tensor, str]) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{call}: expected an optimizer, got a {type(optimizer).__name__}")
        self.optimizer, inner = optimizer, unwrap(optimizer)
        if hasattr(inner, "consolidate_state_dict"):
            raise TypeError(
                f"{call}: {type(inner).__name__} is not supported; consolidate its state, and pass "
                "its state_dict() in `extra`"
            )
        groups = optimizer.param_groups
        self._inner = inner
        self.skipped: set[str] = set()  # The parameters whose state a load leaves as it is.
        self._ours = Control.of(inner)
        if not self._ours and not _has_usual_layout(optimizer.state_dict()):
            raise TypeError(
                f"{call}: the state_dict() of {type(optimizer).__name__} does not number its "
                "parameters in `param_groups`, as PyTorch's optimizers do; pass the optimizer that "
                "it wraps, or pass None and put its state_dict() in `extra`"
            )
        self._rules = self._ours.rule_names if self._ours else [_rule_name(inner)] * len(groups)
        for index, group in enumerate(groups):
            if strangers := [list(p.shape) for p in group["params"] if p not in names]:
                raise ValueError(
                    f"{call}: the optimizer's group {index} has a parameter of shape "
                    f"{strangers[0]} that the model does not have; pass a module that holds all "
                    "that is trained, such as a ModuleDict"
                )
        self._params = [{names[p]: p for p in group["params"]} for group in groups]
        self._names = [[names[p] for p in group["params"]] for group in groups]

    def encode(self, encoder: Encoder, where: str) -> EncodedOptimizer:
        if self._ours:
            self._ours.check_settings()
        with _checkpoint.widening_later.turned_on():
            rest = dict(self.optimizer.state_dict())
        groups, rest["state"], state = [], dict(rest["state"]), {}
        for index, group in enumerate(rest.pop("param_groups")):
            settings = {
                key: encoder.encode(value, f"{where}/group {index}/{key}")
                for key, value in group.items()
                if key not in ("params", "param_names")
            }
            groups.append((self._rules[index], self._names[index], settings))
            for key, name in zip(group["params"], self._names[index], strict=True):
                if key in rest["state"]:
                    state[name] = encoder.encode(rest["state"].pop(key), f"{where}/{name}")
        return groups, state, encoder.encode(rest, where)

    def _pairs(self, saved: Entry) -> tuple[list[int], list[Entry]]:
        """The groups that a load pairs: all but those whose every parameter is skipped."""
        own, groups = list(range(len(self._rules))), saved["groups"]
        if not self.skipped:
            return own, groups
        own = [index for index in own if set(self._names[index]) - self.skipped]
        return own, [group for group in groups if set(group["params"]) - self.skipped]

    def difference(self, saved: Entry) -> str | None:
        """Says why it cannot load this state. A group's parameters may be in another order."""
        own, groups = self._pairs(saved)
        if len(groups) != len(own):
            return f"it has {len(saved['groups'])} groups, and this optimizer {len(self._rules)}"
        for index, group in zip(own, groups, strict=True):
            if group["rule"] != (rule := self._rules[index]):
                return f"its group {index} is for {group['rule']}, and this optimizer's for {rule}"
            if odd := sorted((self._params[index].keys() ^ set(group["params"])) - self.skipped):
                side = "the checkpoint" if odd[0] in group["params"] else "this optimizer"
                return f"only {side} has {odd[0]!r} in group {index}"
            if not self._ours and group["settings"].get("state_dtype") is not None:
                return f"its group {index} has a state_dtype, which needs stepwell.optim.{rule}"
        return None

    def decode(self, saved: Entry, decode: Decode) -> dict[str, Any]:
        """The argument for `load_state_dict`."""
        result = decode(saved["rest"], None)
        if not (isinstance(result, dict) and isinstance(result.get("state"), dict)):
            raise MalformedError("an optimizer has no state")
        pairs, first = dict(zip(*self._pairs(saved), strict=True)), 0
        with _checkpoint.widening_later.turned_on():
            present = self.optimizer.state_dict() if self.skipped else {}
        result["param_groups"] = []
        for index, live in enumerate(self.optimizer.param_groups):
            keys = range(first, first := first + len(live["params"]))
            if index in pairs:
                group = {key: decode(v, None) for key, v in pairs[index]["settings"].items()}
                if len(keys) != len(pairs[index]["params"]):
                    group.pop(SQUARES, None)  # It has an entry for each parameter.
            else:
                shared = saved["groups"][0]["settings"] if self._ours else {}
                group = present["param_groups"][index] | {
                    key: decode(shared[key], None) for key in _SPAN_A_STEP if key in shared
                }
            for key, value in group.items():  # Such as the lr of a captured step.
                if isinstance(value, Tensor) and isinstance(live.get(key), Tensor):
                    group[key] = value.to(live[key].device)
            result["param_groups"].append(group | {"params": list(keys)})
            for number, name in zip(keys, self._names[index], strict=True):
                if name in self.skipped and number in present["state"]:
                    result["state"][number] = {
                        key: value.make() if isinstance(value, _checkpoint.Deferred) else value
                        for key, value in present["state"][number].items()
                    }
                elif name in saved["state"] and name not in self.skipped:
                    result["state"][number] = self._decode_state(index, name, saved, decode)
        return result

    def load(self, state_dict: dict[str, Any]) -> None:
        """Nothing else holds the tensors of `state_dict`, so they need no copy."""
        adopts = self._ours and self._ours.adopt_loaded_tensors()
        try:
            self.optimizer.load_state_dict(state_dict)
        finally:
            if self._ours:
                self._ours.adopt_loaded_tensors(bool(adopts))

    def restorer(self) -> Callable[[], None]:
        """A function that undoes a later `load_state_dict`, which replaces groups and state."""
        if self._ours:
            return self._ours.restorer()
        before = {"state": self._inner.state, "param_groups": self._inner.param_groups}
        return lambda: self._inner.__setstate__(before)

    def _decode_state(self, index: int, name: str, saved: Entry, decode: Decode) -> Any:
        param, encoded = self._params[index][name], saved["state"][name]
        # The blocks of 8-bit moments span a DTensor's shards, so those are read whole.
        state = decode(encoded, None if is_dtensor(param) and _has_scales(encoded) else param)
        if not self._ours and isinstance(state, dict) and _keys.OF_MASTERS & state.keys():
            raise ValueError(
                f"checkpoint.load: {name!r} was saved with a master weight, which needs "
                f"stepwell.optim.{self._rules[index]}"
            )
        return state


def _has_scales(encoded: Encoded) -> bool:
    pairs = encoded.get("dict", ()) if isinstance(encoded, dict) else ()
    return any(str(key).endswith(_keys.SCALES_SUFFIX) for key, _ in pairs)


def live_optimizers(call: str, given: Optimizers, names: dict[Tensor, str]) -> list[LiveOptimizer]:
    optimizers = given if isinstance(given, Sequence) else [] if given is None else [given]
    return [LiveOptimizer(call, optimizer, names) for optimizer in optimizers]
