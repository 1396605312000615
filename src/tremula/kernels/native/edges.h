// A graph's edges, sorted by the node that they write to. So each node has one thread, and adds its
// edges in their own order.
#pragma once
#include "threads.h"

constexpr long kAhead = 6;  // Edges between asking for a row and using it.

// The nodes that fall to `part` of `parts`, which have about as many edges each.
inline Range share_of_nodes(long nodes, const long* starts, long part, long parts) {
  auto first_at = [&](long work) {
    long low = 0, high = nodes;
    while (low < high) {
      const long middle = (low + high) / 2;
      if (starts[middle] + middle < work) low = middle + 1;
      else high = middle;
    }
    return low;
  };
  const Range own = share(starts[nodes] + nodes, part, parts);
  return {first_at(own.begin), first_at(own.end)};
}

INLINE void prefetch(const float* row, long width) {
  for (long at = 0; at < least(width, 256); at += 16) __builtin_prefetch(row + at);
}
