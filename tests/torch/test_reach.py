"""The ways in which a product could slip past the context."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from mxemu import gemm
from mxemu.testing import assert_bitwise
from tests.torch.coarse import (
    COARSE,
    NotEmulatedWarning,
    coarse,
    emulate,
    nn,
    normal,
    nothing_passes_silently,
    torch,
)

pytestmark = [nothing_passes_silently, pytest.mark.usefixtures("seeded")]


checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


class Gram(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x @ x.T

    @staticmethod
    def backward(context, gradient):
        return (gradient + gradient.T) @ context.saved_tensors[0]


def with_backward_hook(network, x):
    network.register_full_backward_hook(lambda *_: None)
    return network(x)


FORWARDS = {
    "plain": (lambda network, x: network(x), 6),
    "checkpoint": (partial(checkpoint, use_reentrant=False), 8),
    "reentrant checkpoint": (partial(checkpoint, use_reentrant=True), 8),
    "custom function": (lambda network, x: Gram.apply(x), 2),
    "backward hook": (with_backward_hook, 6),
    "vmap": (lambda network, x: torch.vmap(network)(x), 6),
    "TorchScript": (lambda network, x: torch.jit.script(network)(x), 6),
    "deep copy": (lambda network, x: copy.deepcopy(network)(x), 6),
}


@pytest.fixture
def network():
    return nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU()).bfloat16()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")
@pytest.mark.parametrize("name", FORWARDS)
def test_a_backward_pass_after_the_context_equals_one_inside_it(network, name):
    (forward, products), x = FORWARDS[name], normal(6, 32, grad=True)
    with emulate(COARSE):
        forward(network, x).square().sum().backward()
    inside, x.grad = x.grad, None
    with emulate(COARSE) as run:
        y = forward(network, x)
    y.square().sum().backward()
    assert_bitwise(x.grad, inside)
    assert run.emulated.total() == products


def test_a_second_derivative_after_the_context_is_emulated(network):
    x = normal(6, 32, grad=True)
    with emulate(COARSE) as run:
        y = network(x)
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    gradient.square().sum().backward()
    assert run.emulated.total() == 12


def test_what_ran_before_and_after_the_context_keeps_its_own_backward_pass():
    x = normal(8, 8, grad=True)
    before = x @ x
    with emulate(COARSE) as run:
        inside = before @ before
    (inside @ inside).sum().backward()
    assert run.emulated == {"mm": 3}


@pytest.mark.filterwarnings("error")
def test_an_error_in_a_later_backward_pass_leaves_nothing_emulated():
    x = normal(8, 64, grad=True)
    native = x @ x.T
    with emulate(COARSE) as run:
        y = (x @ x.T).sum()
    y.backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()
    del y
    gc.collect()
    assert torch.equal(x @ x.T, native) and run.emulated == {"mm": 3}


def test_the_innermost_context_decides_alone():
    a, single = normal(8, 64, grad=True), torch.randn(8, 8)
    with emulate("mi300x", fmt="tf32") as outer:
        with emulate(COARSE) as inner, pytest.warns(NotEmulatedWarning):
            first, untouched = a @ a.T, single @ single
        second = a @ a.T
    first.sum().backward()
    assert_bitwise(first, coarse(a, a.T))
    assert_bitwise(second, gemm(a.data, a.data.T, "bf16", "mi300x", out="bf16"))
    assert_bitwise(untouched, single @ single)
    assert (inner.emulated, outer.emulated) == ({"mm": 3}, {"mm": 1})


def test_threads_can_share_a_context():
    a, context, together = normal(8, 64), emulate(COARSE), threading.Barrier(3)

    def work(_):
        with context:
            together.wait(60)
            return a @ a.T

    with context, ThreadPoolExecutor(3) as pool:
        for product in pool.map(work, range(3)):
            assert_bitwise(product, coarse(a, a.T))
    assert context.emulated == {"mm": 3}


def test_a_thread_that_does_not_enter_the_context_is_warned_about():
    a = normal(8, 64)
    with pytest.warns(NotEmulatedWarning, match="enter it in each") as caught, emulate(COARSE) as run:  # noqa: SIM117
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.mm, a, a.T).result()
    assert run.skipped == {"another thread": 1} and caught[0].filename == __file__
    assert threading.getprofile() is None


def test_the_emulators_own_threads_are_not_warned_about():
    a = normal(256, 256)
    with emulate("h100", threads=3) as run:
        a @ a
    assert run.emulated and not run.skipped


def test_a_product_inside_a_custom_operator_is_emulated():
    @torch.library.custom_op("mxemu_tests::gram", mutates_args=())
    def gram(x: torch.Tensor) -> torch.Tensor:
        return x @ x.T

    a = normal(8, 64)
    with emulate(COARSE):
        assert_bitwise(gram(a), coarse(a, a.T))


def test_a_compiled_function_runs_eagerly_and_is_emulated():
    a, compiled = normal(8, 64), torch.compile(lambda x: (x @ x.T).relu(), backend="eager")
    compiled(a)
    with emulate(COARSE):
        assert_bitwise(compiled(a), coarse(a, a.T).relu())


def test_a_higher_order_operator_is_warned_about():
    a = normal(8, 64)
    with pytest.warns(NotEmulatedWarning, match="cond"), emulate(COARSE):
        torch.ops.higher_order.cond(torch.tensor(True), lambda x: x @ x.T, lambda x: -x @ x.T, (a,))
