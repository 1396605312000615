#include "recurrent.h"

namespace {

struct Forward {
  Layer layer;
  const float *given, *bias, *panels;
  float *outputs, *previous, *memory;
  Rows state;  // Of even and of odd steps.
  Rows saved;  // The products, and then what the backward pass needs, each padded.

  void products(Range rows, Range units, long step) const {
    const long size = layer.units, gates = layer.gates();
    const long across = divide_up(units.size(), kColumns);
    Prefetcher ahead;
    for (long row = rows.begin; row < rows.end; ++row) {
      const long at = layer.at(step, row) * size;
      for (long g = 0; g < gates; ++g) {
        ahead.add(given + at * gates + g * size + units.begin, units.size());
      }
      ahead.add(outputs + at + units.begin, units.size());
      if (!previous) continue;
      ahead.add(previous + at + units.begin, units.size());
      if (layer.cell > kGru) continue;
      ahead.add(saved.at(step, row) + gates * layer.padded() + units.begin, units.size());
    }
    ahead.spread_over(gates * across * divide_up(rows.size(), kRows));
    for (long g = 0; g < gates; ++g) {
      for (long i = 0; i < across; ++i) {
        const long column = in_turn(g, gates, step) * layer.padded() + units.begin +
                            in_turn(i, across, step) * kColumns;
        multiply_panel(rows.size(), size, state.at(step % 2, rows.begin), state.row_size,
                       panels + column * size,
                       {saved.at(step, rows.begin) + column, saved.row_size}, ahead);
      }
    }
  }

  template <Cell cell>
  void activate(long row, Range units, long step) const {
    const long size = layer.units, padded = layer.padded(), at = layer.at(step, row) * size;
    const float *x = given + at * kGates[cell], *old = state.at(step % 2, row);
    float *kept = saved.at(step, row), *next = state.at(1 - step % 2, row);
    float* cells = cell == kLstm ? memory + row * size : nullptr;
    auto each_vector = [&](auto body) __attribute__((always_inline)) {
      long u = units.begin;
      for (; u + kLanes <= units.end; u += kLanes) body(u, kLanes);
      if (u < units.end) body(u, units.end - u);
    };
    auto input = [&](long g, long u, long n) { return load(x + g * size + u, n); };
    auto product = [&](long g, long u, long n) {
      const Vec sum = load(kept + g * padded + u);
      return bias ? sum + load(bias + g * size + u, n) : sum;
    };
    if (previous) each_vector([&](long u, long n) { store(previous + at + u, load(old + u), n); });
    if (!layer.live(step, row)) {
      return each_vector([&](long u, long n) {
        store(next + u, load(old + u)), store(outputs + at + u, Vec{}, n);
      });
    }
    // Short loops with few steps that depend on each other, so the processor overlaps many rounds.
    auto gate = [&](long g, long u) { return load(kept + g * padded + u); };
    auto keep = [&](long g, long u, Vec y) { store(kept + g * padded + u, y); };
    auto finish = [&](long u, long n, Vec y) { store(next + u, y), store(outputs + at + u, y, n); };
    if constexpr (cell == kTanh || cell == kRelu) {
      return each_vector([&](long u, long n) __attribute__((always_inline)) {
        const Vec sum = input(0, u, n) + product(0, u, n);
        const Vec hidden = cell == kTanh ? quick_tanh(sum) : at_least(sum, Vec{});
        keep(0, u, hidden), finish(u, n, hidden);
      });
    }
    for (long g = 0; g < kGates[cell]; ++g) {
      if (g == 2) continue;
      each_vector([&](long u, long n) __attribute__((always_inline)) {
        keep(g, u, exp(-input(g, u, n) - product(g, u, n)));
      });
      each_vector([&](long u, long) { keep(g, u, 1.f / (1.f + gate(g, u))); });
    }
    if constexpr (cell == kLstm) {
      each_vector([&](long u, long n) __attribute__((always_inline)) {
        keep(2, u, quick_tanh(input(2, u, n) + product(2, u, n)));
      });
      each_vector([&](long u, long n) __attribute__((always_inline)) {
        const Vec before = load(cells + u, n);
        const Vec after = gate(1, u) * before + gate(0, u) * gate(2, u);
        keep(4, u, before), store(cells + u, after, n);
      });
      each_vector([&](long u, long n) __attribute__((always_inline)) {
        finish(u, n, gate(3, u) * quick_tanh(load(cells + u, n)));
      });
    } else {
      each_vector([&](long u, long n) __attribute__((always_inline)) {
        const Vec recurrent = product(2, u, n);
        keep(2, u, recurrent), keep(3, u, quick_tanh(input(2, u, n) + gate(0, u) * recurrent));
      });
      each_vector([&](long u, long n) __attribute__((always_inline)) {
        finish(u, n, gate(3, u) + gate(1, u) * (load(old + u) - gate(3, u)));
      });
    }
  }

  void advance(Part part, long step) const {
    const long blocks = divide_up(part.rows.size(), kRowBlock);
    for (long block = 0; block < blocks; ++block) {
      Range rows = share(part.rows.size(), block, blocks);
      rows = {part.rows.begin + rows.begin, part.rows.begin + rows.end};
      products(rows, part.units, step);
      for (long row = rows.begin; row < rows.end; ++row) {
        switch (layer.cell) {
          case kLstm: activate<kLstm>(row, part.units, step); break;
          case kGru: activate<kGru>(row, part.units, step); break;
          case kTanh: activate<kTanh>(row, part.units, step); break;
          default: activate<kRelu>(row, part.units, step);
        }
      }
    }
  }
};

}  // namespace

// `state` is [2, rows, state_size], and starts in the first half. `memory` changes in place.
// Without `previous`, which receives the state before each step, `saved` has only one step.
KERNEL run_forward(long cell, long lanes, long steps, long batch, long units, long reverse,
                   const long* lengths, const float* given, const float* weight, const float* bias,
                   float* panels, float* state, long state_size, float* memory, float* outputs,
                   float* previous, float* saved, long saved_size) {
  const Layer layer{cell, lanes, steps, batch, units, reverse, lengths};
  const Forward pass{layer, given, bias, panels, outputs, previous, memory,
                     {state, state_size, layer.rows() * state_size},
                     {saved, saved_size, previous ? layer.rows() * saved_size : 0}};
  const Team team(layer);
  in_parallel(team.size(), [&](long part) {
    const Range own = share(units, part, team.size(), kColumns);
    for (long g = 0; g < layer.gates(); ++g) {
      pack({weight + (g * units + own.begin) * units, 1, units}, units, own.size(),
           panels + (g * layer.padded() + own.begin) * units);
    }
  });
  team.run(layer, steps, [&](Part part, long step) { pass.advance(part, step); });
}
