// Message passing on a graph.
#include "edges.h"
#include "functions.h"

namespace {

// Calls body(node) for all nodes.
template <class Body>
void for_nodes(long nodes, const long* starts, long width, Body body) {
  const long parts = threads_for(double(starts[nodes] + nodes) * width, 1 << 15);
  in_parallel(parts, [&](long part) {
    const Range own = share_of_nodes(nodes, starts, part, parts);
    for (long node = own.begin; node < own.end; ++node) body(node);
  });
}

}  // namespace

// A counting sort. Node n's edges are order[starts[n]] up to order[starts[n + 1]].
KERNEL sort_edges(long nodes, long edges, const long* ends, long* starts, long* order) {
  for (long node = 0; node <= nodes; ++node) starts[node] = 0;
  for (long edge = 0; edge < edges; ++edge) ++starts[ends[edge]];
  for (long node = 0; node < nodes; ++node) starts[node + 1] += starts[node];
  for (long edge = edges - 1; edge >= 0; --edge) order[--starts[ends[edge]]] = edge;
}

// sums[n] = the sum over n's edges e of weights[e] * rows[others[e]]. A row is `groups` runs of
// `size` numbers, each with one weight. With `own`, also products[e] = rows[others[e]] . own[n],
// run by run, which is the gradient of the weights.
KERNEL gather_sum(long nodes, long groups, long size, const long* starts, const long* order,
                  const long* others, const float* weights, const float* rows, float* sums,
                  const float* own, float* products) {
  const long width = groups * size, edges = starts[nodes];
  // If whole runs fit a vector, it takes `packed` of them at once.
  const long packed = size == 0 || kLanes % size ? 0 : kLanes / size;
  const Ints lanes = lane_numbers(), runs = lanes / int(most(size, 1)), firsts = lanes * int(size);
  for_nodes(nodes, starts, width, [&](long node) {
    float* sum_row = sums + node * width;
    const float* own_row = own ? own + node * width : nullptr;
    std::memset(sum_row, 0, 4 * width);
    for (long at = starts[node]; at < starts[node + 1]; ++at) {
      const long edge = order[at], later = order[least(at + kAhead, edges - 1)];
      __builtin_prefetch(others + order[least(at + 2 * kAhead, edges - 1)]);
      prefetch(rows + others[later] * width, width);
      if (weights) prefetch(weights + later * groups, groups);
      const float* row = rows + others[edge] * width;
      const float* weight = weights ? weights + edge * groups : nullptr;
      if (own) __builtin_prefetch(products + later * groups, 1);
      for (long c = 0, group = 0; packed && c < width; c += kLanes, group += packed) {
        const long n = width - c, count = least(groups - group, packed);
        const Vec x = load(row + c, n);
        const Vec w = weight ? __builtin_shuffle(load(weight + group, count), runs) : splat(1);
        store(sum_row + c, load(sum_row + c, n) + w * x, n);
        if (!own) continue;
        Vec dots = x * load(own_row + c, n);
        UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
          if (distance < size) dots += __builtin_shuffle(dots, lanes ^ distance);
        }
        store(products + edge * groups + group, __builtin_shuffle(dots, firsts), count);
      }
      for (long group = 0; !packed && group < groups; ++group) {
        const Vec w = splat(weight ? weight[group] : 1);
        Vec dot{};
        for (long c = group * size, end = c + size; c < end; c += kLanes) {
          const Vec x = load(row + c, end - c);
          store(sum_row + c, load(sum_row + c, end - c) + w * x, end - c);
          if (own) dot += x * load(own_row + c, end - c);
        }
        if (own) products[edge * groups + group] = sum(dot);
      }
    }
  });
}

// For each of `width` columns, a softmax over each node's edges.
KERNEL edge_softmax(long nodes, long width, double epsilon, const long* starts, const long* order,
                    const float* scores, float* shares) {
  for_nodes(nodes, starts, 8 * width, [&](long node) {
    const long *first = order + starts[node], *last = order + starts[node + 1];
    for (long c = 0; c < width; c += kLanes) {
      const long n = width - c;
      Vec highest = splat(-kInfinity), total = splat(epsilon);
      auto score = [&](long edge) { return load(scores + edge * width + c, n); };
      for (auto e = first; e < last; ++e) highest = at_least(highest, score(*e));
      for (auto e = first; e < last; ++e) total += exp(score(*e) - highest);
      for (auto e = first; e < last; ++e) {
        store(shares + *e * width + c, exp(score(*e) - highest) / total, n);
      }
    }
  });
}

KERNEL edge_softmax_backward(long nodes, long width, const long* starts, const long* order,
                             const float* shares, const float* gradients, float* results) {
  for_nodes(nodes, starts, 4 * width, [&](long node) {
    const long *first = order + starts[node], *last = order + starts[node + 1];
    for (long c = 0; c < width; c += kLanes) {
      auto of = [&](const float* x, long edge) { return load(x + edge * width + c, width - c); };
      Vec mean{};
      for (auto e = first; e < last; ++e) mean += of(shares, *e) * of(gradients, *e);
      for (auto e = first; e < last; ++e) {
        store(results + *e * width + c, of(shares, *e) * (of(gradients, *e) - mean), width - c);
      }
    }
  });
}
