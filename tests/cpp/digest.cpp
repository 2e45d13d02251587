// Prints checksums of training with every rule in every precision, and of tables. `make portable`
// compares them between processors and compilers, so the inputs come from integers alone.
#include <iostream>
#include <random>

#include "base/checks.h"
#include "cases.h"
#include "formats/half.h"
#include "store/crc32.h"

namespace {

using namespace stepwell;
using namespace stepwell::test;

constexpr std::int64_t kSize = 20011;

std::mt19937 generator;

float draw() { return static_cast<float>(generator() >> 8) * 0x1p-23f - 1; }

std::vector<std::byte> random_tensor(DType dtype) {
  std::vector<std::byte> bytes(static_cast<std::size_t>(kSize * base::bytes_of(dtype)));
  for (std::size_t at = 0; at < bytes.size(); at += base::bytes_of(dtype)) {
    const float x = draw();
    const auto half = dtype == bfloat16 ? format::Bf16::nearest(x) : format::Fp16::nearest(x);
    if (dtype == float64) base::write_as(&bytes[at], double{x});
    if (dtype == float32) base::write_as(&bytes[at], x);
    if (base::is_half(dtype)) base::write_as(&bytes[at], static_cast<std::uint16_t>(half));
  }
  return bytes;
}

std::uint32_t dense_digest(const Rule& rule, const Precision& precision) {
  auto weight = random_tensor(precision.weight), grad = random_tensor(precision.grad);
  Optimizer optimizer(group_of(rule, precision), {.max_grad_norm = 7.0, .loss_scale = 3.0});
  optimizer.add({weight.data(), precision.weight, kSize},
                TensorView(grad.data(), precision.grad, kSize));
  for (int step = 0; step < 3; ++step) optimizer.step();
  std::uint32_t digest = store::crc32(weight);
  for (const auto& [name, tensor] : optimizer.state()) {
    const auto bytes = static_cast<std::size_t>(tensor.size() * base::bytes_of(tensor.dtype()));
    digest = store::crc32({static_cast<const std::byte*>(tensor.data()), bytes}, digest);
  }
  return digest;
}

std::uint32_t table_digest(const Rule& rule, const Initializer& init) {
  constexpr std::int64_t kDim = 21;
  Table table(kDim, {.rule = rule, .init = init, .admit_probability = 0.7, .max_rows = 500});
  std::vector<std::uint64_t> keys(400);
  std::vector<float> rows(keys.size() * kDim);
  for (int step = 0; step < 5; ++step) {
    for (std::uint64_t& key : keys) key = generator() % 1000;
    table.pull(keys, rows);
    for (float& x : rows) x += draw();
    table.push(keys, rows);
  }
  return store::crc32(table.serialize());
}

}  // namespace

int main() {
  const Initializer inits[] = {init::Uniform{}, init::Normal{}, init::TruncatedNormal{}};
  for (const Rule& rule : kRules) {
    for (const Precision& precision : kPrecisions) {
      if (suits(rule, precision)) std::cout << dense_digest(rule, precision) << ' ';
    }
    if (!std::holds_alternative<rules::AdamWScheduleFree>(rule)) {
      for (const Initializer& init : inits) std::cout << table_digest(rule, init) << ' ';
    }
    std::cout << '\n';
  }
  std::cout << table_digest(rules::Adagrad{.rowwise = true}, inits[0]) << '\n';
  std::cout << table_digest(rules::AdamW{.rowwise = true}, inits[0]) << '\n';
}
