// Runs a network of layers with packed weights, a few images at a time.
//
// A layer may be `banded`: only the next one reads its result, which is then made a few rows at a
// time, just before they are read, and so never leaves the cache.
#include <vector>

#include "frozen_channels.h"
#include "frozen_winograd.h"

namespace {

// In the order of `Method` in frozen_layers.py.
enum Method : long { kWindows, kDepthwise, kMaxPool, kPadPixels, kPadPlanes, kMean, kLarge, kSmall, kStrided };

// A map is one of the call's tensors, or lies in the workspace, at `offset` floats for each image.
struct Place {
  static constexpr long kNowhere = -1, kWorkspace = 0;
  long tensor, offset;
};

struct Layer {
  Convolution c;
  long method, banded, kind;
  Place x, addend, y;
  long weights, bias;  // Among the call's tensors.
  double first, second;

  long in_row() const { return c.across.size * c.pixel_step; }
  long out_row() const { return c.across.out_size * c.out_step(); }
  long span() const { return (c.down.taps - 1) * c.down.dilation + 1; }

  // The rows that are read for some rows of one image.
  Range reads(Range rows) const {
    const long image = rows.begin / c.down.out_size, size = c.down.size;
    const long top = rows.begin % c.down.out_size * c.down.stride - c.down.padding;
    const long bottom = top + (rows.size() - 1) * c.down.stride + span();
    auto within = [=](long row) { return image * size + least(most(row, 0), size); };
    return {within(top), within(bottom)};
  }
};

struct Images {
  float* const* tensors;
  float* workspace;
  long first, count;

  float* tensor(long index) const { return index == Place::kNowhere ? nullptr : tensors[index]; }

  float* at(Place p, long image_size) const {
    if (p.tensor == Place::kWorkspace) return workspace + p.offset * count;
    return p.tensor == Place::kNowhere ? nullptr : tensors[p.tensor] + first * image_size;
  }

  Operands operands(const Layer& l, const Convolution& c) const {
    const long in = c.down.size * l.in_row(), out = c.down.out_size * l.out_row();
    return {c, at(l.x, in), tensor(l.weights), tensor(l.bias), at(l.addend, out), at(l.y, out),
            {l.kind, l.first, l.second}};
  }
};

void run_rows(long method, const Operands& o, Range rows) {
  const long width = o.c.across.out_size;
  switch (method) {
    case kWindows: return by_windows(o, {rows.begin * width, rows.end * width}, {0, o.c.filters}, 0);
    case kDepthwise: return depthwise(o, rows);
    case kMaxPool: return by_channels<true>(o, rows);
    case kMean: return average(o, rows);
    default: return pad_rows(o, rows, method == kPadPlanes);
  }
}

// One thread's rows of the results of banded layers. Those that the next band reads too are kept.
class Bands {
 public:
  Bands(const Layer* layers, long count, long height, const Images& images)
      : layers_(layers), images_(images), height_(height), bands_(count) {}

  void run(Range rows) {
    const long last = bands_.size() - 1;
    if (last && !bands_[0].data) allocate();
    bands_[last].missing = rows;
    for (long i = last - 1; i >= 0; --i) {
      const Range next = bands_[i + 1].missing;
      bands_[i].missing = next.size() ? bands_[i].slide(layers_[i + 1].reads(next), layers_[i].out_row()) : next;
    }
    for (long i = 0; i <= last; ++i) {
      Operands o = images_.operands(layers_[i], layers_[i].c);
      if (i > 0) o.x = bands_[i - 1].origin(layers_[i].in_row());
      if (i < last) o.y = bands_[i].origin(layers_[i].out_row());
      if (bands_[i].missing.size()) run_rows(layers_[i].method, o, bands_[i].missing);
    }
  }

 private:
  struct Band {
    float* data = nullptr;
    Range held{0, 0}, missing{0, 0};

    // Where the whole map would begin.
    float* origin(long row_size) const { return data - held.begin * row_size; }

