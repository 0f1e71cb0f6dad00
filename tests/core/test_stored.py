"""What was stored with a release opens whole, and what was written against one still runs.

`stored/write.py` makes `everything-*.pt`, and the signatures in the `.json` beside it.
"""

import io
import json
import pickle
import pickletools
import subprocess
import sys

import numpy as np
import pytest
import stored_model
import torch
import write
from helpers import ROOT, close, gradient, leaf

import extautograd as ea
from extautograd.core import stored

FOLDER = ROOT / "tests/stored"
X = [[0.3, 0.7], [0.2, 0.5]]


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture(scope="module", params=["today", *sorted(p.name for p in FOLDER.glob("every*.pt"))])
def loaded(request):
    if request.param == "today":
        return saved_and_loaded(write.everything())
    return torch.load(FOLDER / request.param, weights_only=False)


def test_wrappers_keep_their_gradients_and_settings(loaded):
    wrappers = loaded["wrappers"]
    for name, f in wrappers.items():
        if name != "cpp":
            close(gradient(f, leaf(X)), np.cos(X), 0.1 if name == "fitted" else 0.01)
    with pytest.raises(ValueError, match="outside its bounds"):
        wrappers["decorated"](leaf([2.0]))
    assert wrappers["external"].note == "set by the user"
    assert wrappers["decorated"].__name__ == "decorated"
    assert wrappers["method"].wrapped.__wrapped__.__self__ is wrappers["method"]
    x = leaf(X).detach()
    close(torch.func.jvp(wrappers["external"], (x,), (x,))[1], x * x.cos())
    close(wrappers["external in float32"](x), np.sin(np.float32(X)).astype(float), 0)
    close(loaded["decorator"](np.square).estimate(x).step, np.full((2, 2), 1e-5), 0)


def test_the_cpp_wrapper_keeps_its_gradient(loaded):
    close(gradient(loaded["wrappers"]["cpp"], leaf(X)), np.cos(X), 1e-9)


def test_a_fitted_surrogate_is_not_fitted_again(loaded, monkeypatch):
    monkeypatch.setattr("extautograd.estimate.stand_in.fit", lambda *_: pytest.fail("it was"))
    grid = torch.linspace(-1, 1, 64, dtype=torch.float64, requires_grad=True)
    close(gradient(saved_and_loaded(loaded["wrappers"]["fitted"]), leaf(X)), np.cos(X), 0.1)
    if "curved" in loaded:  # Format 1's file has none.
        close(gradient(saved_and_loaded(loaded["curved"]), grid), 3 * (3 * grid).cos(), 0.15)


def test_a_seed_is_kept(loaded):
    f = saved_and_loaded(loaded["wrappers"]["given width"])
    new = ea.smoothed(stored_model.sine, width=0.01, directions=4, batch_dims=1, seed=1)
    f.reset()
    assert torch.equal(gradient(f, leaf(X)), gradient(new, leaf(X)))


def test_what_format_2_added():
    loaded = torch.load(FOLDER / "everything-format2.pt", weights_only=False)
    x = leaf(X[0])
    for name in ("hvp", "estimated hvp"):
        f = loaded["wrappers"][name]
        close(
            torch.autograd.functional.hessian(lambda x, f=f: f(x).sum(), x), -x.sin().diag(), 1e-6
        )
    for decorator in loaded["decorators"]:
        close(gradient(decorator(stored_model.sine), x), x.cos(), 0.01)


def test_reports_keep_their_contents(loaded):
    diagnosis, estimate, report = loaded["diagnosis"], loaded["estimate"], loaded["report"]
    assert diagnosis.smooth and "ea.finite_difference(sine, seed=0)" in str(diagnosis)
    close(gradient(diagnosis.recommended, leaf(X)), np.cos(X), 1e-9)
    close(estimate.jacobian.reshape(4, 4), np.diag(np.cos(X).ravel()), 1e-9)
    assert estimate.error.max() < 1e-9 and estimate.step.shape == (2, 2) and estimate.calls > 8
    assert report.ok and "no jvp" in str(report)
    assert isinstance(report.forward.error, NotImplementedError)
    assert [found.operation for found in loaded["breaks"]] == ["detach"]
    assert "x.detach() * x" in str(loaded["breaks"]) and loaded["breaks"].unreached == []


def test_public_names_that_were_stored_are_todays(loaded):
    assert type(loaded["warning"]) is ea.EstimateWarning
    assert loaded["names"].items() <= write.public_names().items()


def test_wrappers_of_a_ufunc_keep_their_bounds():
    wrappers = torch.load(FOLDER / "wrappers-format1.pt", weights_only=False)  # Each wraps np.sin.
    assert set(wrappers) == {"finite_difference", "smoothed", "fitted", "modelled"}
    for f in wrappers.values():
        close(gradient(f, leaf(X[0])), np.cos(X[0]), 0.02)
        with pytest.raises(ValueError, match="outside its bounds"):
            f(leaf([2.0, 2.0]))


def test_an_old_file_opens_before_the_library_is_imported():
    program = (
        f"import torch; torch.load({str(FOLDER / 'wrappers-format1.pt')!r}, weights_only=False)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_pickle_names_one_function_of_the_library():
    everything = write.everything()
    objects = [
        everything[name] for name in ("wrappers", "diagnosis", "estimate", "report", "breaks")
    ]
    operations = pickletools.genops(pickle.dumps(objects, protocol=2))
    named = {argument for operation, argument, _ in operations if operation.name == "GLOBAL"}
    assert {name for name in named if "extautograd" in name} == {"extautograd.core.stored restore"}


def test_a_pickle_from_a_newer_version_is_refused(monkeypatch):
    f = ea.finite_difference(np.sin)
    with monkeypatch.context() as newer:
        newer.setattr(stored, "VERSION", stored.VERSION + 1)
        pickles = [pickle.dumps(f)]
        newer.setattr(type(f), "_kind", "wrapper of the future")
        pickles.append(pickle.dumps(f))
    for data in pickles:
        with pytest.raises(pickle.UnpicklingError, match=r"newer version.*Upgrade"):
            pickle.loads(data)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.json")), ids=lambda path: path.stem)
def test_every_released_signature_is_still_accepted(path):
    today = write.signatures()
    for name, then in json.loads(path.read_text()).items():
        now = today[name]
        assert [p for p in then if p not in now] == [], name
        assert not any(required for *_, required in (p for p in now if p not in then)), name
        old, new = ([p[0] for p in side if p[1] != "KEYWORD_ONLY"] for side in (then, now))
        assert new[: len(old)] == old, name
