// How the worker process calls a routine, whatever integer arguments follow its `y`.
#pragma once

#include <extautograd/tape.h>

namespace extautograd {

// `integers` has the address of each further argument: of the int, or of the array's first.
struct Routine {
  const char *kinds;  // A letter for each: 'i' for an integer, and 'a' for an array.
  void (*taped)(int n, Number *x, Number *y, int **integers);
  void (*plain)(void *function, int n, double *x, double *y, int **integers);
};

template <class T>
constexpr bool is_int_array = std::is_same_v<T, int *> || std::is_same_v<T, const int *>;

// Calls f with the arguments that are given, and the rest from `integers`.
template <class... Parameters, class... Given>
void call_with(void (*f)(Parameters...), int **integers, Given... given) {
  if constexpr (sizeof...(Given) == sizeof...(Parameters)) {
    f(given...);
  } else {
    constexpr bool is_array[] = {is_int_array<Parameters>...};
    if constexpr (is_array[sizeof...(Given)]) {
      call_with(f, integers + 1, given..., *integers);
    } else {
      call_with(f, integers + 1, given..., **integers);
    }
  }
}

// Only a routine with the documented signature matches this.
template <auto f, class Count, class Input, class... Further,
          If<std::is_integral_v<Count> && std::is_same_v<const Input, const Number> &&
             ((std::is_integral_v<Further> || is_int_array<Further>) && ...)> = 0>
Routine describe(void (*)(Count, Input *, Number *, Further...)) {
  static constexpr char kinds[] = {(is_int_array<Further> ? 'a' : 'i')..., 0};
  using Plain = void (*)(Count, double *, double *, Further...);
  return {kinds,
          [](int n, Number *x, Number *y, int **integers) { call_with(f, integers, n, x, y); },
          [](void *function, int n, double *x, double *y, int **integers) {
            call_with(reinterpret_cast<Plain>(function), integers, n, x, y);
          }};
}

}  // namespace extautograd

// Follows the C that defines f.
#define EXTAUTOGRAD_ROUTINE(f)                                                 \
  extern "C" __attribute__((visibility("default"))) void extautograd_describe( \
      extautograd::Routine *extautograd_routine) {                             \
    *extautograd_routine = extautograd::describe<f>(f);                        \
  }