    // Makes room for `wanted`, and returns those of its rows that are still to be computed.
    Range slide(Range wanted, long row_size) {
      const bool keeps = held.begin <= wanted.begin && wanted.begin < held.end;
      const long kept = keeps ? least(held.end, wanted.end) - wanted.begin : 0;
      if (kept) std::memmove(data, data + (wanted.begin - held.begin) * row_size, 4 * kept * row_size);
      held = wanted;
      return {wanted.begin + kept, wanted.end};
    }
  };

  void allocate() {
    static thread_local Scratch scratch;
    std::vector<long> starts(bands_.size());
    long size = 0;
    for (long i = bands_.size() - 2, rows = height_; i >= 0; --i) {
      const Layer& reader = layers_[i + 1];
      rows = least((rows - 1) * reader.c.down.stride + reader.span(), reader.c.down.size);
      starts[i] = size, size += round_up(rows * reader.in_row(), 16);
    }
    float* memory = scratch.floats(size);
    for (size_t i = 0; i < bands_.size(); ++i) bands_[i].data = memory + starts[i];
  }

  const Layer* layers_;
  const Images& images_;
  long height_;
  std::vector<Band> bands_;
};

void run_in_bands(const Layer* layers, long count, const Images& images) {
  const long rows = layers[count - 1].c.down.out_size;
  long floats = 0;  // For each row of the last layer.
  double work = 0;
  for (long i = count - 1, scale = 1; i >= 0; scale *= layers[i--].c.down.stride) {
    const Convolution& c = layers[i].c;
    floats += least(scale, c.down.out_size) * layers[i].out_row();
    work += 1.0 * images.count * c.down.out_size * layers[i].out_row() * (c.filter_size() + 32);
  }
  const long threads = threads_for(work, kMultiplicationsPerThread);
  const long limit = least(kBlock / 2 / floats, threads > 1 ? images.count * rows / (4 * threads) : rows);
  const long bands = round_up(divide_up(rows, most(limit, 1)), images.count > 1 ? 1 : threads);
  Turns(images.count * bands, threads)
      .run([=, own = Bands(layers, count, divide_up(rows, bands), images)](long task, long) mutable {
        const Range band = share(rows, task % bands, bands);
        own.run({task / bands * rows + band.begin, task / bands * rows + band.end});
      });
}

void run(const Layer* layers, long count, const Images& images) {
  for (const Layer* l = layers; l < layers + count; ++l) {
    const Layer* first = l;
    while (l->banded) ++l;
    Convolution c = l->c;
    c.batch = images.count;
    const Operands o = images.operands(*l, c);
    switch (l == first ? l->method : -1) {
      case kWindows: by_windows(o); break;
      case kLarge: Winograd<LargePatches>::run(o); break;
      case kSmall: Winograd<SmallPatches>::run(o); break;
      case kStrided: Winograd<StridedPatches>::run(o); break;
      default: run_in_bands(first, l - first + 1, images);
    }
  }
}

}  // namespace

// The weights' axes are filters, taps and channels.
KERNEL pack_weights(long method, long filters, long taps, long channels, const float* weights,
                    float* packed) {
  switch (method) {
    case kLarge: return Winograd<LargePatches>::pack_weights(filters, channels, weights, packed);
    case kSmall: return Winograd<SmallPatches>::pack_weights(filters, channels, weights, packed);
    case kStrided: return Winograd<StridedPatches>::pack_weights(filters, channels, weights, packed);
    default: pack(Matrix{weights, 1, taps * channels}, taps * channels, filters, packed);
  }
}

// The workspace has `workers` parts of `size` floats, each for `together` images. Threads take such
// a group through all the layers alone, and share the groups that are left over.
KERNEL run_layers(const Layer* layers, long count, long batch, long together, long workers, long size,
                  float* const* tensors) {
  const long groups = divide_up(batch, together), threads = threads_for(kInfinity, 1);
  const long alone = threads > workers ? 0 : groups >= 8 * threads ? groups : groups / threads * threads;
  auto run_group = [&](long group, long worker) {
    const long first = group * together;
    run(layers, count, {tensors, tensors[0] + worker * size, first, least(batch - first, together)});
  };
  Turns(alone, threads).run(run_group);
  for (long group = alone; group < groups; ++group) run_group(group, 0);
}
