// Makes a batch of matrices nearly orthogonal, with the caller's matrix products.
#pragma once

#include <array>

#include "cuda/runtime.h"
#include "plan/matrices.h"
#include "stepwell/products.h"
#include "stepwell/rules.h"

namespace stepwell::stepping {

/// The form of each matrix in a batch.
struct MatrixKind {
  std::int64_t rows = 0, columns = 0;
  DType dtype = DType::none;
  Device device;

  std::int64_t short_side() const { return rows < columns ? rows : columns; }
  std::int64_t bytes() const;
};

/// With R = X X', one iteration is X = (a + b R + c R R) X.
///
/// The next R follows from this one by products of small square matrices alone. So for an oblong X,
/// several iterations are gathered in one square factor Q, and X is multiplied only once: the Gram
/// form. Each of them magnifies the rounding errors of R by up to a * a, which limits their number.
class NewtonSchulz {
 public:
  /// All arguments must outlive it. `queue` is used only on a GPU.
  NewtonSchulz(const rules::Muon& settings, const MatrixKind& kind, const MatrixProducts& products,
               cuda::Queue queue, int threads);

  /// The work memory that run() needs for this many matrices.
  static std::int64_t work_bytes(const MatrixKind& kind, std::int64_t count);

  /// Divides each of `count` matrices by its norm, and iterates. The results replace them.
  void run(std::byte* matrices, std::int64_t count, std::byte* work);

 private:
  /// A batch in memory, as one operand of a product.
  struct Operand {
    std::byte* data = nullptr;
    std::array<std::int64_t, 3> shape{}, strides{};

    Operand transposed() const;
  };

  /// Whether the products keep only about as many bits as bf16.
  bool is_rough() const;
  int iterations_per_factor() const;
  void iterate(int iterations, const Operand& from, const Operand& to,
               std::array<Operand, 4> squares) const;
  void multiply(const Operand& out, const Operand& left, const Operand& right, double alpha = 1,
                const Operand* addend = nullptr, double beta = 0) const;
  void normalize(const Operand& from, const Operand& to) const;
  void add_to_diagonals(const Operand& squares, double amount) const;
  plan::Matrices described(const Operand& batch) const;

  const rules::Muon& settings_;
  const MatrixKind& kind_;
  const MatrixProducts& products_;
  cuda::Queue queue_;
  int threads_;
};

/// To a multiple of the alignment that fast products need.
constexpr std::int64_t aligned_for_products(std::int64_t bytes) {
  return (bytes + 255) / 256 * 256;
}

}  // namespace stepwell::stepping
