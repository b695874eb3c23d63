// The CUDA kernels of warp_perspective. A thread block computes one tile of the destination.
#pragma once

#include <type_traits>

#include "ops/kernels/cuda/element.h"
#include "ops/kernels/warp/homography.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace jitney::cuda {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
JITNEY_HOST_DEVICE Real<T> decode(T stored) {
  if constexpr (std::is_same_v<T, Half>) {
#ifdef __CUDACC__
    return __half2float(__half(__half_raw{stored.bits}));
#else
    return bits_as<_Float16>(stored.bits);
#endif
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return bits_as<float>(uint32_t{stored.bits} << 16);
  } else {
    return stored;
  }
}

template <class T>
JITNEY_HOST_DEVICE T encode(Real<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
#ifdef __CUDACC__
    return {static_cast<__half_raw>(__float2half_rn(value)).x};
#else
    return {bits_as<uint16_t>(static_cast<_Float16>(value))};
#endif
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = bits_as<uint32_t>(value);
    const uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return {static_cast<uint16_t>(std::isnan(value) ? 0x7FC0 : rounded)};
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(rintf(fminf(fmaxf(value, 0), static_cast<T>(-1))));
  } else {
    return value;
  }
}

// The source pixels that a coordinate interpolates along one axis, with their weights.
template <class R, int Count>
struct Taps {
  int index[Count];  // Negative for a tap that takes the constant border's fill value.
  R weight[Count], derivative[Count];

  JITNEY_HOST_DEVICE Taps(double at, int64_t side, warp::Border border) {
    at = warp::reduce_coordinate(at, side, border);
    const double whole = Count == 1 ? rint(at) : floor(at);
    const auto f = static_cast<R>(at - whole);
    const int first = static_cast<int>(whole) - (Count == 4 ? 1 : 0);
    for (int i = 0; i < Count; ++i) index[i] = first + i;
    if (first < 0 || first + Count > side) {
      for (int& i : index) i = apply_border(i, static_cast<int>(side), border);
    }
    if constexpr (Count == 1) {
      weight[0] = 1;
      derivative[0] = 0;
    } else if constexpr (Count == 2) {
      weight[0] = 1 - f;
      weight[1] = f;
      derivative[0] = -1;
      derivative[1] = 1;
    } else {
      constexpr auto kA = static_cast<R>(warp::kCubicA);
      weight[0] = kA * f * (1 - f) * (1 - f);
      weight[3] = kA * f * f * (1 - f);
      weight[1] = ((kA + 2) * f - (kA + 3)) * f * f + 1;
      weight[2] = 1 - weight[0] - weight[1] - weight[3];
      derivative[0] = kA * (1 - f) * (1 - 3 * f);
      derivative[3] = kA * f * (2 - 3 * f);
      derivative[1] = (3 * (kA + 2) * f - 2 * (kA + 3)) * f;
      derivative[2] = -(derivative[0] + derivative[1] + derivative[3]);
    }
  }

  static JITNEY_HOST_DEVICE int apply_border(int i, int side, warp::Border border) {
    if (i >= 0 && i < side) return i;
    if (border == warp::Border::constant) return -1;
    if (border == warp::Border::replicate || side == 1) return i < 0 ? 0 : side - 1;
    const int period = border == warp::Border::wrap      ? side
                       : border == warp::Border::reflect ? 2 * side
                                                         : 2 * side - 2;
    i = (i % period + period) % period;
    return i < side ? i : period - i - (border == warp::Border::reflect ? 1 : 0);
  }
};

struct Location {
  int64_t n, y, x;
  double u, v, w;  // The source coordinates (u, v), after the division by w.

  [[nodiscard]] JITNEY_HOST_DEVICE bool finite() const {
    return std::isfinite(u) && std::isfinite(v);
  }
};

// Tiles are numbered by image, then row, then column.
struct Tiles {
  static constexpr int kThreads = 128;
  static constexpr int kWidth = 32;

  int64_t height, width;
  int rows;  // The height of a tile.

  [[nodiscard]] JITNEY_HOST_DEVICE int64_t count_per_image() const {
    return ceil_div(height, rows) * ceil_div(width, kWidth);
  }

