#include "step/matrices/newton_schulz.h"

#include <algorithm>

#include "cpu/matrices.h"
#include "cuda/matrices.h"
#include "plan/layout.h"

namespace stepwell::stepping {
namespace {

std::int64_t bytes_of_squares(const MatrixKind& kind, std::int64_t count) {
  return aligned_for_products(count * kind.short_side() * kind.short_side() *
                              base::bytes_of(kind.dtype));
}

}  // namespace

std::int64_t MatrixKind::bytes() const { return rows * columns * base::bytes_of(dtype); }

NewtonSchulz::NewtonSchulz(const rules::Muon& settings, const MatrixKind& kind,
                           const MatrixProducts& products, cuda::Queue queue, int threads)
    : settings_(settings), kind_(kind), products_(products), queue_(queue), threads_(threads) {}

std::int64_t NewtonSchulz::work_bytes(const MatrixKind& kind, std::int64_t count) {
  return aligned_for_products(count * kind.bytes()) + 4 * bytes_of_squares(kind, count);
}

void NewtonSchulz::run(std::byte* matrices, std::int64_t count, std::byte* work) {
  const auto batch = [&](std::byte* data, std::int64_t rows, std::int64_t columns) {
    return Operand{data, {count, rows, columns}, {rows * columns, columns, 1}};
  };
  Operand from = batch(matrices, kind_.rows, kind_.columns);
  Operand to = batch(work, kind_.rows, kind_.columns);
  work += aligned_for_products(count * kind_.bytes());
  std::array<Operand, 4> squares;
  for (Operand& square : squares) {
    square = batch(work, kind_.short_side(), kind_.short_side());
    work += bytes_of_squares(kind_, count);
  }

  // Each factor moves X to the other buffer, so an odd number of them must start from there.
  const auto total = static_cast<int>(settings_.ns_steps);
  const int most = iterations_per_factor(), factors = (total + most - 1) / most;
  normalize(from, factors % 2 != 0 ? to : from);
  if (factors % 2 != 0) std::swap(from, to);
  const auto done_after = [&](int factor) {
    return (2 * factor * total + factors) / (2 * factors);
  };
  for (int factor = 0; factor < factors; ++factor) {
    iterate(done_after(factor + 1) - done_after(factor), from, to, squares);
    std::swap(from, to);
  }
}

bool NewtonSchulz::is_rough() const {
  return kind_.dtype == DType::bfloat16 ||
         (kind_.dtype == DType::float32 && !products_.float32_is_exact);
}

/// With the default coefficients it is 2 in bf16 and 6 in fp32. At 3 in bf16, the error on
/// ill-conditioned matrices is more than twice that of the plain form.
int NewtonSchulz::iterations_per_factor() const {
  // Each further one saves two products with X, and costs three more of the squares.
  if (2 * std::max(kind_.rows, kind_.columns) <= 3 * kind_.short_side()) return 1;
  const double growth = std::max(2.0, settings_.ns_coefficients[0] * settings_.ns_coefficients[0]);
  int iterations = 1;
  for (double error = is_rough() ? 0x1p-9 : 0x1p-24; (error *= growth) <= 0x1p-5;) ++iterations;
  return iterations;
}

void NewtonSchulz::iterate(int iterations, const Operand& from, const Operand& to,
                           std::array<Operand, 4> squares) const {
  const auto [a, b, c] = settings_.ns_coefficients;
  auto& [r, z, q, spare] = squares;
  const bool is_tall = kind_.rows > kind_.columns;
  const Operand wide = is_tall ? from.transposed() : from;
  const auto multiply_x = [&](const Operand& factor, double beta) {
    multiply(to, is_tall ? from : factor, is_tall ? factor.transposed() : from, 1, &from, beta);
  };

  // An iteration's factor is Z + rest. Putting a on Z's diagonal spares the products an addend, but
  // in bf16 it would round away too much of Z.
  const double rest = is_rough() ? a : 0;
  multiply(r, wide, wide.transposed());
  for (int i = 0; i < iterations; ++i) {
    multiply(z, r, r, c, &r, b);
    if (!is_rough()) add_to_diagonals(z, a);
    if (iterations == 1) return multiply_x(z, rest);
    if (i + 1 < iterations) {  // R = factor * R * factor
      multiply(spare, r, z, 1, &r, rest);
      multiply(r, z, spare, 1, &spare, rest);
    }
    if (i == 0) {
      if (is_rough()) add_to_diagonals(z, a);
      std::swap(q, z);
    } else {
      multiply(spare, z, q, 1, &q, rest);
      std::swap(q, spare);
    }
  }
  multiply_x(q, 0);
}

NewtonSchulz::Operand NewtonSchulz::Operand::transposed() const {
  return {data, {shape[0], shape[2], shape[1]}, {strides[0], strides[2], strides[1]}};
}

void NewtonSchulz::multiply(const Operand& out, const Operand& left, const Operand& right,
                            double alpha, const Operand* addend, double beta) const {
  const auto view = [&](const Operand& operand) {
    return TensorView(operand.data, kind_.dtype, operand.shape, operand.strides, kind_.device);
  };
  products_.multiply(
      {view(out), view(left), view(right), beta != 0 ? view(*addend) : TensorView(), alpha, beta});
}

plan::Matrices NewtonSchulz::described(const Operand& batch) const {
  return {batch.data, batch.shape[0], batch.shape[1], batch.shape[2],
          plan::plain_format(kind_.dtype)};
}

void NewtonSchulz::normalize(const Operand& from, const Operand& to) const {
  if (kind_.device.type == DeviceType::cuda) {
    cuda::normalize(queue_, described(from), to.data, settings_.eps);
  } else {
    cpu::normalize(described(from), to.data, settings_.eps, threads_);
  }
}

void NewtonSchulz::add_to_diagonals(const Operand& squares, double amount) const {
  if (kind_.device.type == DeviceType::cuda) {
    cuda::add_to_diagonals(queue_, described(squares), amount);
  } else {
    cpu::add_to_diagonals(described(squares), amount);
  }
}

}  // namespace stepwell::stepping
