// The Python module behind extautograd.cpp.
// These headers do all that torch/extension.h would do here, and compile faster.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "extautograd/mul_constant.h"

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

at::Tensor mul_constant(const at::Tensor &x, pybind11::handle constant) {
  return extautograd::mul_constant(x, to_scalar(constant));
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  // The wrapper turns torch's errors and warnings into Python's.
  module.def("mul_constant", torch::wrap_pybind_function(mul_constant));
}
