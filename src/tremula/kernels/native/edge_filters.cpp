// Messages that are weighted by a two-layer network of each edge's features:
//   sums[target] += rows[source] * scale * ((act(features x first + bias) + shift) x second + bias)
// The edges pass in blocks that stay in the cache, and the backward pass computes them again.
#include "activations.h"
#include "edges.h"
#include "matrices.h"

namespace {

constexpr long kEdges = 32 * kRows;

INLINE Activated softplus(Vec x) {
  // log(1 + e) = 2 atanh(s), and s is at most a third.
  const Vec e = exp(-abs(x)), s = e / (e + 2.f);
  const Vec tail = s * polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9, 2.f / 11, 2.f / 13);
  return {at_least(x, Vec{}) + tail, (x > 0 ? splat(1) : e) / (e + 1.f)};
}

INLINE Activated hyperbolic(Vec x) {
  const Vec y = tanh(x);
  return {y, 1.f - y * y};
}

INLINE Activated relu(Vec x) { return activated<kClamp>(x, Vec{}, splat(__builtin_nanf(""))); }
INLINE Activated silu(Vec x) { return activated<kSilu>(x, Vec{}, Vec{}); }

template <Activated activate(Vec)>
void activate_all(float* x, float* slopes, long count, float shift) {
  for (long i = 0; !slopes && i < count; i += kLanes) store(x + i, activate(load(x + i)).value + shift);
  for (long i = 0; slopes && i < count; i += kLanes) {
    const Activated y = activate(load(x + i));
    store(x + i, y.value + shift), store(slopes + i, y.slope);
  }
}

// In the order of `ACTIVATIONS` in edge_filters.py.
constexpr decltype(&activate_all<relu>) kActivations[] = {
    activate_all<softplus>, activate_all<relu>, activate_all<silu>, activate_all<hyperbolic>};

void add_rows(const float* rows, long count, long width, float* total) {
  for (long c = 0; c < width; c += kLanes) {
    Vec sum{};
    for (long i = 0; i < count; ++i) sum += load(rows + i * width + c, width - c);
    store(total + c, load(total + c, width - c) + sum, width - c);
  }
}

struct Network {
  long inputs, hidden, width, activation;
  double shift;
  const float *features, *first, *first_bias, *second, *second_bias;
};

// One thread's edges, a block at a time.
struct Block {
  const Network& net;
  float *features, *hidden, *slopes = nullptr, *filters;

  Block(const Network& net, bool with_slopes) : net(net) {
    static thread_local Scratch scratch;
    features = scratch.floats(kEdges * (net.inputs + 2 * net.hidden + net.width));
    hidden = features + kEdges * net.inputs, filters = hidden + kEdges * net.hidden;
    if (with_slopes) slopes = filters + kEdges * net.width;
  }

  // `left` edges may be read from `edges`, of which this takes `count`.
  void compute(const long* edges, long count, long left) {
    const long k = net.inputs, h = net.hidden, d = net.width;
    for (long i = 0; i < count; ++i) {
      prefetch(net.features + edges[least(i + 2 * kAhead, left - 1)] * k, k + 15);
      std::memcpy(features + i * k, net.features + edges[i] * k, 4 * k);
    }
    multiply(count, h, k, {features, k, 1}, Matrix{net.first, h, 1}, {hidden, h, net.first_bias});
    for (long i = count * h; i % kLanes; ++i) hidden[i] = 0;
    kActivations[net.activation](hidden, slopes, count * h, net.shift);
    multiply(count, d, h, {hidden, h, 1}, Matrix{net.second, d, 1}, {filters, d, net.second_bias});
  }
};

}  // namespace

