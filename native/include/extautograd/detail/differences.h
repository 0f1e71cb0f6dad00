// One column of a Jacobian by finite differences: the slopes of all outputs along one real number.
#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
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

using Values = std::vector<double>;

inline bool all_finite(const Values &values) {
  return std::all_of(values.begin(), values.end(), [](double y) { return std::isfinite(y); });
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
  bool moved;  // Whether any probe changed any output.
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
    const double h = step.value_or(std::cbrt(eps) * scale), low = x - h, high = x + h;
    TORCH_CHECK_VALUE(
        low < x && x < high, name(), " = ", x,
        " cannot be moved: the step is lost in rounding. Pass a larger step, or none.");
    const Values below = probe(low), above = probe(high);
    Column near{Values(centre.size()), below != centre || above != centre};
    Values change(centre.size());
    for (size_t i = 0; i < centre.size(); i++) {
      change[i] = above[i] - below[i];
      near.slope[i] = change[i] / (high - low);  // The step as rounding left it.
    }
    return step || scale >= kSmall ? near : second_opinion(near, change, h);
  }

 private:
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
    near.moved = near.moved || one != centre || two != centre;
    bool doubt = false;
    for (size_t i = 0; i < centre.size(); i++) {
      const double chord = (one[i] - centre[i]) / wide;
      const double far = 2 * chord - (two[i] - centre[i]) / (2 * wide);  // From their parabola.
      const double apart = std::abs(far - near.slope[i]), excess = apart * h / kRoundings;
      const double grain = resolution(change[i]);
      const bool rounded = grain > kResolved * std::abs(change[i]) && excess <= grain;
      // In log(1 + x) + x, one term is rounded as numbers near 1 are, and the other hides that.
      const bool hidden = std::abs(chord - far) < kDisagree * std::abs(far) && excess <= eps;
      doubt = doubt || (hidden && !rounded && apart > kDisagree * std::abs(far));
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
};

}  // namespace extautograd::detail
