#include "recurrent.h"

namespace {

struct Backward {
  Layer layer;
  const float *d_outputs, *previous, *panels;
  float *d_given, *d_products, *d_memory;
  Rows saved;
  Rows d_state;
  Rows recent;  // The products' gradients of even and of odd steps.

  void prefetch(Prefetcher& ahead, long row, Range units, long step) const {
    const long size = layer.units, gates = layer.gates(), at = layer.at(step, row) * size;
    auto add = [&](const float* start) { ahead.add(start + units.begin, units.size()); };
    add(d_outputs + at);
    for (long g = 0; g < gates + (layer.cell <= kGru); ++g) {
      add(saved.at(step, row) + g * layer.padded());
    }
    for (long g = 0; g < gates; ++g) {
      add(d_given + at * gates + g * size);
      if (d_products) add(d_products + at * gates + g * size);
    }
    if (layer.cell == kGru) add(previous + at);
  }

  // Adds what flows through the weights at `step` to the gradient of the state before it.
  void products(Range rows, Range units, long step) const {
    const long depth = layer.gates() * layer.units, deep = piece(depth, 512, 16);
    const long pieces = divide_up(depth, deep), across = divide_up(units.size(), kColumns);
    Prefetcher ahead;
    for (long row = rows.begin; row < rows.end && step; ++row) {
      prefetch(ahead, row, units, step - 1);
    }
    ahead.spread_over(pieces * across * divide_up(rows.size(), kRows));
    for (long p = 0; p < pieces; ++p) {
      const long k = in_turn(p, pieces, step) * deep;
      for (long i = 0; i < across; ++i) {
        const long column = units.begin + in_turn(i, across, step) * kColumns;
        const Result result{d_state.at(0, rows.begin) + column, d_state.row_size};
        multiply_panel(rows.size(), least(depth - k, deep), recent.at(step % 2, rows.begin) + k,
                       recent.row_size, panels + column * depth + k * kColumns,
                       result.accumulating(), ahead);
      }
    }
  }

  template <Cell cell>
  void differentiate(long row, Range units, long step) const {
    const long size = layer.units, padded = layer.padded(), at = layer.at(step, row) * size;
    const float* kept = saved.at(step, row);
    float *carried = d_state.at(0, row), *shared = recent.at(step % 2, row);
    const bool live = layer.live(step, row);
    auto body = [&](long u, long n) __attribute__((always_inline)) {
      auto gate = [&](long g) { return load(kept + g * padded + u); };
      auto emit = [&](long g, Vec of_given, Vec of_product) __attribute__((always_inline)) {
        const long place = at * kGates[cell] + g * size + u;
        store(d_given + place, of_given, n), store(shared + g * size + u, of_product, n);
        if (cell == kGru) store(d_products + place, of_product, n);
      };
      auto emit_both = [&](long g, Vec d) __attribute__((always_inline)) { emit(g, d, d); };
      if (!live) {
        for (long g = 0; g < kGates[cell]; ++g) emit_both(g, Vec{});
        return;
      }
      const Vec d = load(carried + u) + load(d_outputs + at + u, n);
      store(carried + u, cell == kGru ? d * gate(1) : Vec{});
      if constexpr (cell == kLstm) {
        const Vec write = gate(0), keep = gate(1), fresh = gate(2), read = gate(3);
        const Vec squashed = quick_tanh(keep * gate(4) + write * fresh);
        float* cells = d_memory + row * size + u;
        const Vec d_cell = load(cells, n) + d * read * (1.f - squashed * squashed);
        store(cells, d_cell * keep, n);
        emit_both(0, d_cell * fresh * write * (1.f - write));
        emit_both(1, d_cell * gate(4) * keep * (1.f - keep));
        emit_both(2, d_cell * write * (1.f - fresh * fresh));
        emit_both(3, d * squashed * read * (1.f - read));
      } else if constexpr (cell == kGru) {
        const Vec reset = gate(0), keep = gate(1), fresh = gate(3);
        const Vec d_fresh = d * (1.f - keep) * (1.f - fresh * fresh);
        emit_both(0, d_fresh * gate(2) * reset * (1.f - reset));
        emit_both(1, d * (load(previous + at + u, n) - fresh) * keep * (1.f - keep));
        emit(2, d_fresh, d_fresh * reset);
      } else if constexpr (cell == kTanh) {
        emit_both(0, d * (1.f - gate(0) * gate(0)));
      } else {
        emit_both(0, gate(0) <= 0.f ? Vec{} : d);
      }
    };
    long u = units.begin;
    for (; u + kLanes <= units.end; u += kLanes) body(u, kLanes);
    if (u < units.end) body(u, units.end - u);
  }

  // The products of `step` need all units' gradients, but the gates of the step before need only
  // this part's products.
  void retreat(Part part, long step) const {
    const long blocks = divide_up(part.rows.size(), kRowBlock);
    for (long block = 0; block < blocks; ++block) {
      Range rows = share(part.rows.size(), block, blocks);
      rows = {part.rows.begin + rows.begin, part.rows.begin + rows.end};
      if (step < layer.steps) products(rows, part.units, step);
      for (long row = rows.begin; row < rows.end && step; ++row) {
        switch (layer.cell) {
          case kLstm: differentiate<kLstm>(row, part.units, step - 1); break;
          case kGru: differentiate<kGru>(row, part.units, step - 1); break;
          case kTanh: differentiate<kTanh>(row, part.units, step - 1); break;
          default: differentiate<kRelu>(row, part.units, step - 1);
        }
      }
    }
  }
};

}  // namespace

// `d_state` and `d_memory` change in place, from the last state's gradients to the first one's.
// Only a GRU has `d_products`: in the other cells they equal `d_given`.
KERNEL run_backward(long cell, long lanes, long steps, long batch, long units, long reverse,
                    const long* lengths, const float* d_outputs, const float* weight,
                    const float* previous, float* saved, long saved_size, float* panels,
                    float* d_state, long state_size, float* d_memory, float* recent,
                    long recent_size, float* d_given, float* d_products) {
  const Layer layer{cell, lanes, steps, batch, units, reverse, lengths};
  const Backward pass{layer, d_outputs, previous, panels, d_given, d_products, d_memory,
                      {saved, saved_size, layer.rows() * saved_size},
                      {d_state, state_size, 0},
                      {recent, recent_size, layer.rows() * recent_size}};
  const Team team(layer);
  const long depth = layer.gates() * units;
  in_parallel(team.size(), [&](long part) {
    const Range own = share(units, part, team.size(), kColumns);
    pack({weight + own.begin, units, 1}, depth, own.size(), panels + own.begin * depth);
  });
  team.run(layer, steps + 1, [&](Part part, long done) { pass.retreat(part, steps - done); });
}