  // Calls body(location) for a thread's pixels of a tile.
  template <class Body>
  JITNEY_HOST_DEVICE void for_each_pixel(int64_t tile, int thread, const warp::Matrix* maps,
                                         const Body& body) const {
    const int64_t n = tile / count_per_image();
    const int64_t tiles_per_row = ceil_div(width, kWidth);
    const int64_t within = tile - n * count_per_image();
    const int64_t top = within / tiles_per_row * rows;
    const int64_t x = within % tiles_per_row * kWidth + thread % kWidth;
    if (x >= width) return;
    const double* m = maps[n].m;
    const auto at_top = [&](int k) { return m[k] * static_cast<double>(x) + m[k + 2]; };
    const double starts[] = {at_top(0), at_top(3), at_top(6)};
    const double y_coefficients[] = {m[1], m[4], m[7]};
    const int64_t end = min_of(top + rows, height);
    for (int64_t y = top + thread / kWidth; y < end; y += kThreads / kWidth) {
      const auto sum = [&](int k) {
        return y_coefficients[k] * static_cast<double>(y) + starts[k];
      };
      body(Location{n, y, x, sum(0) / sum(2), sum(1) / sum(2), sum(2)});
    }
  }
};

template <class T, class Data>
JITNEY_HOST_DEVICE T* pixel_at(const warp::BasicImages<Data>& images, int64_t n, int64_t c,
                               int64_t y, int64_t x) {
  return static_cast<T*>(images.data) + (n * images.stride_n + c * images.stride_c) +
         (y * images.stride_y + x * images.stride_x);
}

template <class T, int Count>
struct WarpForward {
  static constexpr int kThreads = Tiles::kThreads;
  struct Shared {};
  using R = Real<T>;

  warp::Problem p;
  Tiles tiles;
  warp::Images result;

  JITNEY_HOST_DEVICE void operator()(int64_t tile, Shared&) const {
    for_each_thread<kThreads>([&](int thread) {
      const R fill = decode(encode<T>(static_cast<R>(p.fill)));
      tiles.for_each_pixel(tile, thread, p.maps, [&](const Location& at) {
        const bool finite = at.finite();
        const Taps<R, Count> x_taps(finite ? at.u : 0, p.source.width, p.border);
        const Taps<R, Count> y_taps(finite ? at.v : 0, p.source.height, p.border);
        const auto sample = [&](int64_t c) {
          return encode<T>(finite ? blend(x_taps, y_taps, at.n, c, fill) : fill);
        };
        const auto target = [&](int64_t c) { return pixel_at<T>(result, at.n, c, at.y, at.x); };
        int64_t c = 0;
        // The compiler cannot move a load past a store, so three channels are read before any is
        // written.
        for (; Count < 4 && c + 3 <= p.channels; c += 3) {
          const T values[] = {sample(c), sample(c + 1), sample(c + 2)};
          for (int k = 0; k < 3; ++k) *target(c + k) = values[k];
        }
        JITNEY_GPU_UNROLL(1)
        for (; c < p.channels; ++c) *target(c) = sample(c);
      });
    });
  }

 private:
  [[nodiscard]] JITNEY_HOST_DEVICE R blend(const Taps<R, Count>& x_taps,
                                           const Taps<R, Count>& y_taps, int64_t n, int64_t c,
                                           R fill) const {
    R sum = -R{0};  // Starting from -0 keeps the sign of a zero.
    for (int i = 0; i < Count; ++i) {
      R row_sum = -R{0};
      for (int j = 0; j < Count; ++j) {
        const int y = y_taps.index[i];
        const int x = x_taps.index[j];
        const R value = (y | x) < 0 ? fill : decode(*pixel_at<const T>(p.source, n, c, y, x));
        // A sample on a pixel's centre ignores its neighbours, even if they are NaN.
        if (x_taps.weight[j] != 0) row_sum += x_taps.weight[j] * value;
      }
      if (y_taps.weight[i] != 0) sum += y_taps.weight[i] * row_sum;
    }
    return sum;
  }
};

