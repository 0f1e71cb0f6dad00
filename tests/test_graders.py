"""Plausible wrong answers fail with the right hint. Each is a solution with one slip in it."""

import pytest
import torch

from extautograd.course.exercises import Todo, grade
from extautograd.resources import NOTEBOOKS

ANSWERS = {
    "01.mend": "pointer",
    "01.turn": "borrow_turned",
    "02.cube": "Cube",
    "02.matmul": "MatMul",
    "02.reciprocal": "Reciprocal",
    "03.features": "FEATURES_BACKWARD",
    "03.running_sum": "running_sum_vjp",
    "04.singular_values": "singular_values_backward",
    "04.growth_rate": "growth_rate_backward",
    "05.complex_step": "complex_step",
    "05.one_sided": "one_sided",
    "08.along_rays": "along_rays",
    "08.steepness": "steepness_penalty",
    "11.erfcx": "Erfcx",
    "11.row_vmap": "row_vmap",
}
SECOND_ORDER = "(4 * f(x + h) - f(x + 2 * h) - 3 * f(x)) / (2 * h)"
SLIPS = [
    ("01.mend", {"p.norm()": "p.norm().item()"}, "cut by item"),
    ("01.mend", {"torch.stack": "torch.tensor"}, "cut by tensor"),
    ("01.mend", {" / length": ""}, "The output is"),
    ("01.turn", {"rot90(B, 1,": "rot90(B, -1,"}, "wrong way"),
    ("01.turn", {"torch.rot90(B, 1, (1, 2))": "B"}, "shapes differ"),
    ("01.turn", {"torch.rot90(B, 1, (1, 2))": "B.mT"}, "mirrored"),
    ("01.turn", {".detach()": ""}, "appearances cancel"),
    ("01.turn", {" + (C - stand_in).detach()": ""}, "must see C"),
    ("08.along_rays", {"[1]": ""}, "only the second"),
    ("08.along_rays", {"[1]": "[0]"}, "model's output"),
    ("08.steepness", {", create_graph=True": ""}, "create_graph=True"),
    ("08.steepness", {"norm(dim=-1)": "norm()"}, "last axis"),
    ("11.erfcx", {"return tangent_x * slope": "return tangent_x / slope"}, "Forward mode: wrong"),
    ("11.erfcx", {"x.double()": "x"}, "bfloat16"),
    ("11.erfcx", {"ctx.save_for_forward(*inputs, output)": ""}, "call save_for_forward"),
    ("11.erfcx", {"*ctx.saved_tensors": "ctx.saved_tensors[0], ctx.saved_tensors[1]"}, "once"),
    ("01.turn", {"stand_in + (C - stand_in).detach()": "0.001 * stand_in + C"}, "exactly C's"),
    ("11.erfcx", {"in_dims[0]": "0"}, "vmap: wrong"),
    ("11.erfcx", {"return grad_y * slope": "return -grad_y * slope"}, "sign is wrong"),
    ("11.row_vmap", {"x.movedim(in_dims[0], 0)), 0": "x), in_dims[0]"}, "across samples"),
    ("11.row_vmap", {")), 0": "))"}, "Return a pair"),
    ("02.cube", {"grad_y * 3": "3"}, "ignores the incoming gradient"),
    ("02.cube", {"grad_y * 3": "grad_y"}, "0.3333 times"),
    ("02.cube", {"return x**3": "return x**2"}, "The output is"),
    ("02.cube", {"return grad_y * 3 * x**2": "pass"}, "returned None"),
    ("02.cube", {"grad_y * 3": "grad_y.mul_(3)"}, "in place"),
    (
        "02.cube",
        {"backward(x)": "backward(3 * x**2)", "y * 3 * x**2": "y * x"},
        "hidden from autograd",
    ),
    ("02.cube", {"y * 3 * x**2": "y * 3 * x * x.detach()"}, "second derivative is wrong"),
    ("02.cube", {"(x,) =": "x ="}, "saved_tensors is a tuple"),
    ("02.reciprocal", {"return y": "return 1 / z"}, "the very tensor that forward returns"),
    ("03.running_sum", {"[:, ::-1]": "[::-1]", "axis=1": "axis=0"}, "down the columns"),
    ("04.growth_rate", {"torch.dot(w, v)": "w.norm() / v.norm()"}, "not by their lengths"),
    ("02.matmul", {"b.T": "b"}, "shapes do not fit"),
    ("02.matmul", {"grad_y @ b.T, a.T @ grad_y": "a.T @ grad_y, grad_y @ b.T"}, "in their order"),
    ("02.matmul", {"a.T @ grad_y": "None"}, "None where b needs"),
    ("02.reciprocal", {"slope.conj()": "slope"}, "conjugate is missing"),
    ("02.reciprocal", {"grad_y * slope.conj()": "(grad_y * slope).conj()"}, "slope alone"),
    ("02.reciprocal", {"-(y**2)": "y**2"}, "sign is wrong"),
    ("03.features", {"grad_features[j][i]": "grad_features[i][j]"}, "index it [j][i]"),
    ("03.features", {"[i] = ": "[i] += "}, "not +="),
    ("03.features", {"grad_out[i][0] * ": ""}, "ignores the incoming gradient"),
    ("03.features", {"grad_out[i][0]": "grad_out[i][j]"}, "m x 1"),
    ("03.features", {"j < n": "j <= n"}, "writes outside"),
    ("03.features", {"params[i][j];": "params[i][j]"}, "error: expected"),
    ("03.running_sum", {"[:, ::-1]": ""}, "wrong way"),
    ("03.running_sum", {"axis=1)[:, ::-1]": "axis=1)"}, "Flip them back"),
    ("03.running_sum", {"axis=1)[:, ::-1]": ")"}, "has shape (15,)"),
    ("04.singular_values", {"torch.diag(grad_s) @ ": ""}, "ignores the incoming gradient"),
    ("04.singular_values", {"@ Vh": "@ Vh.T"}, "already transposed"),
    ("04.growth_rate", {"outer(w, v)": "outer(v, w)"}, "transpose"),
    ("04.growth_rate", {" / torch.dot(w, v)": ""}, "any scale"),
    ("04.growth_rate", {"(w, v)": "(v, v)"}, "symmetric matrix only"),
    ("05.complex_step", {".imag": ""}, "take .imag"),
    ("05.complex_step", {".imag": ".real"}, "real part"),
    ("05.complex_step", {" / h": ""}, "Divide it by h"),
    ("05.complex_step", {"f(x + 1j * h).imag": "(f(x + h) - f(x))"}, "rounded away"),
    ("05.one_sided", {SECOND_ORDER: "(f(x + h) - f(x)) / h"}, "shrinks only as h"),
    ("05.one_sided", {SECOND_ORDER: "(f(x + 2 * h) - f(x)) / (2 * h)"}, "slope at x + h"),
    ("05.one_sided", {SECOND_ORDER: "(f(x + h) - f(x - h)) / (2 * h)"}, "called below x"),
    ("05.one_sided", {"/ (2 * h)": "/ step"}, "raised NameError"),
]


