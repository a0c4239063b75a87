"""Catches functions above autograd, and operators below it, where the products of both passes go by."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator
from torch.nn.functional import multi_head_attention_forward
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from mxemu.torch import operators
from mxemu.torch.functions import scope_of
from mxemu.torch.scopes import inside, remember_scope

Call = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_DIFFERENTIATING = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Handler(NamedTuple):
    function: Call
    """Is given every function of PyTorch that Python calls."""
    operator: Call
    """Is given every operator that holds a product."""


@contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Give `handler` the calls of this block, and of its backward pass."""
    mode = _Operators(handler)
    with _Functions(), mode:
        yield
    mode.follow_results()


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handler: Handler, owner: object = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handler, self.owner = handler, owner
        self.results: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.first_node = torch._C._autograd._get_sequence_nr()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl for kind in types):
            # A tensor subclass unwraps itself first, and its products then come back here.
            return NotImplemented
        result = self._run(func, args, kwargs or {})
        self.results.update((id(x), x) for x in _tensors(result))
        return result

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(func, HigherOrderOperator):
            return self.handler.operator(func, args, kwargs)
        if operators.is_composite(func) and not any(x.is_nested for x in _tensors(args)):
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if operators.is_users_own(func) and (tensor := next(_tensors((args, kwargs)), None)) is not None:
            below = torch._C._dispatch_keys(tensor) & torch._C._dispatch_keyset_full_after(DispatchKey.Python)
            with self:
                return func.redispatch(below, *args, **kwargs)
        if operators.holds_products(func):
            return self.handler.operator(func, args, kwargs)
        return func(*args, **kwargs)

    def follow_results(self) -> None:
        """TorchScript and custom autograd functions give their results a node out of `_Functions`' sight."""
        self.follow_backward(list(self.results.values()))

    def follow_backward(self, tensors: Iterable[Tensor]) -> None:
        """Hook the autograd nodes that were made in this mode on the way to these tensors.

        It takes all of them, since under checkpointing any node can run the forward pass again.
        """
        pending: list[Any] = [x.grad_fn for x in tensors]
        while pending:
            node = pending.pop()
            if node is None or not node.next_functions or node._sequence_nr() < self.first_node:
                continue
            if __name__ not in node.metadata:
                node.metadata[__name__] = True
                remember_scope(node)
                hooks = _NodeHooks(self.handler)
                node.register_prehook(hooks.enter)
                node.register_hook(hooks.leave)
                pending += [parent for parent, _ in node.next_functions]


class _NodeHooks:
    """Put the modes round one node of a backward pass, where they are not there already.

    The function mode never is: `backward` is itself a function, which runs with that mode set aside.
    If the node fails, `leave` is never called, and autograd itself restores the thread's stacks of modes.
    The modes are therefore only pushed: entering them would also set flags that nothing would clear.
    """

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def enter(self, *_: object) -> None:
        torch._C._push_on_torch_function_stack(_Functions())
        if _innermost() is None:
            torch._C._push_on_torch_dispatch_stack(_Operators(self.handler, owner=self))

    def leave(self, *_: object) -> None:
        if isinstance(_get_current_function_mode(), _Functions):
            torch._C._pop_torch_function_stack()
        if (mode := _innermost()) and mode.owner is self:
            torch._C._pop_torch_dispatch_stack(None)
            mode.follow_results()


class _Functions(TorchFunctionMode):
    """Sees calls above autograd. Its presence also keeps transformer layers off their fused fast path."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mode, kwargs = _innermost(), kwargs or {}
        if mode is None:
            return func(*args, **kwargs)
        if func is multi_head_attention_forward and hasattr(torch.overrides, "redispatch_function"):
            # It would hide its linear layers and its attention from this mode.
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        scope = scope_of(func, args, kwargs)
        if scope or func in _DIFFERENTIATING:
            # Earlier nodes may still be out of sight. They need their hooks now, and not this call's scope.
            mode.follow_backward(_tensors((args, kwargs)))
        with inside(scope):
            result = mode.handler.function(func, args, kwargs)
            if torch.is_grad_enabled():
                mode.follow_backward(_tensors(result))
        return result


def _innermost() -> _Operators | None:
    modes = reversed(_get_current_dispatch_mode_stack())
    return next((mode for mode in modes if isinstance(mode, _Operators)), None)


def _tensors(tree: Any) -> Iterator[Tensor]:
    return (x for x in tree_leaves(tree) if isinstance(x, Tensor))
