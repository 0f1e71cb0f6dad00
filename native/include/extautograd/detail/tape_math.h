// The functions of math.h on Numbers.
//
// In the taped build, `double sin(double)` reads `Number sin_taped(Number)`, whether it comes from
// math.h or from the source itself. tape_rules.h has the definitions. They are inline, since a call
// would pass each Number through memory, which doubles the time of a tape.
#pragma once

#include <extautograd/tape.h>

// A function of the C library, under a name that cannot clash with the C's own declaration of it.
#define EXTAUTOGRAD_TEXT(prefix) #prefix
#define EXTAUTOGRAD_SYMBOL(prefix, f) __asm__(EXTAUTOGRAD_TEXT(prefix) #f)
#define EXTAUTOGRAD_ORIGINAL(Result, f, ...) \
  Result original_##f(__VA_ARGS__) EXTAUTOGRAD_SYMBOL(__USER_LABEL_PREFIX__, f)

namespace extautograd {

// math.h cannot be included, since its macros would change the C that follows. These stand in.
#define EXTAUTOGRAD_PLAIN(name)                                \
  template <class X, class... Rest>                            \
  [[gnu::always_inline]] inline auto name(X x, Rest... rest) { \
    if constexpr (std::is_same_v<X, float>) {                  \
      return __builtin_##name##f(x, rest...);                  \
    } else {                                                   \
      return __builtin_##name(x, rest...);                     \
    }                                                          \
  }
// clang-format off
EXTAUTOGRAD_PLAIN(acos) EXTAUTOGRAD_PLAIN(acosh) EXTAUTOGRAD_PLAIN(asin) EXTAUTOGRAD_PLAIN(asinh)
EXTAUTOGRAD_PLAIN(atan) EXTAUTOGRAD_PLAIN(atan2) EXTAUTOGRAD_PLAIN(atanh) EXTAUTOGRAD_PLAIN(cbrt)
EXTAUTOGRAD_PLAIN(ceil) EXTAUTOGRAD_PLAIN(copysign) EXTAUTOGRAD_PLAIN(cos) EXTAUTOGRAD_PLAIN(cosh)
EXTAUTOGRAD_PLAIN(erf) EXTAUTOGRAD_PLAIN(erfc) EXTAUTOGRAD_PLAIN(exp) EXTAUTOGRAD_PLAIN(exp2)
EXTAUTOGRAD_PLAIN(expm1) EXTAUTOGRAD_PLAIN(fabs) EXTAUTOGRAD_PLAIN(fdim) EXTAUTOGRAD_PLAIN(floor)
EXTAUTOGRAD_PLAIN(fma) EXTAUTOGRAD_PLAIN(fmax) EXTAUTOGRAD_PLAIN(fmin) EXTAUTOGRAD_PLAIN(fmod)
EXTAUTOGRAD_PLAIN(frexp) EXTAUTOGRAD_PLAIN(hypot) EXTAUTOGRAD_PLAIN(ilogb) EXTAUTOGRAD_PLAIN(ldexp)
EXTAUTOGRAD_PLAIN(lgamma) EXTAUTOGRAD_PLAIN(llrint) EXTAUTOGRAD_PLAIN(llround)
EXTAUTOGRAD_PLAIN(log) EXTAUTOGRAD_PLAIN(log10) EXTAUTOGRAD_PLAIN(log1p) EXTAUTOGRAD_PLAIN(log2)
EXTAUTOGRAD_PLAIN(logb) EXTAUTOGRAD_PLAIN(lrint) EXTAUTOGRAD_PLAIN(lround) EXTAUTOGRAD_PLAIN(modf)
EXTAUTOGRAD_PLAIN(nearbyint) EXTAUTOGRAD_PLAIN(nextafter) EXTAUTOGRAD_PLAIN(nexttoward)
EXTAUTOGRAD_PLAIN(pow) EXTAUTOGRAD_PLAIN(remainder) EXTAUTOGRAD_PLAIN(remquo)
EXTAUTOGRAD_PLAIN(rint) EXTAUTOGRAD_PLAIN(round) EXTAUTOGRAD_PLAIN(scalbln) EXTAUTOGRAD_PLAIN(sin)
EXTAUTOGRAD_PLAIN(sinh) EXTAUTOGRAD_PLAIN(sqrt) EXTAUTOGRAD_PLAIN(tan) EXTAUTOGRAD_PLAIN(tanh)
EXTAUTOGRAD_PLAIN(tgamma) EXTAUTOGRAD_PLAIN(trunc)
#undef EXTAUTOGRAD_PLAIN
EXTAUTOGRAD_ORIGINAL(double, jn, int, double);
// clang-format on
EXTAUTOGRAD_ORIGINAL(double, yn, int, double);
inline double j0(double x) { return original_jn(0, x); }
inline double j1(double x) { return original_jn(1, x); }
inline double y0(double x) { return original_yn(0, x); }
inline double y1(double x) { return original_yn(1, x); }

constexpr double kPi = 3.14159265358979323846, kTwoOverRootPi = 1.12837916709551257390;
constexpr double kLog2 = 0.69314718055994530942, kLog10 = 2.30258509299404568402;

// A compiler makes one call of these two, but only where they stand alone.
template <class X>
[[gnu::noinline]] auto sine_and_cosine(X x) {
  const struct {
    double sine, cosine;
  } both = {sin(x), cos(x)};
  return both;
}

// The slope of lgamma: reflect a negative x, raise x past 15, and sum the asymptotic series.
inline double digamma(double x) {
  if (x < 0) return digamma(1 - x) - kPi / tan(kPi * remainder(x, 1));
  if (x < 15) return digamma(x + 1) - 1 / x;
  const double r = 1 / (x * x);
  const double series = r * (1. / 12 - r * (1. / 120 - r * (1. / 252 - r * (1. / 240 - r / 132))));
  return log(x) - 0.5 / x - series;
}

}  // namespace extautograd

#ifdef __clang__
#pragma clang diagnostic ignored "-Wreturn-type-c-linkage"  // Only C++ calls these.
#endif

// In the namespace of the C, whose prototypes then declare the same functions again.
namespace c_source {

#define EXTAUTOGRAD_DEFINE(Result, f, parameters, ...)                             \
  extern "C" [[gnu::always_inline]] inline Result EXTAUTOGRAD_NAME(f) parameters { \
    using namespace extautograd;                                                   \
    __VA_ARGS__                                                                    \
  }

#define T extautograd::Number
#define EXTAUTOGRAD_NAME(name) name##_taped
#include <extautograd/detail/tape_rules.h>
#undef EXTAUTOGRAD_NAME

#define EXTAUTOGRAD_NAME(name) name##l_taped  // A long double is taped as a double.
#include <extautograd/detail/tape_rules.h>
#undef EXTAUTOGRAD_NAME
#undef T

#define T extautograd::Float
#define EXTAUTOGRAD_NAME(name) name##f_taped
#include <extautograd/detail/tape_rules.h>
#undef EXTAUTOGRAD_NAME
#undef T

#undef EXTAUTOGRAD_DEFINE

}  // namespace c_source
