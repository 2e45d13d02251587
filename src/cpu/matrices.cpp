#include "cpu/matrices.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "cpu/threads.h"

namespace stepwell::cpu {
namespace {

/// A large matrix is cut into up to this many pieces, for the threads to share.
constexpr std::int64_t kMatrixPieces = 64;

/// In fp64, where no square of a float overflows. The separate sums let the compiler use vectors.
template <class Format>
double sum_of_squares(const std::byte* array, std::int64_t at, std::int64_t end) {
  std::array<double, 16> sums{};
  const auto square = [array](std::int64_t index) {
    const double x = plan::load_element<Format>(array, index);
    return x * x;
  };
  for (; end - at >= std::ssize(sums); at += std::ssize(sums)) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) {
      sums[lane] += square(at + static_cast<std::int64_t>(lane));
    }
  }
  for (; at < end; ++at) sums[0] += square(at);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

template <class Format>
void normalize_one(const plan::Matrices& from, std::int64_t matrix, std::byte* to, double floor,
                   int threads) {
  const std::int64_t size = from.size_of_each();
  const std::int64_t pieces = std::clamp<std::int64_t>(size >> 14, 1, kMatrixPieces);
  const auto start = [&](std::int64_t piece) { return matrix * size + size * piece / pieces; };
  const std::byte* const source = from.data;
  std::array<double, kMatrixPieces> sums{};
  parallel_for(threads, pieces, [&](std::int64_t piece) {
    sums[static_cast<std::size_t>(piece)] =
        sum_of_squares<Format>(source, start(piece), start(piece + 1));
  });
  const double factor =
      plan::normalizing_factor(std::accumulate(sums.begin(), sums.end(), 0.0), floor);
  parallel_for(threads, pieces, [=](std::int64_t piece) {
    for (std::int64_t at = start(piece), end = start(piece + 1); at < end; ++at) {
      const double x = plan::load_element<Format>(source, at) * factor;
      plan::store_element<Format>(to, at, static_cast<typename Format::Value>(x));
    }
  });
}

}  // namespace

void normalize(const plan::Matrices& from, std::byte* to, double floor, int threads) {
  threads = threads_for(from.count * from.size_of_each(), threads);
  const bool by_matrix = from.count >= threads;
  from.with_format([&]<class Format>() {
    parallel_for(by_matrix ? threads : 1, from.count, [&](std::int64_t matrix) {
      normalize_one<Format>(from, matrix, to, floor, by_matrix ? 1 : threads);
    });
  });
}

void add_to_diagonals(const plan::Matrices& matrices, double amount) {
  for (std::int64_t i = 0; i < matrices.count * matrices.rows; ++i) {
    plan::add_to_diagonal_element(matrices, i, amount);
  }
}

}  // namespace stepwell::cpu
