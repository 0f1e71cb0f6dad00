// The rule of each function of math.h. tape_math.h includes this once for each floating type, T.

// y = f(x), with dx its slope. C++ picks the version of f by the type of `plain(a)`.
#define EXTAUTOGRAD_RULE(f, dx)                                 \
  EXTAUTOGRAD_DEFINE(T, f, (T a), {                             \
    if (!a.id) return f(plain(a));                              \
    [[maybe_unused]] const double x = a.value, y = f(plain(a)); \
    return T::rounded(record(y, a, dx));                        \
  })
EXTAUTOGRAD_RULE(fabs, (note_tie(a, {}), (x > 0) - (x < 0)))
EXTAUTOGRAD_RULE(sqrt, 0.5 / fabs(y))  // sqrt(-0.0) is -0.0.
EXTAUTOGRAD_RULE(cbrt, 1 / (3 * y * y))
EXTAUTOGRAD_RULE(exp, y)
EXTAUTOGRAD_RULE(exp2, (kLog2 * y))
EXTAUTOGRAD_RULE(expm1, exp(x))
EXTAUTOGRAD_RULE(log, 1 / x)
EXTAUTOGRAD_RULE(log2, 1 / (kLog2 * x))
EXTAUTOGRAD_RULE(log10, 1 / (kLog10 * x))
EXTAUTOGRAD_RULE(log1p, 1 / (1 + x))
EXTAUTOGRAD_RULE(tan, 1 + y * y)
EXTAUTOGRAD_RULE(asin, 1 / sqrt((1 - x) * (1 + x)))
EXTAUTOGRAD_RULE(acos, -1 / sqrt((1 - x) * (1 + x)))
EXTAUTOGRAD_RULE(atan, 1 / (1 + x * x))
EXTAUTOGRAD_RULE(sinh, cosh(x))
EXTAUTOGRAD_RULE(cosh, sinh(x))
EXTAUTOGRAD_RULE(tanh, fabs(y) < 0.9995 ? 1 - y * y : pow(cosh(x), -2))  // 1 - y * y would cancel.
EXTAUTOGRAD_RULE(asinh, 1 / hypot(1, x))
EXTAUTOGRAD_RULE(acosh, 1 / (sqrt(x - 1) * sqrt(x + 1)))
EXTAUTOGRAD_RULE(atanh, 1 / ((1 - x) * (1 + x)))
EXTAUTOGRAD_RULE(erf, exp(-pow(x, 2)) * kTwoOverRootPi)
EXTAUTOGRAD_RULE(erfc, -exp(-pow(x, 2)) * kTwoOverRootPi)
EXTAUTOGRAD_RULE(lgamma, digamma(x))
EXTAUTOGRAD_RULE(tgamma, digamma(x) * y)
EXTAUTOGRAD_RULE(j0, -j1(x))
EXTAUTOGRAD_RULE(j1, (j0(x) - original_jn(2, x)) / 2)
EXTAUTOGRAD_RULE(y0, -y1(x))
EXTAUTOGRAD_RULE(y1, (y0(x) - original_yn(2, x)) / 2)
#undef EXTAUTOGRAD_RULE

// y = f(u, v), with du and dv its slopes. That of a constant is not worked out.
#define EXTAUTOGRAD_RULE(f, du, dv)                                                    \
  EXTAUTOGRAD_DEFINE(T, f, (T a, T b), {                                               \
    [[maybe_unused]] const double u = a.value, v = b.value, y = f(plain(a), plain(b)); \
    return T::rounded(record(y, a, a.id ? (du) : 0, b, b.id ? (dv) : 0));              \
  })
EXTAUTOGRAD_RULE(pow, v == 0 ? 0 : v * pow(u, v - 1), u == 0 && v >= 0 ? 0 : y * log(u))
EXTAUTOGRAD_RULE(atan2, v / hypot(u, v) / hypot(u, v), -u / hypot(u, v) / hypot(u, v))
EXTAUTOGRAD_RULE(hypot, y == 0 ? 0 : u / y, y == 0 ? 0 : v / y)
// A tie is split, so that fmax(x, 0) + fmin(x, 0) has the slope of x at 0 too.
EXTAUTOGRAD_RULE(fmax, compared(a, b, u == v) ? 0.5 : y == u, compared(a, b, u == v) ? 0.5 : y == v)
EXTAUTOGRAD_RULE(fmin, compared(a, b, u == v) ? 0.5 : y == u, compared(a, b, u == v) ? 0.5 : y == v)
EXTAUTOGRAD_RULE(fdim, u > v, -(u > v))
EXTAUTOGRAD_RULE(fmod, 1, -round((u - y) / v))
EXTAUTOGRAD_RULE(remainder, 1, -round((u - y) / v))
EXTAUTOGRAD_RULE(copysign, u == 0 ? 0 : y / u, 0)
EXTAUTOGRAD_RULE(nextafter, 1, 0)
#undef EXTAUTOGRAD_RULE

