"""Tensors in containers and keywords, and results in containers, against plain torch."""

import collections
import dataclasses
import functools
import types

import loky
import numpy as np
import pytest
import scipy.optimize
import torch
from helpers import close, gradient, leaf, random
from torch import nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, jacfwd, jacrev, vmap

import extautograd as ea

Motion = collections.namedtuple("Motion", "period energy")


@dataclasses.dataclass(frozen=True, slots=True)
class Spring:
    stiffness: object
    name: str = "steel"


def motion(spring, body, *, reach, sign=1):
    """Linear, so that every wrapper is exact."""
    assert spring.name == "steel" and body["notes"] == [1, "two"]
    first, second = body["masses"]
    period = 2 * spring.stiffness + 3 * first[0] - first[1]
    return Motion(period, {"total": sign * 5 * reach + second, "spring": Spring(7 * second)})


def run(f, p):
    found = f(Spring(p[0]), {"masses": [p[1:3], p[3]], "notes": [1, "two"]}, reach=p[4], sign=-1)
    assert type(found) is Motion and found.energy["spring"].name == "steel"
    return torch.stack([found.period, found.energy["total"], found.energy["spring"].stiffness])


def motion_vjp(grad, output, spring, body, *, reach, sign):
    assert type(output) is Motion and isinstance(reach, np.ndarray)
    total = grad.energy["total"]
    masses = grad.period * np.array([3, -1]), total + 7 * grad.energy["spring"].stiffness
    return {"stiffness": 2 * grad.period}, {"masses": masses}, {"reach": sign * 5 * total}


def motion_jvp(tangent, output, spring, body, *, reach, sign):
    spring, body, named = tangent
    return motion(Spring(spring.stiffness), body | {"notes": [1, "two"]}, sign=sign, **named)


WRAPPERS = {
    "external": functools.partial(ea.external, vjp=motion_vjp, jvp=motion_jvp),
    "finite_difference": ea.finite_difference,
    "smoothed": ea.smoothed,
    "surrogate": ea.surrogate,
    "model": functools.partial(ea.surrogate, model=motion),
}


@pytest.mark.parametrize("transform", [jacrev, jacfwd, lambda f: vmap(jacrev(f))])
@pytest.mark.parametrize("name", WRAPPERS)
def test_every_wrapper_takes_and_returns_structures(name, transform):
    p = random(5) if transform in (jacrev, jacfwd) else random(2, 5)
    ours, truth = (functools.partial(run, f) for f in (WRAPPERS[name](motion), motion))
    close(transform(ours)(p), transform(truth)(p), 1e-4)


def test_in_cpp():
    p = random(5)
    got, want = (
        gradient(lambda p, f=f: run(f, p), p) for f in (ea.cpp.finite_difference(motion), motion)
    )
    close(got, want, 1e-6)


def test_on_other_processes():
    @dataclasses.dataclass
    class Local:
        x: object

    with loky.ProcessPoolExecutor(1) as pool:
        f = ea.finite_difference(lambda own: Local(own.x**2), executor=pool, step=0.5)
        close(gradient(lambda x: f(Local(x)).x, leaf([3.0])), [6])


@pytest.mark.parametrize("kind", [tuple, list, lambda pair: Motion(*pair)])
def test_the_derivative_of_a_lone_sequence_stands_bare(kind):
    f = ea.external(
        lambda pair: pair[0] * pair[1],
        vjp=lambda g, y, pair: kind([g * pair[1], g * pair[0]]),
        jvp=lambda t, y, pair: t[0] * pair[1] + t[1] * pair[0],
        hvp=lambda t, g, y, pair: kind([g * t[1], g * t[0]]),
    )
    inputs = random(2), random(2)
    assert gradcheck(lambda *pair: f(kind(pair)), inputs, check_forward_ad=True)
    assert gradgradcheck(lambda *pair: f(kind(pair)), inputs, check_fwd_over_rev=True)


def test_a_keyword_that_is_constant_needs_no_entry():
    f = ea.external(lambda x, scale: x * scale, vjp=lambda g, y, x, scale: g * scale)
    close(gradient(lambda x: f(x, scale=torch.tensor(3.0)), leaf(1.0)), 3)
    with pytest.raises(RuntimeError, match=r"None as the derivative of scale.*dict by name"):
        f(leaf(1.0), scale=leaf(3.0)).backward()


def test_the_callers_containers_are_left_alone_and_kept_as_they_were():
    @dataclasses.dataclass
    class Checked:
        x: object
        weights: object

        def __post_init__(self):
            self.twice = 2 * self.x.clone()  # Raises on an array.

    def fn(own):
        y, own.x = own.x * own.weights + own.twice, None
        return y

    x = leaf([1.0])
    given = Checked(x, np.array([5.0]))
    y = ea.finite_difference(fn)(given)
    given.weights[0] = 0
    assert given.x is x
    close(torch.autograd.grad(y, x)[0], [7], 1e-8)


def test_a_generator_beside_a_tensor_in_a_dataclass_is_replayed():
    f = ea.finite_difference(lambda a, b: a.stiffness * a.name.uniform() * b.name.uniform())
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    got = gradient(lambda x: f(Spring(x, rng), Spring(0, rng)), leaf(1.0))
    close(got, twin.uniform() * twin.uniform(), 1e-8)