// The edges are sorted by target.
KERNEL filter_sum(long parts, long nodes, const long* starts, const long* order, const long* sources,
                  long inputs, long hidden, long width, long activation, double shift,
                  const float* features, const float* first, const float* first_bias,
                  const float* second, const float* second_bias, const float* scales,
                  const float* rows, float* sums) {
  const Network net{inputs,   hidden, width,      activation, shift,
                    features, first,  first_bias, second,     second_bias};
  in_parallel(parts, [&](long part) {
    const Range own = share_of_nodes(nodes, starts, part, parts);
    std::memset(sums + own.begin * width, 0, 4 * own.size() * width);
    Block block(net, false);
    long node = own.begin;
    for (long at = starts[node], end = starts[own.end]; at < end; at += kEdges) {
      const long count = least(kEdges, end - at), *edges = order + at;
      block.compute(edges, count, end - at);
      for (long i = 0; i < count; ++i) {
        while (starts[node + 1] <= at + i) ++node;
        prefetch(rows + sources[edges[least(i + kAhead, count - 1)]] * width, width);
        const float *row = rows + sources[edges[i]] * width, *filter = block.filters + i * width;
        const float scale = scales ? scales[edges[i]] : 1;
        float* sum = sums + node * width;
        for (long c = 0, n = width; n > 0; c += kLanes, n -= kLanes) {
          store(sum + c, load(sum + c, n) + load(row + c, n) * (load(filter + c, n) * scale), n);
        }
      }
    }
  });
}

// The edges are sorted by source. Each part adds to its own `d_first` and `d_second`, whose last
// rows are the biases'. `d_features` and `d_scales` may be null.
KERNEL filter_sum_backward(long parts, long nodes, const long* starts, const long* order,
                           const long* targets, long inputs, long hidden, long width,
                           long activation, double shift, const float* features, const float* first,
                           const float* first_bias, const float* second, const float* second_bias,
                           const float* scales, const float* rows, const float* gradients,
                           float* d_rows, float* d_first, float* d_second, float* d_features,
                           float* d_scales) {
  const Network net{inputs,   hidden, width,      activation, shift,
                    features, first,  first_bias, second,     second_bias};
  const long k = inputs, h = hidden, d = width;
  in_parallel(parts, [&](long part) {
    const Range own = share_of_nodes(nodes, starts, part, parts);
    std::memset(d_rows + own.begin * d, 0, 4 * own.size() * d);
    const Result to_first = Result{d_first + part * (k + 1) * h, h}.accumulating();
    const Result to_second = Result{d_second + part * (h + 1) * d, d}.accumulating();
    Block block(net, true);
    long node = own.begin;
    for (long at = starts[node], end = starts[own.end]; at < end; at += kEdges) {
      const long count = least(kEdges, end - at), *edges = order + at;
      for (long i = 0; i < count; ++i) {
        __builtin_prefetch(targets + edges[i]);
        if (scales) __builtin_prefetch(scales + edges[i]);
      }
      block.compute(edges, count, end - at);
      // From here on, each buffer's gradient takes its place.
      for (long i = 0; i < count; ++i) {
        while (starts[node + 1] <= at + i) ++node;
        prefetch(gradients + targets[edges[least(i + kAhead, count - 1)]] * d, d);
        const float *gradient = gradients + targets[edges[i]] * d, *row = rows + node * d;
        const float scale = scales ? scales[edges[i]] : 1;
        float *filter = block.filters + i * d, *d_row = d_rows + node * d;
        Vec d_scale{};
        for (long c = 0, n = d; n > 0; c += kLanes, n -= kLanes) {
          const Vec g = load(gradient + c, n), w = load(filter + c, n), both = g * load(row + c, n);
          store(d_row + c, load(d_row + c, n) + g * (w * scale), n);
          store(filter + c, both * scale, n);
          d_scale += both * w;
        }
        if (d_scales) d_scales[edges[i]] = sum(d_scale);
      }
      const Matrix d_filters{block.filters, d, 1}, d_hidden{block.hidden, h, 1};
      multiply(h, d, count, {block.hidden, 1, h}, d_filters, to_second);
      add_rows(block.filters, count, d, to_second.data + h * d);
      multiply(count, h, d, d_filters, Matrix{second, 1, d}, {block.hidden, h});
      for (long i = 0; i < count * h; i += kLanes) {
        store(block.hidden + i, load(block.hidden + i) * load(block.slopes + i));
      }
      multiply(k, h, count, {block.features, 1, k}, d_hidden, to_first);
      add_rows(block.hidden, count, h, to_first.data + k * h);
      if (!d_features) continue;
      multiply(count, k, h, d_hidden, Matrix{first, 1, h}, {block.features, k});
      for (long i = 0; i < count; ++i) {
        std::memcpy(d_features + edges[i] * k, block.features + i * k, 4 * k);
      }
    }
  });
}
