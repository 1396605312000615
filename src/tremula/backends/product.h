// Small matrix products whose sizes and strides are known to the compiler. A call to BLAS
// would spend longer on choosing and packing than these spend on multiplying.
#include <c10/util/Unroll.h>

namespace tremula {

using Vector = at::vec::Vectorized<float>;
constexpr long kLanes = Vector::size();

// The strides of a matrix's rows and columns.
template <long Rows, long Columns>
struct Strides {
  static constexpr long rows = Rows, columns = Columns;
  using Transposed = Strides<Columns, Rows>;
};

constexpr long vectors(long count) { return (count + kLanes - 1) / kLanes; }

// R rows and N columns of the result, held in registers. B's rows are whole vectors.
template <long R, long N, long K, class A, long B, class C>
inline void tile(const float* a, const float* b, float* c) {
  constexpr long V = vectors(N);
  Vector sums[R][V];
  c10::ForcedUnroll<R * V>{}([&](auto i) { sums[i / V][i % V] = Vector(0.f); });
  for (long k = 0; k < K; ++k) {
    c10::ForcedUnroll<R * V>{}([&](auto i) {
      Vector left(a[i / V * A::rows + k * A::columns]);
      Vector right = Vector::loadu(b + k * B + i % V * kLanes);
      sums[i / V][i % V] = at::vec::fmadd(left, right, sums[i / V][i % V]);
    });
  }
  if constexpr (C::columns == 1 && N % kLanes == 0) {
    c10::ForcedUnroll<R * V>{}(
        [&](auto i) { sums[i / V][i % V].store(c + i / V * C::rows + i % V * kLanes); });
  } else {
    alignas(64) float spilled[R][V * kLanes];
    c10::ForcedUnroll<R * V>{}(
        [&](auto i) { sums[i / V][i % V].store(spilled[i / V] + i % V * kLanes); });
    for (long r = 0; r < R; ++r) {
      for (long n = 0; n < N; ++n) c[r * C::rows + n * C::columns] = spilled[r][n];
    }
  }
}

// All rows of N columns, where N is two vectors at most.
template <long M, long N, long K, class A, class B, class C>
void panel(const float* a, const float* b, float* c) {
  constexpr bool direct = B::columns == 1 && N % kLanes == 0;
  constexpr long width = vectors(N) * kLanes, stride = direct ? B::rows : width;
  constexpr long R = 8 / vectors(N);
  alignas(64) float packed[direct ? 1 : K * width];
  if constexpr (!direct) {
    if constexpr (N != width) std::fill_n(packed, K * width, 0.f);
    for (long k = 0; k < K; ++k) {
      for (long n = 0; n < N; ++n) packed[k * width + n] = b[k * B::rows + n * B::columns];
    }
    b = packed;
  }
  for (long m = 0; m + R <= M; m += R) {
    tile<R, N, K, A, stride, C>(a + m * A::rows, b, c + m * C::rows);
  }
  if constexpr (constexpr long m = M / R * R; m < M) {
    tile<M - m, N, K, A, stride, C>(a + m * A::rows, b, c + m * C::rows);
  }
}

// Vector multiplications, plus twice the elements that move one at a time.
template <long M, long N, long K, class B, class C>
constexpr long cost() {
  long ragged = N % kLanes ? N % (2 * kLanes) : 0;
  long moved = K * (B::columns == 1 ? ragged : N) + M * (C::columns == 1 ? ragged : N);
  return M * K * vectors(N) + 2 * moved;
}

// c = a b, for an M x K matrix and a K x N one, or the transpose of that if it is cheaper.
template <long M, long N, long K, class A, class B, class C>
void product(const float* a, const float* b, float* c) {
  using At = typename A::Transposed;
  using Ct = typename C::Transposed;
  if constexpr (cost<N, M, K, At, Ct>() < cost<M, N, K, B, C>()) {
    product<N, M, K, typename B::Transposed, At, Ct>(b, a, c);
  } else {
    constexpr long step = 2 * kLanes;
    for (long n = 0; n + step <= N; n += step) {
      panel<M, step, K, A, B, C>(a, b + n * B::columns, c + n * C::columns);
    }
    if constexpr (constexpr long n = N / step * step; n < N) {
      panel<M, N - n, K, A, B, C>(a, b + n * B::columns, c + n * C::columns);
    }
  }
}

}  // namespace tremula
