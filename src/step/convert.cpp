// Copies between formats outside a step: masters in and out, and a moment to another encoding.
#include <atomic>
#include <bit>

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "plan/layout.h"
#include "plan/overlap.h"
#include "step/devices.h"
#include "step/switches.h"
#include "stepwell/internal/weights.h"
#include "stepwell/step.h"

namespace stepwell {
namespace {

using namespace plan;
using detail::WeightValue;

/// An argument of a conversion: a tensor, and its master or its scales.
struct Side {
  Label label;
  TensorView main;
  TensorView extra;
  format::Id format;
};

/// One checked conversion. The caller finishes the overlap check before it runs any.
class Copy {
 public:
  Copy(const Call& call, const Side& from, const Side& to, const Order& order,
       OverlapCheck& overlap)
      : device_(home_of(from.main)), size_(from.main.size()) {
    const auto end_of = [&](const Side& side, Access access) {
      End end{stream_of(side.main, side.extra), side.format, {}};
      const format::Sizes sizes = format::kSizes[side.format];
      check_memory(call, side.label, side.main, access, device_);
      check_shape(call, side.label, side.main, from.main);
      order.walk_of(side.main, end.walks.main);
      overlap.add(side.main, side.label, access);
      if (sizes.scale) check_scales(call, side.label, side.extra, side.main, access);
      if (sizes.extra) order.walk_of(side.extra, end.walks.extra);
      overlap.add(side.extra, side.label, access);
      return end;
    };
    from_ = end_of(from, Access::read);
    to_ = end_of(to, Access::write);
  }

  void run(const Call& call, cpu::Operand role, const Context& context) const {
    if (device_.type == DeviceType::cuda) {
      cuda::convert(stepping::queue_of(call, context, device_.index), from_.at(0), to_.at(0), size_,
                    role);
    } else {
      cpu::convert(from_.at(0), to_.at(0), size_, role, context.threads);
    }
  }

  /// Whether run_piece() can do it.
  bool is_flat() const {
    return device_.type == DeviceType::cpu && from_.is_flat() && to_.is_flat();
  }

  /// Converts some elements of a weight on this thread. Returns their terms of the checksum of a
  /// split master, which it reads while they are in the cache.
  std::uint32_t run_piece(std::int64_t begin, std::int64_t count) const {
    cpu::convert(from_.at(begin), to_.at(begin), count, cpu::kWeight, 1);
    for (const End* end : {&from_, &to_}) {
      if (end->format == format::kId<format::Split>) {
        return cpu::kernels().checksum(end->stream, begin, begin + count);
      }
    }
    return 0;
  }

 private:
  struct End {
    Stream stream;
    format::Id format = 0;
    Walks walks;

    bool is_flat() const { return walks.main.empty() && walks.extra.empty(); }
    Array at(std::int64_t element) const {
      return {cpu::advance(stream, format, element), format, &walks};
    }
  };

  Device device_;
  std::int64_t size_;
  End from_, to_;
};

/// Lays tensors of these sizes end to end, and gives each thread an equal stretch. It calls
/// sum(tensor, begin, count) for pieces that fit the cache, and returns the total of each tensor.
template <class Sum>
std::vector<std::uint32_t> sum_over_pieces(std::span<const std::int64_t> sizes, int requested,
                                           const Sum& sum) {
  constexpr std::int64_t kPiece = 4096;
  std::int64_t length = 0;
  for (const std::int64_t size : sizes) length += round_up(size);
  const int threads = cpu::threads_for(length / 2, requested);  // An update does far more.
  const std::int64_t share = round_up(length / threads + 1);
  std::vector<std::uint32_t> totals(sizes.size());
  cpu::kernels();  // It throws for a bad setting of the process, which a task must not.
  cpu::parallel_for(threads, threads, [&](std::int64_t task) {
    std::int64_t first = task * share;  // Counted from the start of the tensor at hand.
    for (std::size_t i = 0; i < sizes.size() && first + share > 0; first -= round_up(sizes[i++])) {
      const std::int64_t end = std::min(sizes[i], first + share);
      std::uint32_t total = 0;
      for (std::int64_t at = std::max<std::int64_t>(first, 0); at < end; at += kPiece) {
        total += sum(i, at, std::min(kPiece, end - at));
      }
      if (total != 0) std::atomic_ref(totals[i]).fetch_add(total, std::memory_order_relaxed);
    }
  });
  return totals;
}

/// Checks all, and then copies weights to their values or back. Returns the checksum of each split
/// master, or 0 where that would take another pass.
std::vector<std::int64_t> copy_weights(const Call& call, std::span<const WeightValue> weights,
                                       Access access, const Context& context) {
  Order order;
  OverlapCheck overlap;
  std::vector<Copy> copies;
  std::vector<std::int64_t> flat_sizes;
  copies.reserve(weights.size());
  flat_sizes.reserve(weights.size());
  for (const auto& [weight, value, master, checksum] : weights) {
    const std::size_t id = weights.size() > 1 ? copies.size() : Label::kWholeCall;
    const bool reads = access == Access::read;
    const Side wide{{reads ? "out" : "value", id}, value, {}, plain_format(DType::float32)};
    const Side narrow{{"weight", id}, weight, master, trained_format(weight.dtype(), bool(master))};
    check_dtype(call, wide.label, value, DType::float32);
    if (master || weight.dtype() != DType::float32) {
      check_dtype(call, narrow.label, weight, DType::bfloat16, DType::float16);
    }
    if (master || (!reads && is_half(weight.dtype()))) {
      check_memory(call, {"master", id}, master, access, weight.device());
      check_dtype(call, {"master", id}, master, master_dtype(weight.dtype()));
      check_shape(call, {"master", id}, master, weight);
    }
    if (checksum) {
      check_memory(call, {"master_checksum", id}, checksum, access, weight.device());
      check_dtype(call, {"master_checksum", id}, checksum, DType::int64);
      check_number(call, {"master_checksum", id}, checksum, access);
      overlap.add(checksum, {"master_checksum", id}, access);
    }
    order.set_as_in_memory(weight);
    const Copy& copy =
        copies.emplace_back(call, reads ? narrow : wide, reads ? wide : narrow, order, overlap);
    flat_sizes.push_back(copy.is_flat() ? weight.size() : 0);
  }
  overlap.finish(call);

  std::vector<std::int64_t> checksums(weights.size());
  const std::vector<std::uint32_t> terms = sum_over_pieces(
      flat_sizes, context.threads, [&](std::size_t i, std::int64_t begin, std::int64_t count) {
        return copies[i].run_piece(begin, count);
      });
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (copies[i].is_flat()) {
      checksums[i] = static_cast<std::int64_t>(format::Split::kChecksumMark + terms[i]);
    } else {
      copies[i].run(call, cpu::kWeight, context);
    }
  }
  return checksums;
}

}  // namespace

