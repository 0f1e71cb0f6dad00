"""The first build of `ea.cpp` beside that of a usual small extension, and a cached load."""

import os
import subprocess
import sys
import tempfile

PEER = """
#include <torch/extension.h>
using namespace torch::autograd;

struct Twice : Function<Twice> {
  static at::Tensor forward(AutogradContext *, const at::Tensor &x) { return 2 * x; }
  static variable_list backward(AutogradContext *, const variable_list &g) { return {2 * g[0]}; }
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("twice", [](const at::Tensor &x) { return Twice::apply(x); });
}
"""
PROGRAM = """
import time, torch, extautograd as ea
x = torch.ones(1)
start = time.perf_counter()
assert {call} == 2
print(time.perf_counter() - start)
"""


def seconds(call: str, cache: str) -> float:
    """The time of one call in a new process, once torch is imported."""
    environment = {**os.environ, "EXTAUTOGRAD_CACHE": cache}
    command = [sys.executable, "-c", PROGRAM.format(call=call)]
    return float(subprocess.check_output(command, env=environment))


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        peer = seconds(f"ea.compile_cpp({PEER!r}).twice(x)", cache)
        first, *later = (seconds("ea.cpp.mul_constant(x, 2)", cache) for _ in range(4))
    name = f"first build of ea.cpp ({first:.0f} s) / one Function, torch/extension.h"
    print(f"{name:<66} {first / peer:7.2f}x")
    print(f"{'ea.cpp from the cache, in a new process':<66} {min(later):7.2f} s")


if __name__ == "__main__":
    main()
