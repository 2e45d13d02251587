#include "plan/job_builder.h"

#include <algorithm>

namespace stepwell::plan {

void JobBuilder::begin(const OperandNames& names) {
  plan_.names = names;
  for (DeviceJobs& device : plan_.devices) device.jobs.clear();
  places_.clear();
  walks_.release_all();
  sparse_.release_all();
  overlap_.begin();
  overlap_is_stale_ = true;
}

void JobBuilder::check_weight(std::uint32_t id, const TensorView& weight) const {
  const Label label{plan_.names.weight, id};
  check_memory(*plan_.call, label, weight, Access::write, home_of(weight));
  check_weight_dtype(*plan_.call, label, weight.dtype());
}

Job& JobBuilder::add(std::uint32_t id, const Parameter& tensors, const Recipe& recipe) {
  const Call& call = *plan_.call;
  const TensorView& weight = tensors.weight;
  const StateSpec& state = recipe.state;

  Job& job = new_job(home_of(weight));
  job.operands = static_cast<std::uint8_t>(kFirstMoment + state.moment_count);
  job.work = recipe.work;
  job.rule = recipe.rule;
  job.schedule = recipe.schedule;
  job.id = id;
  job.size = real_size(weight);
  job.height = weight.shape().empty() ? 1 : weight.shape()[0];
  job.streams.of[kWeight] = stream_of(weight, tensors.master);
  job.formats[kWeight] = recipe.weight_format;
  const bool only_reads = job.work == rule::Work::average || job.work == rule::Work::checksum;
  const Access access = only_reads ? Access::read : Access::write;
  overlap_.add(weight, {plan_.names.weight, id}, access);

  if (tensors.step || state.counts_steps) add_step_count(job, tensors.step, weight.device());
  job.outside_norm = only_reads;
  if (!only_reads) add_gradient(job, tensors, recipe);

  const Label master_label{plan_.names.master, id};
  if (state.master_dtype != DType::none) {
    add_state(master_label, tensors.master, state.master_dtype, weight, access);
  } else if (tensors.master) {
    call.refuse(master_label, "must be absent: this ", name_of(weight.dtype()),
                " weight keeps no master");
  }
  if (tensors.master_checksum) add_checksum(job, tensors);

  bool strided = !weight.strides().empty() || !tensors.master.strides().empty() ||
                 (!job.sparse && !tensors.grad.values.strides().empty());
  if (state.average_dtype != DType::none) {
    add_state({"the average", id}, tensors.average, state.average_dtype, weight);
    strided |= !tensors.average.strides().empty();
    job.average = stream_of(tensors.average).main;
  }
  for (std::size_t i = 0; i < state.moment_count; ++i) {
    const MomentSpec& spec = state.moments[i];
    const auto& [values, scales] = tensors.moments[i];
    const Label label{spec.name, id};
    const bool is_like_weight = spec.extent == StateExtent::element;
    // The shape of any other depends on that of the whole weight, which only its executor knows.
    add_state(label, values, spec.dtype,
              is_like_weight
                  ? weight
                  : TensorView(values.data(), values.dtype(), values.shape(), {}, weight.device()));
    strided |= is_like_weight && !values.strides().empty();
    job.streams.of[kFirstMoment + i] = stream_of(values);
    job.formats[kFirstMoment + i] = moment_format(spec.dtype, spec.non_negative);
    if (spec.dtype == DType::int8) {
      check_scales(call, label, scales, values, Access::write);
      overlap_.add(scales, label, Access::write);
      job.streams.of[kFirstMoment + i] = stream_of(values, scales);
    }
  }
  if (strided) add_walks(job, tensors, state);
  return job;
}

Job& JobBuilder::new_job(Device device) {
  std::vector<DeviceJobs>& devices = plan_.devices;
  auto found = std::ranges::find_if(
      devices, [&](const DeviceJobs& each) { return same_device(each.device, device); });
  if (found == devices.end()) found = devices.insert(found, {device, {}});
  places_.push_back({static_cast<std::uint32_t>(found - devices.begin()),
                     static_cast<std::uint32_t>(found->jobs.size()), overlap_.reads()});
  return found->jobs.emplace_back();
}

inline void JobBuilder::add_state(Label label, const TensorView& tensor, DType dtype,
                                  const TensorView& weight, Access access) {
  check_memory(*plan_.call, label, tensor, access, weight.device());
  check_dtype(*plan_.call, label, tensor, dtype);
  check_shape(*plan_.call, label, tensor, weight);
  overlap_.add(tensor, label, access);
}

void JobBuilder::add_checksum(Job& job, const Parameter& tensors) {
  const Label label{"master_checksum", job.id};
  const TensorView& checksum = tensors.master_checksum;
  if (job.formats[kWeight] != format::kId<format::Split>) {
    plan_.call->refuse(label, "must be absent: only the master of a bfloat16 weight has one");
  }
  check_memory(*plan_.call, label, checksum, Access::write, tensors.weight.device());
  check_dtype(*plan_.call, label, checksum, DType::int64);
  add_counter(label, checksum, tensors.weight.device());
  if (job.work != rule::Work::measure) job.checksum = stream_of(checksum).main;
}

void JobBuilder::add_counter(Label label, const TensorView& counter, Device device) {
  check_number(*plan_.call, label, counter, Access::write);
  // The host can advance a counter for any device, and a GPU only its own.
  if (on_gpu(counter)) check_memory(*plan_.call, label, counter, Access::write, device);
  overlap_.add(counter, label, Access::write);
}

void JobBuilder::add_step_count(Job& job, const TensorView& count, Device device) {
  const Label label{"step", job.id};
  const DType dtype = count.dtype();
  if (count && dtype != DType::int64 && dtype != DType::float64 && dtype != DType::float32) {
    plan_.call->refuse(label, "must be int64, float64 or float32, got ", name_of(dtype));
  }
  add_counter(label, count, device);
  job.steps_taken = Number::at(count);
}

void JobBuilder::add_gradient(Job& job, const Parameter& tensors, const Recipe& recipe) {
  const TensorView &weight = tensors.weight, &grad = tensors.grad.values;
  const Label label{plan_.names.grad, job.id};
  check_memory(*plan_.call, label, grad, Access::read, weight.device());
  if (!recipe.mixes_types) {
    check_dtype(*plan_.call, label, grad, weight.dtype(), widened(weight.dtype()));
  }
  if (tensors.grad.rows) return add_sparse_gradient(job, tensors, recipe.lazy);
  check_shape(*plan_.call, label, grad, weight);
  overlap_.add(grad, label, Access::read);
  job.streams.of[kGrad] = stream_of(grad);
  job.formats[kGrad] = plain_format(grad.dtype());
}

void JobBuilder::move_gradient(std::size_t index, const TensorView& grad) {
  const Place& place = places_[index];
  DeviceJobs& home = plan_.devices[place.device];
  Job& job = home.jobs[place.job];
  if (job.streams.of[kGrad].main == grad.data()) return;
  overlap_is_stale_ = true;
  check_memory(*plan_.call, {plan_.names.grad, job.id}, grad, Access::read, home.device);
  if (grad.size() != 0) overlap_.move_read(place.grad_extent, grad);
  job.streams.of[kGrad] = stream_of(grad);
}

/// The executor copies the rows out before any write, so they may overlap anything.
void JobBuilder::add_sparse_gradient(Job& job, const Parameter& tensors, bool lazy) {
  const Call& call = *plan_.call;
  const Label label{plan_.names.grad, job.id};
  const TensorView &weight = tensors.weight, &rows = tensors.grad.rows,
                   &values = tensors.grad.values;
  check_memory(call, label, rows, Access::read, weight.device());
  if ((rows.dtype() != DType::int32 && rows.dtype() != DType::int64) || rows.shape().size() != 1) {
    call.refuse(label, "must list its rows in one dimension of int32 or int64, got ",
                name_of(rows.dtype()), " of shape ", shape_of(rows));
  }
  if (weight.shape().empty() || values.shape().empty() || values.shape()[0] != rows.size() ||
      !std::ranges::equal(values.shape().subspan(1), weight.shape().subspan(1))) {
    call.refuse(label, "must have values for ", rows.size(), " rows of a weight of shape ",
                shape_of(weight), ", got shape ", shape_of(values));
  }

  SparseGradient& sparse = sparse_.take();
  sparse.rows = stream_of(rows).main;
  sparse.row_step = stride_of(rows, 0) * bytes_of(rows.dtype());
  sparse.rows_dtype = rows.dtype();
  sparse.count = rows.size();
  sparse.values = stream_of(values);
  sparse.format = plain_format(values.dtype());
  order_.set_row_major(values);
  order_.walk_of(values, sparse.walks.main);
  sparse.lazy = lazy;
  job.sparse = &sparse;
  job.formats[kGrad] = plain_format(widened(weight.dtype()));
}

void JobBuilder::add_walks(Job& job, const Parameter& tensors, const StateSpec& state) {
  const auto moments = std::span(tensors.moments).first(job.operands - kFirstMoment);
  const auto has_scales = [](const Moment& moment) { return moment.values.dtype() == DType::int8; };
  // Rows, and the blocks of 8-bit moments, are defined by index: a checkpoint has no layout.
  if (job.sparse || std::ranges::any_of(moments, has_scales) ||
      state.moments[0].extent != StateExtent::element) {
    order_.set_row_major(tensors.weight);
  } else {
    order_.set_as_in_memory(tensors.weight);
  }
  auto& walks = walks_.take();
  const auto trace = [&](const TensorView& tensor, Walk& walk) {
    order_.walk_of(tensor, walk);
    if (!walk.empty()) job.walks = &walks;
  };
  trace(tensors.weight, walks[kWeight].main);
  trace(tensors.master, walks[kWeight].extra);
  trace(job.average ? tensors.average : TensorView(), walks.average.main);
  trace(job.sparse ? TensorView() : tensors.grad.values, walks[kGrad].main);
  for (std::size_t i = 0; i < moments.size(); ++i) {
    const bool is_like_weight = state.moments[i].extent == StateExtent::element;
    trace(is_like_weight ? moments[i].values : TensorView(), walks[kFirstMoment + i].main);
  }
  const TensorView dense_grad = job.sparse ? TensorView() : tensors.grad.values;
  order_.set_as_in_memory(dense_grad);
  order_.walk_of(dense_grad, walks.grad_as_in_memory.main);
}

}  // namespace stepwell::plan
