// One column of a Jacobian by finite differences: the slopes of all outputs along one real number.
#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace extautograd::detail {

// From this size up, a step in proportion to x leaves a function of ordinary scale seven digits.
constexpr double kSmall = 1e-3;
// A difference that keeps fewer digits than this gives way to a wider one.
constexpr double kResolved = 1e-7;
// The roundings that each of a difference's two values may carry.
constexpr double kRoundings = 4;
// Two slopes that differ by this share are not the same slope.
constexpr double kDisagree = 1e-3;
// A change of fewer roundings than this may be nothing else.
constexpr double kClear = 32;
// A step over which f bends by this share of its change needs a narrower one to vouch for it.
constexpr double kBent = 0.02;
// Rounding leaves a wide chord and its tangent within this share. A clamp parts them further.
constexpr double kStraight = 0.1;

using Values = std::vector<double>;

inline bool all_finite(const Values &values) {
  return std::all_of(values.begin(), values.end(), [](double y) { return std::isfinite(y); });
}

inline double largest(const Values &values) {
  double top = 0;
  for (const double y : values) top = std::max(top, std::abs(y));
  return top;
}

// The lowest set bit of a difference, which shows how coarsely its two values were rounded.
// Infinite if nothing changed, since a change of any size may have been rounded away.
inline double resolution(double change) {
  if (change == 0 || !std::isfinite(change)) return INFINITY;
  int exponent = 0;
  const auto bits = static_cast<int64_t>(std::ldexp(std::abs(std::frexp(change, &exponent)), 53));
  return std::ldexp(static_cast<double>(bits & -bits), exponent - 53);
}

struct Column {
  Values slope;
  bool moved;          // Whether any probe changed any output by more than round-off.
  bool rough = false;  // Whether f is no parabola on the scale of the step.
};

struct Differences {
  std::function<Values(double)> f;
  double x;
  double size;                        // |x|, or for a part of a complex number, its modulus.
  const Values &centre;               // f(x)
  double eps;                         // The round-off of f's results.
  std::function<std::string()> name;  // Of x, for messages.

  Column column(std::optional<double> step) const {
    TORCH_CHECK_VALUE(std::isfinite(size), name(),
                      " is not finite, so no difference can be taken there. Look for the cause in "
                      "the code that computed it.");
    // Truncation error grows as (h / size)^2 and round-off as eps / (h / size), so their sum is
    // least near h = eps^(1/3) size. Zero has no size, and is given the size 1.
    const double scale = std::isnormal(size) ? size : 1;
    const double h = step.value_or(std::cbrt(eps) * scale);
    const Pair pair = probes(h);
    Column found{pair.slope, pair.moved};
    if (!step && scale < kSmall) found = second_opinion(found, pair.change, h);
    if (!step && scale >= kSmall) found.rough = pair.moved && is_rough(pair, h);
    TORCH_CHECK_VALUE(all_finite(found.slope), "The derivative along ", name(),
                      " overflows float64. Scale the output down, or change the input's units.");
    return found;
  }

 private:
  struct Pair {
    Values change;  // f(x + h) - f(x - h)
    Values bend;    // f(x + h) + f(x - h) - 2 f(x)
    Values slope;
    bool moved;
  };

  Pair probes(double h) const {
    const double low = x - h, high = x + h;
    TORCH_CHECK_VALUE(
        low < x && x < high, name(), " = ", x,
        " cannot be moved: the step is lost in rounding. Pass a larger step, or none.");
    const Values below = probe(low), above = probe(high);
    Pair pair{{}, {}, {}, moves(below) || moves(above)};
    for (size_t i = 0; i < centre.size(); i++) {
      pair.change.push_back(above[i] - below[i]);
      pair.bend.push_back((above[i] - centre[i]) + (below[i] - centre[i]));
      pair.slope.push_back(pair.change[i] / (high - low));  // The step as rounding left it.
    }
    return pair;
  }

