// Autograd for C source: compile it once more, as C++, with `double` replaced by `Number`.
//
// A Number does the arithmetic of a double, and carries its slope along one entry of a tape. While
// it depends on that entry alone, as sin(2 * u) * u does, it is a dual number and records nothing.
// Where two entries meet, it writes a new one, with its slope along each. The chain rule is then
// one loop over the tape: backwards for a gradient, and forwards for a directional derivative.
//
// This file has the arithmetic, detail/tape_sweeps.h the loops, and detail/tape_math.h the rules
// for math.h. It needs C++17, and includes no C header, since the C that follows brings its own.
#pragma once

#include <type_traits>

namespace extautograd {

// Plain bytes, and all zeros mean the constant 0, so calloc, memset, memcpy and qsort work on it.
struct Dual {
  double value;
  double slope;  // Along the entry `id`.
  // An entry of the tape, or 0 if the value does not depend on the inputs. It needs only 32 bits,
  // but a copy would then read more than was just written, which stalls the processor.
  unsigned long long id;
};

#pragma GCC visibility push(default)

struct Tape {
  struct Entry {
    double slope[2];      // Of the result, along each operand.
    unsigned operand[2];  // Their ids.
  };

  Entry *entries;
  long long size, capacity, limit;  // In entries. Past the limit, operations are only counted.
  unsigned first_id;  // Differs from run to run, so a Number from another run stands out.

  // What the checks want to know about a run.
  bool has_new_branch;  // A comparison or a cast of the inputs went as in no run before.
  bool has_tie;         // Two values that move apart were equal, or zero multiplied infinity.
  bool has_float;

  bool grow();
  void note_branch(int outcome);  // Tells one place in the C from another by its return address.
};
extern Tape tape;

#pragma GCC visibility pop

// Zero times infinity is taken as zero, or an unused sqrt(0) would turn every slope into NaN.
[[gnu::always_inline]] inline double times(double a, double b) {
  const double product = a * b;
  if (__builtin_constant_p(a) && a != 0 && __builtin_isfinite(a)) return product;  // As in a sum.
  if (__builtin_expect(product == product, 1) || (a != 0 && b != 0)) return product;
  tape.has_tie = true;
  return 0;
}

[[gnu::always_inline]] inline Dual add_entry(double value, double da, unsigned a, double db,
                                             unsigned b) {
  const long long position = tape.size;
  if (__builtin_expect(position < tape.capacity, 1) || tape.grow()) {
    tape.entries[position] = {{da, db}, {a, b}};
  }
  tape.size = position + 1;
  return {value, 1, tape.first_id + static_cast<unsigned>(position)};
}

// The result of an operation on a, and perhaps b, with its slopes da and db along them.
[[gnu::always_inline]] inline Dual record(double value, Dual a, double da, Dual b = {},
                                          double db = 0) {
  if (!b.id) return {value, a.id ? times(da, a.slope) : 0, a.id};
  if (!a.id) return {value, times(db, b.slope), b.id};
  da = times(da, a.slope), db = times(db, b.slope);
  return a.id == b.id ? Dual{value, da + db, a.id} : add_entry(value, da, a.id, db, b.id);
}

[[gnu::always_inline]] inline void note_tie(Dual a, Dual b) {
  if (a.value == b.value && (a.id != b.id || (a.id && a.slope != b.slope))) tape.has_tie = true;
}

// For a result that jumps with a, as floor's does.
[[gnu::always_inline]] inline void note_jump(Dual a) {
  if (a.id) tape.note_branch(0);
}

// A comparison sees only values, so the tape holds the branch that was taken.
[[gnu::always_inline]] inline bool compared(Dual a, Dual b, bool outcome) {
  if (a.id | b.id) note_tie(a, b), tape.note_branch(outcome);
  return outcome;
}

template <class T>
constexpr bool is_integer = std::is_integral_v<T> || std::is_enum_v<T>;
template <class T>
constexpr bool is_constant = is_integer<T> || std::is_floating_point_v<T>;
template <bool condition>
using If = std::enable_if_t<condition, int>;

// Stands in for the C type `Plain`, which is double or float. As in C, it turns into an integer
// with no cast, unless it is an operand of `?:`. C++ would find `c ? x : 0` ambiguous otherwise.
template <class Plain, bool kInConditional = false>
struct Real;
using Number = Real<double>;
using Float = Real<float>;

// The value as C has it.
template <class T, If<is_constant<T>> = 0>
constexpr T plain(T constant) {
  return constant;
}
template <class Plain, bool kInConditional>
constexpr Plain plain(Real<Plain, kInConditional> a) {
  return static_cast<Plain>(a.value);
}

// C's rule for the type of `a + b`, where a is a Plain and b a T. A long double counts as a double.
template <class Plain, class T>
using Common =
    std::conditional_t<std::is_same_v<decltype(Plain() + plain(T())), float>, Float, Number>;

template <class Plain, bool kInConditional>
struct Real : Dual {
  Real() = default;
  constexpr Real(double value, double slope, decltype(Dual::id) id) : Dual{value, slope, id} {}
  template <class T, If<is_constant<T>> = 0>
  constexpr Real(T constant) : Dual{static_cast<Plain>(constant), 0, 0} {}
  // Of the operands of `?:`, only the narrower converts to the other.
  template <class From, bool kOther, If<!kInConditional || sizeof(From) <= sizeof(Plain)> = 0>
  [[gnu::always_inline]] Real(Real<From, kOther> a) : Real(rounded(a)) {}

