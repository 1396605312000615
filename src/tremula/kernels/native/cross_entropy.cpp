#include <cmath>

#include "functions.h"
#include "threads.h"

namespace {

constexpr double kLogitsPerThread = 1 << 14;

// The vector at `at`, with minus infinity past the row's end.
INLINE Vec padded(const float* row, long at, long size) {
  if (at + kLanes <= size) return load(row + at);
  return lane_numbers() < int32_t(size - at) ? load(row + at, size - at) : splat(-kInfinity);
}

// A row stays in the cache between these passes. `slopes` may be `logits`, or null.
float row_loss(const float* logits, long classes, long label, float scale, float* slopes) {
  Vec tops = splat(-kInfinity);
  for (long at = 0; at < classes; at += kLanes) tops = at_least(tops, padded(logits, at, classes));
  const float top = largest(tops), chosen = logits[label] - top;
  // In blocks, so that rounding errors do not grow with the vocabulary.
  double total = 0;
  for (long block = 0; block < classes; block += 64 * kLanes) {
    Vec sums{};
    for (long at = block; at < least(block + 64 * kLanes, classes); at += kLanes) {
      const Vec power = exp(padded(logits, at, classes) - top);
      if (slopes) store(slopes + at, power, classes - at);
      sums += power;
    }
    total += sum(sums);
  }
  if (slopes) {
    const float factor = scale / total, own = scale * (slopes[label] / total - 1);
    for (long at = 0; at < classes; at += kLanes) {
      store(slopes + at, load(slopes + at, classes - at) * factor, classes - at);
    }
    slopes[label] = own;
  }
  return std::log(float(total)) - chosen;
}

}  // namespace

// Each row's loss and, unless `slopes` is null, its gradient times the row's scale, if there are
// scales. Both are zero where the label is `ignored`. A label out of range gives NaN.
KERNEL cross_entropy(long rows, long classes, const float* logits, long row_step,
                     const long* labels, long ignored, const float* scales, float* losses,
                     float* slopes) {
  const long threads = threads_for(1.0 * rows * classes, kLogitsPerThread);
  // Ignored rows come in runs, so threads take short turns.
  const long turn = most(1024 / most(classes, 1), 1);
  in_parallel(threads, [&](long part) {
    for (long first = part * turn; first < rows; first += threads * turn) {
      for (long row = first; row < least(first + turn, rows); ++row) {
        const long label = labels[row];
        float* to = slopes ? slopes + row * classes : nullptr;
        if (label != ignored && label >= 0 && label < classes) {
          const float scale = scales ? scales[row] : 1;
          losses[row] = row_loss(logits + row * row_step, classes, label, scale, to);
          continue;
        }
        const float constant = losses[row] = label == ignored ? 0 : __builtin_nanf("");
        for (long at = 0; to && at < classes; at += kLanes) {
          store(to + at, splat(constant), classes - at);
        }
      }
    }
  });
}