// For float and double.
template <class T, int Count>
struct WarpBackward {
  static constexpr int kThreads = Tiles::kThreads;
  struct Shared {
    warp::Matrix parts[kThreads];
  };

  warp::Problem p;
  Tiles tiles;
  warp::ConstImages grad_result;
  warp::Images grad_source;  // Optional. Accumulated into.
  warp::Matrix* grad_maps;   // Optional: each tile's part of the gradient.

  JITNEY_HOST_DEVICE void operator()(int64_t tile, Shared& shared) const {
    for_each_thread<kThreads>([&](int thread) {
      warp::Matrix part{};
      tiles.for_each_pixel(tile, thread, p.maps, [&](const Location& at) {
        if (at.finite()) accumulate_gradients(at, part);
      });
      if (grad_maps != nullptr) shared.parts[thread] = part;
    });
    if (grad_maps == nullptr) return;
    for_each_thread<kThreads>([&](int k) {
      if (k >= 9) return;
      double sum = 0;
      for (const warp::Matrix& part : shared.parts) sum += part.m[k];
      grad_maps[tile].m[k] = sum;
    });
  }

 private:
  JITNEY_HOST_DEVICE void accumulate_gradients(const Location& at, warp::Matrix& grad_map) const {
    const Taps<T, Count> x_taps(at.u, p.source.width, p.border);
    const Taps<T, Count> y_taps(at.v, p.source.height, p.border);
    const bool for_map = grad_maps != nullptr && Count > 1;
    T grad_u = 0;
    T grad_v = 0;
    for (int64_t c = 0; c < p.channels; ++c) {
      const T incoming = *pixel_at<const T>(grad_result, at.n, c, at.y, at.x);
      const auto for_each_tap = [&](const auto& body) {
        JITNEY_GPU_UNROLL(16)
        for (int tap = 0; tap < Count * Count; ++tap) {
          body(tap / Count, tap % Count, y_taps.index[tap / Count], x_taps.index[tap % Count]);
        }
      };
      if (for_map) {
        for_each_tap([&](int i, int j, int y, int x) {
          const T value =
              (y | x) < 0 ? static_cast<T>(p.fill) : *pixel_at<const T>(p.source, at.n, c, y, x);
          grad_u += incoming * value * y_taps.weight[i] * x_taps.derivative[j];
          grad_v += incoming * value * y_taps.derivative[i] * x_taps.weight[j];
        });
      }
      if (grad_source.data == nullptr) continue;
      for_each_tap([&](int i, int j, int y, int x) {
        if ((y | x) < 0) return;
        add_atomically(pixel_at<T>(grad_source, at.n, c, y, x),
                       incoming * y_taps.weight[i] * x_taps.weight[j]);
      });
    }
    if (!for_map) return;
    const double grad_homogeneous[] = {grad_u / at.w, grad_v / at.w,
                                       -(grad_u * at.u + grad_v * at.v) / at.w};
    const double point[] = {static_cast<double>(at.x), static_cast<double>(at.y), 1};
    for (int k = 0; k < 9; ++k) grad_map.m[k] += grad_homogeneous[k / 3] * point[k % 3];
  }
};

// Computes an image's map from its matrix or, if `grad_maps` is set, the matrix's gradient from the
// map's gradient.
struct WarpMatrices {
  const void* matrices;
  bool is_double;
  int64_t strides[3];
  bool inverse;
  const warp::Matrix* grad_maps;  // Optional.
  warp::Matrix* results;

  JITNEY_HOST_DEVICE void operator()(int64_t n) const {
    warp::Matrix matrix{};
    for (int k = 0; k < 9; ++k) {
      const int64_t at = n * strides[0] + k / 3 * strides[1] + k % 3 * strides[2];
      matrix.m[k] = is_double ? static_cast<const double*>(matrices)[at]
                              : static_cast<const float*>(matrices)[at];
    }
    const warp::Homography homography(matrix, inverse);
    results[n] = grad_maps == nullptr ? homography.map() : homography.matrix_gradient(grad_maps[n]);
  }
};

}  // namespace jitney::cuda
