import math
import pydoc
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import close, gradient, leaf, random, recording
from torch.autograd import gradcheck
from torch.func import jacfwd, jacrev

import extautograd as ea


def slope(fn, x, **settings):
    return gradient(ea.finite_difference(fn, **settings), leaf(x)).numpy()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_several_inputs_and_outputs(dtype):
    def fn(a, x):
        return a @ x**2, (abs(x) ** 2).sum() * abs(a[0])

    f, inputs = ea.finite_difference(fn), (random(3, 2), random(2, dtype=dtype))
    assert gradcheck(f, inputs, check_forward_ad=True)
    got, want = f(*inputs), fn(inputs[0].to(dtype), inputs[1])
    weights = [torch.randn_like(y) for y in want]
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (got, want)))


def test_a_given_step_is_absolute_and_central():
    close(slope(lambda x: x**3, [2.0, 100.0], step=0.5), [12.25, 30000.25])
    x = leaf(2.0)
    close(gradient(lambda x: ea.FiniteDifference.apply(lambda x: x**3, 0.5, x), x), 12.25)


def test_steps_by_element_and_by_argument():
    f = ea.finite_difference(lambda x, y, z: x**3 + y**3 + z**3, step={0: [1, 2], 1: 3})
    inputs = leaf([0.0, 0.0]), leaf([0.0, 0.0]), leaf([1.0, 1.0])
    close(
        torch.stack(torch.autograd.grad(f(*inputs).sum(), inputs)), [[1, 4], [9, 9], [3, 3]], 1e-9
    )


def test_float32_inside_works_when_declared_or_returned():
    close(slope(np.square, 1.0, dtype=np.float32), 2, 1e-4)
    close(slope(lambda x: x.astype(np.float32) ** 2, [1.0, 3.0]), [2, 6], 1e-4)


def test_a_zero_from_rounding_is_not_silent():
    def pixels(x):
        return np.round(255 * np.sin(x)) / 255

    with pytest.warns(ea.EstimateWarning, match=r"No probe of x\[0\].* of pixels.*leave step= out"):
        slope(pixels, [0.7, 0.8], step=1e-6)
    close(slope(pixels, 0.7, step=0.2), np.cos(0.7), 0.02)


def test_a_step_lost_in_rounding_is_refused():
    with pytest.raises(ValueError, match=r"x = 1e\+12 cannot be moved.*larger step"):
        slope(lambda x: x**2, 1e12, step=1e-6)


def test_the_step_is_measured_after_rounding():
    assert slope(lambda x: 2 * x, 1e12, step=3e-4) == 2


@pytest.mark.parametrize("x", [0.0, 1e-9, 0.5, 1.0])
@pytest.mark.parametrize("step", [None, 0.1, 5.0])
def test_probes_stay_in_bounds_and_keep_second_order(x, step):
    fn = recording(lambda x: 3 * np.clip(x, 0, 1) + x**2)
    close(slope(fn, x, bounds=(0, 1), step=step), 3 + 2 * x, 1e-8)
    assert all(0 <= probe <= 1 for (probe,) in fn.calls)


def test_bounds_by_element_and_by_argument():
    fn = recording(lambda x, y: x**2 * y)
    x, y = leaf([0.0, 3.0]), leaf(-1.0)
    f = ea.finite_difference(fn, bounds={0: ([0, 1], np.array([2, 3])), 1: (None, -1)})
    f(x, y).sum().backward()
    close(x.grad, [0, -6], 1e-8)
    close(y.grad, 9, 1e-8)
    assert all(a[0] >= 0 and a[1] <= 3 and b <= -1 for a, b in fn.calls)


def test_narrow_bounds_set_the_scale():
    close(slope(np.sin, 1e6 + 0.5, bounds=(1e6, 1e6 + 1)), np.cos(1e6 + 0.5), 1e-9)