std::vector<bool> detail::read_weights(std::span<const WeightValue> weights,
                                       const Context& context) {
  const Call call{"read_master", nullptr};
  const std::vector<std::int64_t> found = copy_weights(call, weights, Access::read, context);
  std::vector<bool> is_stale(weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const WeightValue& own = weights[i];
    if (!own.master_checksum) continue;
    const std::int64_t stored = stepping::read_integer(call, own.master_checksum, context);
    is_stale[i] =
        stored != 0 &&
        stored != (found[i] ? found[i] : master_checksum(own.weight, own.master, context));
  }
  return is_stale;
}

void detail::write_weights(std::span<const WeightValue> weights, const Context& context) {
  const Call call{"write_master", nullptr};
  const std::vector<std::int64_t> found = copy_weights(call, weights, Access::write, context);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const WeightValue& own = weights[i];
    if (!own.master_checksum) continue;
    if (found[i]) {
      write_as(own.master_checksum.data(), found[i]);
    } else {
      stepping::write_checksum(call, own.weight, own.master, own.master_checksum, context);
    }
  }
}

std::vector<bool> detail::may_overflow(std::span<const WeightValue> weights,
                                       const Context& context) {
  Order order;
  Walk walk;
  std::vector<bool> result(weights.size());
  std::vector<std::int64_t> sizes(weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const TensorView& value = weights[i].value;
    if (!is_half(weights[i].weight.dtype()) || value.dtype() == weights[i].weight.dtype()) continue;
    order.set_as_in_memory(value);
    order.walk_of(value, walk);
    result[i] =
        value.device().type != DeviceType::cpu || value.dtype() != DType::float32 || !walk.empty();
    if (!result[i]) sizes[i] = value.size();
  }
  const auto count_if_beyond = [&](std::size_t i, std::int64_t begin, std::int64_t count) {
    const bool is_fp16 = weights[i].weight.dtype() == DType::float16;
    const auto largest = std::bit_cast<std::uint32_t>(is_fp16 ? 65504.0f : 0x1.fep127f);
    const std::byte* const values = stream_of(weights[i].value).main + 4 * begin;
    std::uint32_t borrows = 0;  // Magnitudes are ordered as their bits are.
    for (std::int64_t k = 0; k < count; ++k) {
      borrows |= largest - (read_as<std::uint32_t>(values + 4 * k) & 0x7fffffffu);
    }
    return borrows >> 31;
  };
  const std::vector<std::uint32_t> found = sum_over_pieces(sizes, context.threads, count_if_beyond);
  for (std::size_t i = 0; i < weights.size(); ++i) result[i] = result[i] || found[i] != 0;
  return result;
}

void read_master(const TensorView& weight, const TensorView& master, const TensorView& out,
                 const Context& context) {
  check_dtype({"read_master", nullptr}, {"weight"}, weight, DType::bfloat16, DType::float16);
  detail::read_weights(std::array{WeightValue{weight, out, master}}, context);
}

void write_master(const TensorView& value, const TensorView& weight, const TensorView& master,
                  const Context& context) {
  check_dtype({"write_master", nullptr}, {"weight"}, weight, DType::bfloat16, DType::float16);
  detail::write_weights(std::array{WeightValue{weight, value, master}}, context);
}

void convert_moment(const MomentSpec& spec, const Moment& from, const Moment& to,
                    const Context& context) {
  const Call call{"convert_moment", nullptr};
  const auto side = [&](const char* name, const Moment& moment) {
    const DType dtype = moment.values.dtype();
    if (dtype != DType::float32 && dtype != DType::bfloat16 && dtype != DType::int8) {
      call.refuse({name}, "must be float32, bfloat16 or int8, got ", name_of(dtype));
    }
    return Side{{name}, moment.values, moment.scales, moment_format(dtype, spec.non_negative)};
  };
  Order order;
  order.set_row_major(from.values);  // The blocks of 8-bit moments are defined by index.
  OverlapCheck overlap;
  const Copy copy(call, side("from", from), side("to", to), order, overlap);
  overlap.finish(call);
  copy.run(call, cpu::kFirstMoment, context);
}

}  // namespace stepwell