// These have no slope.
#define EXTAUTOGRAD_FLAT(Result, f) \
  EXTAUTOGRAD_DEFINE(Result, f, (T a), { return note_jump(a), f(plain(a)); })
EXTAUTOGRAD_FLAT(T, floor)
EXTAUTOGRAD_FLAT(T, ceil)
EXTAUTOGRAD_FLAT(T, trunc)
EXTAUTOGRAD_FLAT(T, round)
EXTAUTOGRAD_FLAT(T, rint)
EXTAUTOGRAD_FLAT(T, nearbyint)
EXTAUTOGRAD_FLAT(T, logb)
EXTAUTOGRAD_FLAT(long, lround)
EXTAUTOGRAD_FLAT(long, lrint)
EXTAUTOGRAD_FLAT(long long, llround)
EXTAUTOGRAD_FLAT(long long, llrint)
EXTAUTOGRAD_FLAT(int, ilogb)
#undef EXTAUTOGRAD_FLAT

// clang-format off
EXTAUTOGRAD_DEFINE(T, sin, (T a), {
  if (!a.id) return sin(plain(a));
  const auto [sine, cosine] = sine_and_cosine(plain(a));
  return T::rounded(record(sine, a, cosine));
})
EXTAUTOGRAD_DEFINE(T, cos, (T a), {
  if (!a.id) return cos(plain(a));
  const auto [sine, cosine] = sine_and_cosine(plain(a));
  return T::rounded(record(cosine, a, -sine));
})
EXTAUTOGRAD_DEFINE(int, finite, (T a), { return __builtin_isfinite(a.value); })
EXTAUTOGRAD_DEFINE(int, isfinite, (T a), { return __builtin_isfinite(a.value); })
EXTAUTOGRAD_DEFINE(int, isnan, (T a), { return __builtin_isnan(a.value); })
EXTAUTOGRAD_DEFINE(int, signbit, (T a), { return __builtin_signbit(a.value); })
EXTAUTOGRAD_DEFINE(int, isinf, (T a), { return __builtin_isinf_sign(a.value); })
EXTAUTOGRAD_DEFINE(T, nan, (const char *tag), { return __builtin_nan(tag); })
EXTAUTOGRAD_DEFINE(T, exp10, (T a), { return EXTAUTOGRAD_NAME(pow)(10, a); })
EXTAUTOGRAD_DEFINE(void, sincos, (T a, T *s, T *c), {
  *s = EXTAUTOGRAD_NAME(sin)(a), *c = EXTAUTOGRAD_NAME(cos)(a);
})
EXTAUTOGRAD_DEFINE(T, fma, (T a, T b, T c), {
  return T::rounded(record(fma(plain(a), plain(b), plain(c)), a * b, 1, c, 1));
})
EXTAUTOGRAD_DEFINE(T, ldexp, (T a, int k), {
  return T::rounded(record(ldexp(a.value, k), a, ldexp(1.0, k)));
})
EXTAUTOGRAD_DEFINE(T, scalbn, (T a, int k), { return EXTAUTOGRAD_NAME(ldexp)(a, k); })
EXTAUTOGRAD_DEFINE(T, significand, (T a), { return EXTAUTOGRAD_NAME(ldexp)(a, -ilogb(a.value)); })
EXTAUTOGRAD_DEFINE(T, scalbln, (T a, long k), {
  return T::rounded(record(scalbln(a.value, k), a, scalbln(1.0, k)));
})
EXTAUTOGRAD_DEFINE(T, frexp, (T a, int *k), {
  frexp(a.value, k);
  return EXTAUTOGRAD_NAME(ldexp)(a, -*k);
})
EXTAUTOGRAD_DEFINE(T, modf, (T a, T *whole), {
  *whole = 0;
  return T::rounded(record(modf(a.value, &whole->value), a, 1));
})
EXTAUTOGRAD_DEFINE(T, remquo, (T a, T b, int *quotient), {
  remquo(plain(a), plain(b), quotient);
  return EXTAUTOGRAD_NAME(remainder)(a, b);
})
EXTAUTOGRAD_DEFINE(T, nexttoward, (T a, extautograd::Number b), {
  return T::rounded(record(nexttoward(plain(a), b.value), a, 1));
})
EXTAUTOGRAD_DEFINE(T, jn, (int k, T a), {
  return T::rounded(record(original_jn(k, a.value), a, (original_jn(k - 1, a.value) - original_jn(k + 1, a.value)) / 2));
})
EXTAUTOGRAD_DEFINE(T, yn, (int k, T a), {
  return T::rounded(record(original_yn(k, a.value), a, (original_yn(k - 1, a.value) - original_yn(k + 1, a.value)) / 2));
})
// clang-format on