@pytest.mark.parametrize("inside", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_input_clamped_to_a_bound_is_on_it(dtype, inside):
    fn, x = recording(np.square), torch.ones(1, dtype=dtype).clamp(max=0.1).requires_grad_()
    close(gradient(ea.finite_difference(fn, bounds=(0, 0.1), dtype=inside), x), [0.2], 1e-4)
    assert all(float(probe[0]) <= 0.1 for (probe,) in fn.calls)


@pytest.mark.parametrize("value", [1.5, np.nan])
def test_an_input_out_of_bounds_never_reaches_fn(value):
    with pytest.raises(ValueError, match=r"x\[1\] = (1.5|nan) is outside its bounds \(0, 1\)"):
        ea.finite_difference(lambda x: pytest.fail("called"), bounds=(0, 1))(leaf([0.5, value]))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_at_a_probe_names_the_element_and_the_way_out():
    words = r"NaN at x\[2\] = -1e-06, a probe beside 0\. If x\[2\] cannot be negative, pass bounds"
    with pytest.raises(ValueError, match=words):
        slope(lambda x: x**1.5, [1.0, 1.0, 0.0], step=1e-6)
    with pytest.raises(ValueError, match="not finite at the input itself"):
        slope(np.sqrt, -1.0)
    with pytest.raises(ValueError, match=r"x\[1\] is not finite"):
        slope(lambda x: np.tanh(x), [1.0, np.inf])


def test_an_exception_at_a_probe_says_where():
    with pytest.raises(ValueError, match=r"math domain|nonnegative") as caught:
        slope(lambda x: math.sqrt(x), 0.0)
    assert "a probe beside 0" in caught.value.__notes__[0]


def test_an_output_that_changes_form_is_refused():
    with pytest.raises(ValueError, match="or shapes at a probe"):
        slope(lambda x: x[x >= 1], [1.0, 2.0])
    with pytest.raises(ValueError, match="complex numbers at a probe"):
        slope(np.emath.sqrt, 0.0)


@pytest.mark.parametrize("batch", [(1,), (6,), (5, 7)])
def test_calls_do_not_grow_with_the_batch(batch):
    fn, x = (
        recording(lambda p: np.sin(p).prod(-1)),
        (random(*batch, 4).detach() + 5).requires_grad_(),
    )
    got = gradient(ea.finite_difference(fn, batch_dims=len(batch), step=1e-5), x)
    close(got, gradient(lambda p: p.sin().prod(-1), x), 1e-8)
    assert len(fn.calls) == 1 + 2 * 4


def test_one_sample_at_a_time():
    buffer = np.empty(2)

    def fn(p, k):
        assert p.shape == (3,) and k.shape == ()
        buffer[:] = p[k] ** 2, p.sum()
        return buffer

    f = ea.finite_difference(fn, batch_dims=2, vectorized=False)
    x, k = random(2, 4, 3), torch.randint(3, (2, 4))
    want = torch.stack([x.gather(-1, k[..., None])[..., 0] ** 2, x.sum(-1)], -1)
    close(f(x, k), want)
    close(gradient(lambda x: f(x, k), x), torch.autograd.grad(want.sum(), x)[0], 1e-8)


def test_samples_take_their_own_side_at_a_bound():
    close(slope(np.square, [0.0, 0.5, 1.0], batch_dims=1, bounds=(0, 1), step=0.1), [0, 1, 2])


def test_an_empty_batch():
    f = ea.finite_difference(lambda p: p.sum(-1), batch_dims=1)
    assert gradient(f, random(0, 3)).shape == (0, 3)


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_a_whole_jacobian_costs_no_more_calls(jacobian):
    fn, x = recording(lambda x, y: np.outer(x, y) ** 2), leaf([1.0, 2.0, 3.0])
    got = jacobian(ea.finite_difference(fn, step=1e-5))(x, x.detach())
    close(got, jacobian(lambda x, y: x.outer(y) ** 2)(x, x.detach()), 1e-8)
    assert len(fn.calls) == 1 + 2 * 3


@pytest.mark.parametrize("step", [None, 1e-5])
def test_memory_does_not_grow_as_the_jacobian_does(step):
    def peak(inputs):
        x, f = leaf(np.linspace(1, 2, inputs)), lambda x: np.full(4000, np.sin(x).sum())
        y = ea.finite_difference(f, step=step, progress=False)(x)
        tracemalloc.start()
        y.sum().backward()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(60) - peak(30) < 30 * 4000 * 8 / 3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        *(({"step": bad}, "step must be positive") for bad in (0, -1, np.nan, np.inf)),
        *(({"step": bad}, "step must be a real number") for bad in ("auto", 1j)),
        ({"step": [1, 2]}, r"step has shape \(2,\)"),
        ({"step": {1: 0.1}}, "entry for 1"),
        ({"bounds": (1, 0)}, "low <= high"),
        ({"bounds": 1}, r"must be \(low, high\)"),
        ({"bounds": (1, 1)}, "leave no room"),
        ({"batch_dims": -1}, "batch_dims must be an integer from 0"),
        ({"batch_dims": 2}, "share their first 2 axes"),
        ({"batch_dims": 1}, r"output 0 of sum has shape \(\)"),
    ],
)
def test_bad_settings(settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        slope(np.sum, [1.0, 1.0, 1.0], **settings)


def test_apply_checks_as_the_wrapper_does():
    with pytest.raises(ValueError, match="step must be positive"):
        ea.FiniteDifference.apply(np.sin, 0.0, random(2))
    with pytest.raises(TypeError, match="fn must be a function"):
        ea.FiniteDifference.apply(random(2), None)


def test_complex_inputs_cannot_have_bounds():
    with pytest.raises(TypeError, match="complex, and cannot have bounds"):
        ea.finite_difference(np.sin, bounds=(0, 1))(random(2, dtype=torch.complex128))


def test_help_shows_the_shared_keywords():
    text = pydoc.render_doc(ea.finite_difference, renderer=pydoc.plaintext)
    assert "bounds=None" in text and "max_calls=100000" in text
