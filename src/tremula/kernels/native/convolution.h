// The geometry of a convolution of images whose channels are adjacent in memory.
#pragma once
#include "matrices.h"

struct Axis {
  long size, out_size, taps, stride, padding, dilation;
  long weight_step;  // From one tap to the next.
};

// `geometry` in convolutions.py writes this.
struct Convolution {
  long batch, groups, channels, filters;  // Of each group.
  long pixel_step;  // Less than `channels` if a row of taps is read as one wide pixel.
  long channel_step, filter_step;  // Of the weights.
  Axis down, across;

  long out_pixels() const { return batch * down.out_size * across.out_size; }
  long out_step() const { return groups * filters; }
  long filter_size() const { return down.taps * across.taps * channels; }
  double multiplications() const { return 1.0 * out_pixels() * out_step() * filter_size(); }

  // Null in the padding.
  const float* pixel(const float* x, long image, long row, long column) const {
    const bool inside = 0 <= row && row < down.size && 0 <= column && column < across.size;
    return inside ? x + ((image * down.size + row) * across.size + column) * pixel_step : nullptr;
  }
};

// Counts through images, rows and columns without dividing.
struct Position {
  long image, row, column, rows, columns;

  Position(long index, long rows, long columns)
      : image(index / (rows * columns)), row(index / columns % rows), column(index % columns),
        rows(rows), columns(columns) {}

  void advance() {
    if (++column < columns) return;
    column = 0;
    if (++row == rows) row = 0, ++image;
  }
};

// What a window reads in the padding.
inline const float* zeros(long count) {
  static thread_local Scratch scratch;
  return static_cast<float*>(std::memset(scratch.floats(count), 0, 4 * count));
}