def test_a_dataclass_that_refers_back_to_itself():
    Node = dataclasses.make_dataclass("Node", ["value", "parent"], eq=False)
    node = Node(2.0, None)
    node.parent = node
    close(
        gradient(lambda x: ea.finite_difference(lambda x, n: x * n.value)(x, node), leaf(1.0)),
        2,
        1e-8,
    )


def test_lists_of_numbers_are_still_arrays_and_a_dicts_order_does_not_matter():
    def fn(x):
        items = [("a", [x, 2 * x]), ("b", (3 * x, 4 * x))]
        return dict(items if x >= 1 else items[::-1])

    found = jacrev(ea.finite_difference(fn))(leaf(1.0))
    close(torch.cat([found["a"], found["b"]]), [1, 2, 3, 4], 1e-8)


def test_a_result_class_of_scipy():
    f = ea.finite_difference(lambda a: scipy.optimize.OptimizeResult(x=3 * a, message="done"))
    assert f(leaf(1.0))["message"] == "done"
    close(gradient(lambda a: f(a)["x"], leaf(1.0)), 3, 1e-8)


def test_keys_that_change_are_refused():
    def fn(x):
        return {"a" if x >= 1 else "b": x}

    with pytest.raises(ValueError, match="other keys or shapes at a probe"):
        ea.finite_difference(fn, step=0.1)(leaf(1.0))["a"].backward()
    for f in (vmap(ea.external(fn)), vmap(ea.finite_difference(fn))):
        with pytest.raises(ValueError, match="same structure for every sample"):
            f(torch.tensor([0.0, 2.0]))


@pytest.mark.parametrize(
    ("key", "path"),
    [
        (0, r"spring\.stiffness"),
        ("body", r"body\['masses'\]\[0\]\[0\]"),
        ("body['masses'][1]", r"body\['masses'\]\[1\]"),
        ("reach", "reach"),
    ],
)
def test_settings_and_messages_name_an_element_by_its_path(key, path):
    with pytest.raises(ValueError, match=f"^{path} = -1 is outside its bounds"):
        run(ea.finite_difference(motion, bounds={key: (0, None)}), -torch.ones(5))


def test_estimate_and_diagnose_take_structures():
    def fn(own):
        return {"area": own["width"] * own["height"]}

    given = {"width": leaf(2.0), "height": leaf(3.0)}
    close(ea.finite_difference(fn).estimate(given).jacobian["area"]["own['width']"], 3, 1e-8)
    assert ea.diagnose(fn, given).method == "finite_difference"


def test_the_reference_function_takes_them_too():
    def f(k):
        return ea.FiniteDifference.apply(lambda own: {"y": own["k"] ** 2}, 0.1, {"k": k})["y"]

    close(gradient(f, leaf(3.0)), 6)


def dual(f):
    def call(x):
        with forward_ad.dual_level():
            return f(forward_ad.make_dual(x.detach(), x.detach()))

    return call


@pytest.mark.parametrize("wrap", [ea.external, ea.finite_difference])
@pytest.mark.parametrize("mode", [lambda f: f, grad, jacfwd, dual])
@pytest.mark.parametrize("read", [lambda k: k.item(), lambda k: k, lambda k: k.data.numpy()])
def test_a_trainable_tensor_read_from_an_object_is_refused(wrap, mode, read):
    f = wrap(lambda x, model: read(model.parts["a"][0]))
    with pytest.raises(TypeError, match=r"reads a tensor of shape \(\).*dict or dataclass"):
        mode(lambda k: f(torch.ones(()), types.SimpleNamespace(parts={"a": [k]})))(leaf(2.0))


@pytest.mark.parametrize(
    ("hide", "read"),
    [
        (lambda k: types.MappingProxyType({"k": k}), lambda box: box["k"].item()),
        (lambda k: np.array([{"k": k}]), lambda box: box[0]["k"].item()),
        (lambda k: functools.partial(torch.Tensor.item, k), lambda box: box()),
        (lambda k: lambda: k.item(), lambda box: box()),
        (lambda k: {k}, lambda box: min(box).item()),
    ],
)
def test_and_from_anything_else_that_refers_to_it(hide, read):
    with pytest.raises(TypeError, match=r"reads a tensor .* at `\(lambda k"):
        ea.external(lambda x, box: read(box))(leaf(1.0), hide(leaf(2.0)))


def test_a_module_may_be_passed_if_its_weights_are_unread_or_frozen():
    class Model(nn.Linear):
        @ea.finite_difference
        def unread(self, x):
            return self.weight.shape[1] * x

        @ea.finite_difference
        def read(self, x):
            return self(torch.tensor(x)).detach().numpy()

    model, x = Model(2, 1).double(), random(2)
    close(gradient(model.unread, x), [2, 2], 1e-8)
    with pytest.raises(
        TypeError, match=r"read reads a tensor of shape \(1, 2\).* at `return self\("
    ):
        model.read(x)
    with torch.no_grad():
        close(model.read(x), model(x))
    close(gradient(model.requires_grad_(False).read, x), model.weight[0], 1e-8)
