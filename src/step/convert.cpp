// Copies between formats outside a step: a master in and out, and a moment to another encoding.
#include "plan/layout.h"
#include "plan/overlap.h"
#include "step/devices.h"
#include "stepwell/step.h"

namespace stepwell {
namespace {

using namespace plan;

/// An argument of a conversion: a tensor, and its master or its scales.
struct Side {
  const char* name;
  const TensorView& main;
  const TensorView& extra;
  format::Id format;
};

void copy_between(const Call& call, const Side& from, const Side& to, cpu::Operand role,
                  const Context& context) {
  OverlapCheck overlap;
  Order order;
  order.set_row_major(from.main);
  const auto array_of = [&](const Side& side, Access access, cpu::Walks& walks) {
    const Label label{side.name};
    const format::Sizes sizes = format::kSizes[side.format];
    check_memory(call, label, side.main, access, home_of(from.main));
    check_shape(call, label, side.main, from.main);
    order.walk_of(side.main, walks.main);
    overlap.add(side.main, label, access);
    if (sizes.scale) check_scales(call, label, side.extra, side.main, access);
    if (sizes.extra) order.walk_of(side.extra, walks.extra);
    overlap.add(side.extra, label, access);
    return cpu::Array{stream_of(side.main, side.extra), side.format, &walks};
  };
  cpu::Walks from_walks, to_walks;
  const cpu::Array source = array_of(from, Access::read, from_walks);
  const cpu::Array target = array_of(to, Access::write, to_walks);
  overlap.finish(call);
  if (on_gpu(from.main)) {
    cuda::convert(stepping::queue_of(call, context, from.main.device().index), source, target,
                  from.main.size(), role);
  } else {
    cpu::convert(source, target, from.main.size(), role, context.threads);
  }
}

}  // namespace

void read_master(const TensorView& weight, const TensorView& master, const TensorView& out,
                 const Context& context) {
  const Call call{"read_master", nullptr};
  check_dtype(call, {"weight"}, weight, DType::bfloat16, DType::float16);
  check_dtype(call, {"out"}, out, DType::float32);
  if (master) {
    check_memory(call, {"master"}, master, Access::read, weight.device());
    check_dtype(call, {"master"}, master, master_dtype(weight.dtype()));
    check_shape(call, {"master"}, master, weight);
  }
  copy_between(call, {"weight", weight, master, trained_format(weight.dtype(), bool(master))},
               {"out", out, {}, plain_format(DType::float32)}, cpu::kWeight, context);
}

void write_master(const TensorView& value, const TensorView& weight, const TensorView& master,
                  const Context& context) {
  const Call call{"write_master", nullptr};
  check_dtype(call, {"value"}, value, DType::float32);
  check_dtype(call, {"weight"}, weight, DType::bfloat16, DType::float16);
  check_memory(call, {"master"}, master, Access::write, weight.device());
  check_dtype(call, {"master"}, master, master_dtype(weight.dtype()));
  check_shape(call, {"master"}, master, weight);
  copy_between(call, {"value", value, {}, plain_format(DType::float32)},
               {"weight", weight, master, trained_format(weight.dtype(), true)}, cpu::kWeight,
               context);
}

void convert_moment(const MomentSpec& spec, const Moment& from, const Moment& to,
                    const Context& context) {
  const Call call{"convert_moment", nullptr};
  const auto side = [&](const char* name, const Moment& moment) {
    const DType dtype = moment.values.dtype();
    if (dtype != DType::float32 && dtype != DType::bfloat16 && dtype != DType::int8) {
      call.refuse({name}, "must be float32, bfloat16 or int8, got ", name_of(dtype));
    }
    return Side{name, moment.values, moment.scales, moment_format(dtype, spec.non_negative)};
  };
  copy_between(call, side("from", from), side("to", to), cpu::kFirstMoment, context);
}

}  // namespace stepwell