def solution(exercise, slips=()):
    source = (NOTEBOOKS / "solutions" / f"{exercise.replace('.', '_')}.py").read_text()
    for right, wrong in dict(slips).items():
        assert right in source
        source = source.replace(right, wrong)
    namespace = {}
    exec(source, namespace)
    return namespace[ANSWERS[exercise]]


@pytest.mark.parametrize(("exercise", "slips", "hint"), SLIPS)
def test_a_slip_earns_its_hint(exercise, slips, hint, capsys):
    grade(exercise, solution(exercise, slips))
    verdict = capsys.readouterr().out
    assert verdict.startswith(f"{exercise}: wrong. ") and hint in verdict


def test_a_vjp_may_return_a_tuple_of_one(capsys):
    grade("03.running_sum", lambda *args: (solution("03.running_sum")(*args),))
    assert "passed" in capsys.readouterr().out


def test_every_exercise_has_slips():
    names = {path.stem.replace("_", ".", 1) for path in NOTEBOOKS.glob("solutions/*.py")}
    assert names == {exercise for exercise, _, _ in SLIPS}


@pytest.mark.parametrize("exercise", ANSWERS)
def test_nonsense_gets_a_verdict_and_grading_leaves_no_trace(exercise, capsys):
    state = torch.get_rng_state()
    for nonsense in (None, lambda *args: "text", lambda *args: float("nan")):
        grade(exercise, nonsense)
        assert ": wrong. " in capsys.readouterr().out
    grade(exercise, solution(exercise))
    assert capsys.readouterr().out == f"{exercise}: passed.\n"
    assert torch.equal(state, torch.get_rng_state())


def test_a_half_done_answer_is_not_attempted(capsys):
    answer = solution("02.cube")

    def backward(ctx, grad):
        raise Todo

    answer.backward = staticmethod(backward)
    grade("02.cube", answer)
    assert capsys.readouterr().out == "02.cube: not attempted yet.\n"


@pytest.mark.parametrize("name", ["02.nothing", "99.cube", "cube"])
def test_an_unknown_exercise(name, capsys):
    grade(name, None)
    assert "no such exercise" in capsys.readouterr().out
