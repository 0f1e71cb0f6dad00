// Tensors to plain memory and back. Outside code gets its own packed copy, in double precision and
// on the CPU, since it may write into what it is given and autograd would not notice.
#pragma once

#include <ATen/TracerMode.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <limits>
#include <optional>
#include <string>

namespace extautograd::detail {

// Refuses a tensor whose elements cannot be read.
inline void require_values(const at::Tensor &tensor, const char *name) {
  TORCH_CHECK_VALUE(tensor.defined(), name, " is an undefined tensor. Give it a value first.");
  TORCH_CHECK_TYPE(tensor.layout() == at::kStrided && !tensor.is_meta() && !tensor.is_nested() &&
                       !tensor.is_quantized(),
                   name, " must be a dense tensor that holds values, and is a ", tensor.toString(),
                   ". If it is sparse, call .to_dense() first.");
  TORCH_CHECK_NOT_IMPLEMENTED(
      !tensor.key_set().has_any(
          c10::DispatchKeySet({c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched})),
      "vmap, is_grads_batched=True and vectorize=True cannot reach outside code from C++. "
      "Leave them off, or use the Python Function of the same name under torch.func.");
  TORCH_CHECK_NOT_IMPLEMENTED(
      !c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::PROXY) &&
          !at::tracer::impl::is_dispatch_enabled(),
      "make_fx and jit.trace record torch operations only, and would replay this outside call's "
      "result as a constant. Keep the call out of the traced function.");
}

// Whether it is of a kind that can have a derivative.
inline bool is_variable(const at::Tensor &tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

// A copy, broadcast to `shape`. contiguous() would share memory, and keep a lazy conjugate.
inline at::Tensor packed(const at::Tensor &tensor, at::IntArrayRef shape, at::ScalarType dtype) {
  return at::empty(shape, at::TensorOptions(at::kCPU).dtype(dtype)).copy_(tensor.detach().cpu());
}

inline at::ScalarType wide_dtype(const at::Tensor &tensor) {
  return tensor.is_complex() ? at::kComplexDouble : at::kDouble;
}

// A copy in float64, or in complex128 if it is complex.
inline at::Tensor widened(const at::Tensor &tensor) {
  return packed(tensor, tensor.sizes(), wide_dtype(tensor));
}

// The gap between 1 and the next number of this dtype. Integers are as good as float64.
inline double epsilon(at::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kBFloat16:
      return 0x1p-7;
    case at::kHalf:
      return 0x1p-10;
    case at::kFloat:
      return std::numeric_limits<float>::epsilon();
    default:
      return std::numeric_limits<double>::epsilon();
  }
}

// Where results belong: on the inputs' device, in their promoted precision.
struct Placement {
  at::ScalarType precision;  // A real dtype.
  at::Device device;

  Placement at_least_float32() const { return {c10::promoteTypes(precision, at::kFloat), device}; }

  // `result` moved there, real or complex as it is.
  at::Tensor operator()(const at::Tensor &result) const {
    if (!result.is_complex()) return result.to(precision).to(device);
    return result.to(c10::toComplexType(at_least_float32().precision)).to(device);
  }
};

inline Placement placement(at::TensorList inputs) {
  std::optional<at::ScalarType> precision;
  std::optional<at::Device> device;
  for (const at::Tensor &input : inputs) {
    if (is_variable(input)) {
      const at::ScalarType real = c10::toRealValueType(input.scalar_type());
      precision = c10::promoteTypes(precision.value_or(real), real);
    }
    if (input.dim() == 0 && input.is_cpu()) continue;  // As in torch, it goes with any device.
    TORCH_CHECK_VALUE(!device || *device == input.device(), "The inputs are on two devices, ",
                      *device, " and ", input.device(),
                      ", so the result has no one place to go. Move them to one with .to().");
    device = input.device();
  }
  return {precision.value_or(c10::get_default_dtype_as_scalartype()), device.value_or(at::kCPU)};
}

// For messages: the position of a packed tensor's element, such as "[1, 2]". A scalar has none.
inline std::string subscript(int64_t element, at::IntArrayRef shape) {
  std::string text;
  for (size_t axis = shape.size(); axis-- > 0; element /= shape[axis]) {
    text = c10::str(axis ? ", " : "[", element % shape[axis], text.empty() ? "]" : text);
  }
  return text;
}

}  // namespace extautograd::detail