  [[gnu::always_inline]] static Real rounded(Dual a) {
    if (std::is_same_v<Plain, float>) tape.has_float = true;
    return {static_cast<Plain>(a.value), a.slope, a.id};
  }

  // An integer has no derivative to lose. The C types float and double would, so they are left out.
  template <class T, If<is_integer<T> && !kInConditional> = 0>
  [[gnu::always_inline]] constexpr operator T() const {
    return to_integer<T>();
  }
  template <class T, If<is_integer<T> && kInConditional> = 0>
  [[gnu::always_inline]] explicit constexpr operator T() const {
    return to_integer<T>();
  }
  template <class T>
  [[gnu::always_inline]] constexpr T to_integer() const {
    if (id && std::is_same_v<T, bool>) return static_cast<T>(*this != 0);
    note_jump(*this);
    return static_cast<T>(value);
  }

#define EXTAUTOGRAD_ARITHMETIC(op, da, db)                   \
  template <class T, class Result = Common<Plain, T>>        \
  [[gnu::always_inline]] Result operator op(T other) const { \
    const Result a = *this, b = other;                       \
    const double y = plain(a) op plain(b);                   \
    return Result::rounded(record(y, a, da, b, db));         \
  }                                                          \
  template <class T>                                         \
  [[gnu::always_inline]] Real &operator op## = (T other) {   \
    return *this = *this op other;                           \
  }
  EXTAUTOGRAD_ARITHMETIC(+, 1, 1)
  EXTAUTOGRAD_ARITHMETIC(-, 1, -1)
  EXTAUTOGRAD_ARITHMETIC(*, b.value, a.value)
  EXTAUTOGRAD_ARITHMETIC(/, 1 / b.value, -y / b.value)
#undef EXTAUTOGRAD_ARITHMETIC

#define EXTAUTOGRAD_COMPARISON(op)                         \
  template <class T, class Result = Common<Plain, T>>      \
  [[gnu::always_inline]] bool operator op(T other) const { \
    const Result a = *this, b = other;                     \
    return compared(a, b, a.value op b.value);             \
  }
  EXTAUTOGRAD_COMPARISON(==)
  EXTAUTOGRAD_COMPARISON(!=)
  EXTAUTOGRAD_COMPARISON(<)
  EXTAUTOGRAD_COMPARISON(>)
  EXTAUTOGRAD_COMPARISON(<=)
  EXTAUTOGRAD_COMPARISON(>=)
#undef EXTAUTOGRAD_COMPARISON

  constexpr Real<Plain> operator+() const { return {value, slope, id}; }
  constexpr Real<Plain> operator-() const { return {-value, -slope, id}; }
  Real &operator++() { return *this += 1; }
  Real &operator--() { return *this -= 1; }
  Real operator++(int) {
    const Real before = *this;
    return ++*this, before;
  }
  Real operator--(int) {
    const Real before = *this;
    return --*this, before;
  }
};

// A constant on the left, as in `2 * x`, and an integer that takes the result, as in `k += x`.
#define EXTAUTOGRAD_CONSTANT_FIRST(op)                                                 \
  template <class T, class Plain, bool kInConditional, If<is_constant<T>> = 0>         \
  [[gnu::always_inline]] inline auto operator op(T a, Real<Plain, kInConditional> b) { \
    return Common<Plain, T>(a) op b;                                                   \
  }
#define EXTAUTOGRAD_INTO_INTEGER(op)                                          \
  EXTAUTOGRAD_CONSTANT_FIRST(op)                                              \
  template <class T, class Plain, bool kInConditional, If<is_integer<T>> = 0> \
  T &operator op## = (T & k, Real<Plain, kInConditional> b) {                 \
    return k = k op b;                                                        \
  }
EXTAUTOGRAD_INTO_INTEGER(+)
EXTAUTOGRAD_INTO_INTEGER(-)
EXTAUTOGRAD_INTO_INTEGER(*)
EXTAUTOGRAD_INTO_INTEGER(/)
EXTAUTOGRAD_CONSTANT_FIRST(==)
EXTAUTOGRAD_CONSTANT_FIRST(!=)
EXTAUTOGRAD_CONSTANT_FIRST(<)
EXTAUTOGRAD_CONSTANT_FIRST(>)
EXTAUTOGRAD_CONSTANT_FIRST(<=)
EXTAUTOGRAD_CONSTANT_FIRST(>=)
#undef EXTAUTOGRAD_INTO_INTEGER
#undef EXTAUTOGRAD_CONSTANT_FIRST

}  // namespace extautograd
