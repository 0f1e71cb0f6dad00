// The Python module behind extautograd.cpp.
// These headers do all that torch/extension.h would do here, and compile faster.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
// Its std::function takes the GIL to call, copy or free a Python function, on whichever thread.
#include <pybind11/functional.h>

#include "extautograd/eig.h"
#include "extautograd/eigh.h"
#include "extautograd/finite_difference.h"
#include "extautograd/mul_constant.h"
#include "extautograd/mul_constant_node.h"
#include "extautograd/polynomial.h"

namespace {

// pybind11 cannot read an at::Scalar by itself.
at::Scalar to_scalar(pybind11::handle number) {
  if (PyComplex_Check(number.ptr())) return number.cast<c10::complex<double>>();
  if (PyLong_Check(number.ptr())) {
    int overflow = 0;
    const int64_t integer = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
    TORCH_CHECK_VALUE(!overflow, "constant does not fit in 64 bits. Pass float(constant).");
    return integer;
  }
  return number.cast<double>();
}

template <auto multiply>
at::Tensor by_number(const at::Tensor &x, pybind11::handle constant) {
  const at::Scalar scalar = to_scalar(constant);
  const pybind11::gil_scoped_release other_threads_may_run;
  return multiply(x, scalar);
}

std::vector<at::Tensor> finite_difference(const extautograd::BlackBox &fn,
                                          const std::vector<at::Tensor> &inputs,
                                          std::optional<double> step) {
  return extautograd::finite_difference(fn, inputs, step);
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  // Both turn torch's errors and warnings into Python's. The second also releases the GIL.
  using torch::wrap_pybind_function, torch::wrap_pybind_function_no_gil;
  module.def("mul_constant", wrap_pybind_function(by_number<extautograd::mul_constant>));
  module.def("mul_constant_node", wrap_pybind_function(by_number<extautograd::mul_constant_node>));
  module.def("polynomial", wrap_pybind_function_no_gil(extautograd::polynomial));
  module.def("eig", wrap_pybind_function_no_gil(extautograd::eig));
  module.def("eigh", wrap_pybind_function_no_gil(extautograd::eigh));
  module.def("finite_difference", wrap_pybind_function_no_gil(finite_difference));
}
