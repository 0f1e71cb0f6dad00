"""tape.h with no Python in the process: every rule against mpmath, under the sanitizers."""

import os
import re
import shutil
import subprocess
from math import inf, nan

import mpmath as mp
import numpy as np
import pytest

from extautograd.compiled import cache
from extautograd.resources import NATIVE

ANY, POSITIVE, UNIT = [-7.3, -0.4, 1e-9, 0.6, 25.1], [1e-9, 0.6, 3.2, 40.5], [-0.999999, 1e-9, 0.6]
SAME_NAME = {"exp expm1 sin cos tan atan sinh cosh tanh asinh erf erfc": ANY}
SAME_NAME |= {"sqrt log log10 log1p": POSITIVE, "asin acos atanh": UNIT, "acosh": [1.000001, 1e200]}
# Each expression in u and v, with the same in mpmath and the values of u to try. v is 1.7.
RULES = {
    f"{name}(u)": (lambda u, v, name=name: getattr(mp, name)(u), points)
    for names, points in SAME_NAME.items()
    for name in names.split()
} | {
    "u + v * u - v / u": (lambda u, v: u + v * u - v / u, ANY),
    "(u += v, u *= v, u -= +v, u /= -v)": (lambda u, v: ((u + v) * v - v) / -v, ANY),
    "(u++, ++u, v--, --v, u * v)": (lambda u, v: (u + 2) * (v - 2), ANY),
    "fabs(u)": (lambda u, v: abs(u), ANY),
    "cbrt(u)": (lambda u, v: mp.sign(u) * mp.cbrt(abs(u)), ANY),
    "exp2(u)": (lambda u, v: 2**u, ANY),
    "exp10(u)": (lambda u, v: 10**u, ANY),
    "(sincos(u * v, &u, &v), u + 2 * v)": (lambda u, v: mp.sin(u * v) + 2 * mp.cos(u * v), ANY),
    "log2(u)": (lambda u, v: mp.log(u, 2), POSITIVE),
    "lgamma(u)": (lambda u, v: mp.log(abs(mp.gamma(u))), ANY),
    "tgamma(u)": (lambda u, v: mp.gamma(u), ANY),
    "j0(u)": (lambda u, v: mp.besselj(0, u), ANY),
    "j1(u)": (lambda u, v: mp.besselj(1, u), ANY),
    "jn(3, u)": (lambda u, v: mp.besselj(3, u), ANY),
    "y0(u)": (lambda u, v: mp.bessely(0, u), POSITIVE),
    "y1(u)": (lambda u, v: mp.bessely(1, u), POSITIVE),
    "yn(3, u)": (lambda u, v: mp.bessely(3, u), POSITIVE),
    "pow(u, v)": (lambda u, v: u**v, POSITIVE),
    "pow(u, 3)": (lambda u, v: u**3, ANY),
    "atan2(u, v)": (mp.atan2, ANY),
    "hypot(u, v)": (mp.hypot, ANY),
    "fmax(u, v)": (max, ANY),
    "fmin(u, v)": (min, ANY),
    "fdim(u, v)": (lambda u, v: max(u - v, 0), ANY),
    "fmod(u, v)": (lambda u, v: u - int(u / v) * v, ANY),
    "remainder(u, v)": (lambda u, v: u - mp.nint(u / v) * v, ANY),
    "copysign(u, -v)": (lambda u, v: -abs(u), ANY),
    "nextafter(u, v)": (lambda u, v: u, ANY),
    "fma(u, v, u)": (lambda u, v: u * v + u, ANY),
    "ldexp(u, 3) + scalbn(v, -1)": (lambda u, v: 8 * u + v / 2, ANY),
    "scalbln(u, 2) + nexttoward(v, u)": (lambda u, v: 4 * u + v, ANY),
    "significand(u)": (lambda u, v: 2 * mp.frexp(u)[0], ANY),
    "remquo(u, v, &k)": (lambda u, v: u - mp.nint(u / v) * v, ANY),
    "frexp(u, &k)": (lambda u, v: mp.frexp(u)[0], ANY),
    "(u = modf(u, &v), u * v)": (lambda u, v: (u - int(u)) * int(u), ANY),
    "u * floor(v) + ceil(u)": (lambda u, v: u + mp.ceil(u), ANY),
}
# An expression, u and v, and the two slopes there. Where there is none, torch's convention.
EDGES = [
    ("sqrt(u)", 0, 1, inf, 0),
    ("sqrt(u)", -0.0, 1, inf, 0),
    ("sqrt(u)", -1, 1, nan, 0),
    ("cbrt(u)", 0, 1, inf, 0),
    ("log(u)", 0, 1, inf, 0),
    ("asin(u)", 1, 1, inf, 0),
    ("acosh(u)", 1, 1, inf, 0),
    ("tanh(u)", 1000, 1, 0, 0),
    ("fabs(u)", 0, 1, 0, 0),
    ("pow(u, v)", 0, 0, 0, 0),
    ("pow(u, v)", 0, 0.5, inf, 0),
    ("pow(u, v)", 0, 1, 1, 0),
    ("pow(u, v)", 0, 2, 0, 0),
    ("pow(u, v)", -2, 2, -4, nan),
    ("pow(u, 3)", 0, 1, 0, 0),
    ("hypot(u, v)", 0, 0, 0, 0),
    ("hypot(u, v)", 3e200, 4e200, 0.6, 0.8),
    ("atan2(u, v)", 0, 1e-200, 1e200, 0),
    ("fmax(u, v)", 2, 2, 0.5, 0.5),
    ("fmax(u, v)", nan, 2, 0, 1),
    ("fmin(u, v)", 2, nan, 1, 0),
    ("j1(u)", 0, 1, 0.5, 0),
]
# For each line "rule u v", it prints the value, both slopes forwards, and both backwards.
PROGRAM = """
#include <extautograd/detail/tape_math.h>
#include <extautograd/detail/tape_sweeps.h>
#include <stdio.h>

namespace c_source {
static int rule;
static void f(extautograd::Number *x, extautograd::Number *y) {
  extautograd::Number u = x[0], v = x[1];
  int k;
  switch (rule) { %s }
}
}

int main() {
  double x[2], y, dx[] = {1, 0, 0, 1}, dy[2], one = 1, grad[2];
  while (scanf("%%d %%lf %%lf", &c_source::rule, x, x + 1) == 3) {
    if (extautograd::Recording(c_source::f, 2, 1, x, &y, 1).fits()) return 1;
    const extautograd::Recording run(c_source::f, 2, 1, x, &y, 16);
    if (!run.fits() || !run.sweep_backwards(&one, grad)) return 1;
    if (!run.sweep_forwards(dx, dy) || !run.sweep_forwards(dx + 2, dy + 1)) return 1;
    printf("%%.17g %%.17g %%.17g %%.17g %%.17g\\n", y, dy[0], dy[1], grad[0], grad[1]);
  }
}
"""
FLAGS = ["-std=c++17", "-Wall", "-Wextra", "-Werror", f"-I{NATIVE}/include"]
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@pytest.fixture(scope="module", params=["default", "clang"])
def run(request, tmp_path_factory):
    """A function from an expression and points (u, v) to the rows that the program prints."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "clang":
            patch.setenv("CXX", shutil.which("clang++") or pytest.skip("there is no clang"))
        compiler = cache.find_compiler("C++")
    source = tmp_path_factory.mktemp("tape") / "rules.cpp"
    program = source.with_suffix("")
    source.write_text("int main() {}")
    try:
        compiler.run([*SANITIZE, str(source), "-o", str(program)])
    except RuntimeError:
        pytest.skip("the C++ compiler has no sanitizer libraries")
    cases = [f"case {k}: y[0] = {rule}; break;\n" for k, rule in enumerate(RULES)]
    source.write_text(PROGRAM % re.sub(r"(\w+)\(", r"\1_taped(", "".join(cases)))
    compiler.run([*FLAGS, *SANITIZE, str(source), "-o", str(program)])

    def rows(rule, points):
        lines = "".join(f"{list(RULES).index(rule)} {u!r} {v!r}\n" for u, v in points)
        environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}  # Some containers lack it.
        done = subprocess.run(program, input=lines, capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
        return np.array(done.stdout.split(), float).reshape(len(points), 5)

    return rows


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_against_mpmath(rule, run):
    truth, values = RULES[rule]
    points = [(u, 1.7) for u in values]
    for point, row in zip(points, run(rule, points), strict=True):
        with mp.workdps(340 if "erf" in rule else 60):  # erf(25) differs from 1 by 1e-276.
            u, v = map(mp.mpf, point)
            h = mp.mpf("1e-15")
            slopes = [
                (truth(u + h * u, v) - truth(u - h * u, v)) / (2 * h * u),
                (truth(u, v + h) - truth(u, v - h)) / (2 * h),
            ]
            want = [float(number) for number in (truth(u, v), *slopes, *slopes)]
        np.testing.assert_allclose(row, want, rtol=1e-12)


@pytest.mark.parametrize(("rule", "u", "v", "du", "dv"), EDGES)
def test_a_rule_at_its_edge(rule, u, v, du, dv, run):
    np.testing.assert_allclose(run(rule, [(u, v)])[0, 1:], [du, dv, du, dv], rtol=1e-15)


def test_no_rule_goes_untested():
    header = (NATIVE / "include/extautograd/detail/tape_rules.h").read_text()
    names = re.findall(r"^EXTAUTOGRAD_(?:RULE\(|DEFINE\(T, )(?!nan)(\w+),", header, re.M)
    assert len(names) > 40 and set(names) <= set(re.findall(r"\w+", " ".join(RULES)))
