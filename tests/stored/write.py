"""Store one of everything that pickles: `python tests/stored/write.py FILE`.

Run it with a release installed, and name the file after the format that the release writes.
"""

import inspect
import json
import sys
from pathlib import Path

import numpy as np
import stored_model as model
import torch
from scipy.sparse import eye_array

import extautograd as ea


def everything():
    x = torch.tensor([[0.3, 0.7], [0.2, 0.5]], dtype=torch.float64, requires_grad=True)
    shared = {"batch_dims": 1, "vectorized": False, "max_calls": 5000, "seed": 1}
    wrappers = {
        "external": ea.external(model.sine, vjp=model.sine_rule, jvp=model.sine_rule),
        "external in float32": ea.external(model.sine, vjp=model.sine_rule, dtype=np.float32),
        "decorated": model.decorated,
        "given step": ea.finite_difference(model.sine, step={0: 1e-5}, **shared),
        "searched step": ea.finite_difference(model.sine, **shared),
        "given width": ea.smoothed(model.sine, width=0.01, directions=4, **shared),
        "searched width": ea.smoothed(model.sine, **shared),
        "fitted": ea.surrogate(model.sine, **shared),
        "modelled": ea.surrogate(model.sine, model=torch.sin),
        "method": model.Layer(),
        "hvp": ea.external(model.sine, vjp=model.sine_rule, hvp=model.sine_hvp),
        "estimated hvp": ea.external(model.sine, vjp=model.sine_rule, hvp="estimate"),
        "state": ea.external(model.sine_and_cosine, vjp=model.state_rule, has_state=True),
        "implicit": ea.implicit(model.sine, model.residual, batch_dims=1, tolerance=1e-6),
        "sparse implicit": ea.implicit(model.sine, model.residual, sparsity=eye_array(4)),
        "C": ea.differentiate_c(model.C_SINE, "sine", outputs=2),
    }
    for f in wrappers.values():
        f(x).sum().backward()
    wrappers["cpp"] = ea.cpp.finite_difference(model.sine, step=1e-5)
    wrappers["external"].note = "set by the user"
    curved = ea.surrogate(model.rounded_wave, batch_dims=1, seed=1)
    grid = torch.linspace(-1, 1, 64, dtype=torch.float64, requires_grad=True)
    curved(grid).sum().backward()
    return {
        "wrappers": wrappers,
        "curved": curved,
        "diagnosis": ea.diagnose(model.sine, x.detach(), seed=0),
        "estimate": ea.finite_difference(model.sine).estimate(x),
        "report": ea.check(model.no_jvp, x),
        "breaks": ea.find_breaks(model.cut, x),
        "decorator": ea.finite_difference(step=1e-5),
        "decorators": [ea.external(vjp=model.sine_rule), ea.smoothed(width=0.01), ea.surrogate()],
        "warning": ea.EstimateWarning("doubtful"),
        "names": public_names(),
    }


def public_names():
    names = {name: getattr(ea, name) for name in ea.__all__ if name != "cpp"}
    return names | {f"cpp.{name}": getattr(ea.cpp, name) for name in ea.cpp.__all__}


def parameters(function):
    """`[name, kind, is required]` for each parameter but `**keywords`."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, p.default is p.empty] for p in found if p.kind != p.VAR_KEYWORD]


def signatures():
    from extautograd.course import exercises, listing, style

    course = {f.__name__: f for f in (exercises.grade, listing.show_cpp, style.use_style)}
    names = public_names() | course
    return {name: parameters(f) if inspect.isfunction(f) else [] for name, f in names.items()}


if __name__ == "__main__":
    path = Path(sys.argv[1])
    # A break stores the name of its file, which should not depend on where the checkout is.
    model.cut.__code__ = model.cut.__code__.replace(co_filename="stored_model.py")
    torch.save(everything(), path)
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in signatures().items())
    path.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