  bool moves(const Values &values) const {
    for (size_t i = 0; i < centre.size(); i++) {
      if (std::abs(values[i] - centre[i]) > kClear * eps * std::abs(centre[i])) return true;
    }
    return false;
  }

  // Mostly bend and little slope: x is near a peak, or the step spans a feature, as for sin(1e6).
  // Only at a peak does a quarter of the step give the same slope and a sixteenth of the bend.
  bool is_rough(const Pair &wide, double h) const {
    const double change = largest(wide.change), bend = largest(wide.bend);
    if (bend <= kBent * change) return false;
    const Pair narrow = probes(h / 4);
    for (size_t i = 0; i < centre.size(); i++) {
      const double allowed = kBent * (change + bend) + kClear * eps * std::abs(centre[i]);
      if (std::abs(4 * narrow.change[i] - wide.change[i]) > allowed) return true;
      if (16 * std::abs(narrow.bend[i]) - std::abs(wide.bend[i]) > allowed) return true;
    }
    return false;
  }

  Values probe(double position) const {
    Values values = f(position);
    TORCH_CHECK_VALUE(all_finite(values), "fn returned NaN or infinity at ", name(), " = ",
                      position, ", a probe beside ", x,
                      ". If it cannot go there, pass a smaller step, or use the Python "
                      "finite_difference, which takes bounds.");
    return values;
  }

  // A small x may be small by nature (a wavelength) or by chance (sin(pi)). In the second case a
  // step in proportion to it is lost in round-off, so this tries an ordinary one too, and takes
  // that where round-off would explain the difference.
  Column second_opinion(Column near, const Values &change, double h) const {
    // Many functions end at zero, so the wider probes stay on the side where x is.
    const double wide = std::copysign(std::cbrt(eps), x);
    const Values one = f(x + wide), two = f(x + 2 * wide);
    if (!all_finite(one) || !all_finite(two)) return near;  // So x is small by nature.
    bool doubt = false;
    std::map<double, Values> tried;
    for (size_t i = 0; i < centre.size(); i++) {
      const double chord = (one[i] - centre[i]) / wide;
      const double far = 2 * chord - (two[i] - centre[i]) / (2 * wide);  // From their parabola.
      const double apart = std::abs(far - near.slope[i]), excess = apart * h / kRoundings;
      const double grain = resolution(change[i]);
      const bool rounded = grain > kResolved * std::abs(change[i]) && excess <= grain;
      // In log(1 + x) + x, one term is rounded as numbers near 1 are, and the other hides that.
      const bool hidden = std::abs(chord - far) < kDisagree * std::abs(far) && excess <= eps;
      doubt = doubt || (hidden && !rounded && apart > kDisagree * std::abs(far));
      if (change[i] == 0 && far != 0 && is_flat(i, far, h, wide, tried)) {
        // Coarse rounding, or the flat side of a clamp. A bend further out speaks for the clamp.
        if (std::abs(chord - far) > kStraight * std::abs(far)) continue;
        doubt = true;
      }
      near.moved = near.moved || one[i] != centre[i] || two[i] != centre[i];
      if (rounded || hidden) near.slope[i] = far;
    }
    if (doubt) {
      TORCH_WARN("The slope of fn along ", name(), " = ", x,
                 " differs between a step to match and an ordinary step. The first may be "
                 "round-off, so the second is used. If fn does bend on so small a scale, pass a "
                 "step.");
    }
    return near;
  }

  // Whether an output that ignored the step h also ignores one at which `slope` would have shown.
  // That step is rounded down to a power of 2, so that outputs can share the probes in `tried`.
  bool is_flat(size_t i, double slope, double h, double wide,
               std::map<double, Values> &tried) const {
    const double shows = kClear * eps * std::max(std::abs(centre[i]), 1.0) / std::abs(slope);
    if (shows >= std::abs(wide)) return false;
    if (shows <= h) return true;
    const double offset = std::copysign(std::exp2(std::logb(shows)), wide);
    if (!tried.count(offset)) tried[offset] = f(x + offset);
    return tried[offset][i] == centre[i];
  }
};

}  // namespace extautograd::detail
