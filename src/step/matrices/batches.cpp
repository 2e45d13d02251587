#include "step/matrices/batches.h"

#include <algorithm>
#include <bit>
#include <tuple>

namespace stepwell::stepping {
namespace {

/// The scratch memory that a batch may take, unless one weight for each process needs more. On a
/// CPU it should stay in the cache. A GPU needs enough work for each launch.
constexpr std::int64_t kCpuScratchBytes = 8 << 20;
constexpr std::int64_t kGpuScratchBytes = 128 << 20;

/// With a side this short, bf16 products would save little, and fp32 allows fewer of them.
constexpr std::int64_t kSmallSide = 64;

void check_muon_settings(const base::Call& call, const rules::Muon& settings, std::size_t group) {
  if (settings.ns_steps >= 100) {
    call.refuse({"ns_steps", group, true}, "must be below 100, got ", settings.ns_steps);
  }
  for (const double coefficient : settings.ns_coefficients) {
    base::check_range(call, {"ns_coefficients", group, true}, coefficient, base::Range::finite);
  }
}

void check_matrix(const base::Call& call, std::uint32_t id, const Parameter& parameter,
                  bool stacked) {
  const TensorView& weight = parameter.weight;
  const base::Label label{"the weight", id};
  if (weight.shape().size() < 2 || (stacked && weight.shape().size() > 3)) {
    call.refuse(label, "must have two ", stacked ? "or three" : "or more",
                " dimensions for Muon, got shape ", base::shape_of(weight));
  }
  if (base::is_complex(weight.dtype())) call.refuse(label, "must be real for Muon");
  if (parameter.grad.rows) call.refuse({"the gradient", id}, "must be dense for Muon");
}

DType dtype_of_products(const base::Call& call, const TensorView& weight, std::int64_t short_side,
                        const MatrixProducts& products) {
  const DType asked = base::on_gpu(weight) ? products.gpu_dtype : products.cpu_dtype;
  if (!products.multiply || (asked != DType::float32 && asked != DType::bfloat16)) {
    call.refuse({"products"}, "must have a multiply() for Muon, in float32 or bfloat16");
  }
  if (weight.dtype() == DType::float64) return DType::float64;
  return short_side <= kSmallSide ? DType::float32 : asked;
}

/// A batch of one weight.
MatrixBatch batch_of(const base::Call& call, std::uint32_t id, const Parameter& parameter,
                     bool stacked, const MatrixProducts& products) {
  const TensorView& weight = parameter.weight;
  const auto place = products.peers ? products.peers->place_of(id) : std::nullopt;
  const std::span<const std::int64_t> shape = place ? place->whole_shape : weight.shape();
  BatchMember member{&parameter, id, 1, 0, std::vector<std::int64_t>(shape.size(), 1)};
  for (std::size_t d = shape.size() - 1; d > 0; --d) {
    member.strides[d - 1] = member.strides[d] * shape[d];
  }
  for (std::size_t d = 0; place && weight.size() > 0 && d < shape.size(); ++d) {
    member.offset += place->offsets[d] * member.strides[d];
  }

  const std::size_t row_dim = stacked && shape.size() == 3 ? 1 : 0;
  if (row_dim == 1) member.count = shape[0];
  MatrixKind kind{shape[row_dim], member.strides[row_dim], DType::none, base::home_of(weight)};
  kind.dtype = dtype_of_products(call, weight, kind.short_side(), products);
  return {parameter.group, kind, place ? place->team : MatrixPeers::Team{}, {member}, member.count};
}

auto key_of(const MatrixBatch& batch) {
  const MatrixKind& kind = batch.kind;
  return std::tuple(batch.group, batch.team.number, kind.rows, kind.columns, kind.dtype,
                    kind.device.type, kind.device.index);
}

/// How many matrices fit in the scratch memory of each process.
std::int64_t capacity_of(const MatrixBatch& batch) {
  const std::int64_t budget =
      batch.kind.device.type == DeviceType::cuda ? kGpuScratchBytes : kCpuScratchBytes;
  const std::int64_t each =
      batch.team.size * batch.kind.bytes() + NewtonSchulz::work_bytes(batch.kind, 1);
  // Threads take whole matrices, so a power of two keeps them all busy.
  return static_cast<std::int64_t>(
      std::bit_floor(static_cast<std::uint64_t>(std::max(budget, each) / each)));
}

}  // namespace

std::vector<MatrixBatch> make_batches(const base::Call& call, std::span<const Parameter> parameters,
                                      std::span<const Group> groups,
                                      const MatrixProducts& products) {
  for (std::size_t i = 0; i < groups.size(); ++i) {
    if (is_muon(groups[i])) check_muon_settings(call, std::get<rules::Muon>(groups[i].rule), i);
  }
  std::vector<MatrixBatch> singles;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& parameter = parameters[i];
    const auto* settings = std::get_if<rules::Muon>(&groups[parameter.group].rule);
    if (!settings || !parameter.grad.values) continue;
    const std::uint32_t id = parameter.id.value_or(static_cast<std::uint32_t>(i));
    check_matrix(call, id, parameter, settings->stacked);
    MatrixBatch single = batch_of(call, id, parameter, settings->stacked, products);
    if (single.count * single.kind.rows * single.kind.columns > 0)
      singles.push_back(std::move(single));
  }
  std::ranges::sort(singles, {}, [](const MatrixBatch& single) {
    return std::pair(key_of(single), single.members[0].id);
  });

  std::vector<MatrixBatch> batches;
  for (MatrixBatch& single : singles) {
    const std::int64_t capacity = capacity_of(single), ranks = single.team.size;
    if (batches.empty() || key_of(batches.back()) != key_of(single) ||
        batches.back().count + single.count > capacity * ranks) {
      batches.push_back(std::move(single));
    } else {
      MatrixBatch& batch = batches.back();
      single.members[0].offset += batch.count * batch.kind.rows * batch.kind.columns;
      batch.members.push_back(std::move(single.members[0]));
      batch.count += single.count;
    }
    batches.back().at_once = std::min(capacity, (batches.back().count + ranks - 1) / ranks);
  }
  return batches;
}

}  // namespace stepwell::stepping
