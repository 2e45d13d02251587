// Reads a PyTorch optimizer's parameters, gradients and state into the library's Parameters.
//
// Anything may replace any of these tensors between steps, so each step reads them all again. For
// whatever a steady step does not meet, such as missing state or a gradient that is not a plain
// tensor, the reader asks Python: `call` is the Call of python/stepwell/optim/_call.py.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "../importer.h"
#include "private.h"
#include "stepwell/step.h"

namespace stepwell::python::torch {

/// The keys in a parameter's state dict under one StateSpec.
struct StateKeys {
  struct Entry : StateTensor {
    nb::object key;
  };

  StateSpec spec;
  std::vector<Entry> entries;
};

/// What a reader keeps from one step to the next. It holds no reference to any tensor.
struct ReaderCache {
  /// A tensor whose storage has been found large enough. While the same object exports the same
  /// address, that question, which is slow, is not asked again.
  struct Checked {
    const PyObject* object = nullptr;
    const void* data = nullptr;
  };

  std::vector<Parameter> parameters;
  std::vector<Checked> checked;  // In the order of reading.
  std::vector<StateKeys> keys;
  ObjectPrefetcher prefetcher;
  bool expects_sparse = false;
  /// By id, the versions at which the last step left bf16 weights with sparse gradients.
  std::map<std::uint32_t, std::int64_t> left_at;
};

/// It serves one step, and keeps all tensors alive until it is destroyed.
class Reader {
 public:
  Reader(ReaderCache& cache, nb::handle state, nb::handle call, nb::handle ranks);

  /// Reads the parameters of the next group.
  void read(const Group& group, std::size_t group_index, nb::handle params);

  /// Reads only the parameter with this id, for a step inside backward.
  void read_one(const Group& group, std::size_t group_index, std::uint32_t id, nb::handle param);

  /// Those that have a gradient or an average. An id counts through all groups, as `state_dict()`
  /// does.
  std::span<const Parameter> parameters() const { return {cache_.parameters.data(), count_}; }
  bool found_a_gradient() const { return updated_.size() > 0 || !tables_.empty(); }
  std::span<const TableParameter> tables() const { return tables_; }

  /// A parameter on a GPU that has a gradient, if there is one.
  nb::handle gpu_parameter() const { return gpu_parameter_; }

  /// Returns the parameters that have a gradient, and prefetches their objects: the caller is about
  /// to advance their version counters, and the update has pushed those out of the cache.
  const nb::list& mark_updated();

  Importer& importer() { return importer_; }
  std::string name_of(std::size_t id) const;

 private:
  bool view_kept(nb::handle tensor, TensorView& view, bool is_weight);
  bool view(nb::handle tensor, TensorView& view);
  bool is_dtensor(nb::handle tensor);

  void read_parameter(const Group& group, std::size_t group_index, nb::handle param);
  void read_average(const Group& group, nb::handle param, nb::handle state, Parameter& parameter);
  bool view_state(nb::handle state, const StateKeys::Entry& entry, Parameter& parameter);
  bool view_rows(nb::handle grad, Gradient& out);
  void read_gradient(const Group& group, nb::handle grad, bool is_new, Gradient& out);
  void read_state(const Group& group, nb::handle param, nb::handle state, Parameter& parameter);
  bool is_untouched(nb::handle param, const Parameter& parameter);
  bool try_state(nb::handle state, Parameter& parameter);
  void find_keys(const Group& group, const TensorView& weight);

  ReaderCache& cache_;
  nb::handle state_;
  nb::handle call_;
  nb::handle ranks_;  // None in a step that shares no norm.
  Importer importer_;

  std::size_t count_ = 0;
  std::vector<TableParameter> tables_;
  nb::list updated_;
  std::vector<std::pair<std::size_t, std::size_t>> weight_lines_;  // In the prefetcher.
  std::map<std::uint32_t, std::int64_t> to_leave_at_;
  nb::handle gpu_parameter_;

  // About the parameter at hand.
  std::uint32_t id_ = 0;
  bool sharded_ = false;  // Whether it is a DTensor.
  const StateKeys* keys_ = nullptr;
  DType keys_dtype_ = DType::none;
  std::size_t keys_dimensions_ = 0;
  bool keys_depend_on_shape_ = false;

  std::size_t checks_ = 0;
  bool found_new_tensor_ = false;
  Py_ssize_t state_cursor_ = 0;
  PyTypeObject* last_plain_type_ = nullptr;
  PyTypeObject* last_dense_type_ = nullptr;  // Of a parameter that is no handle.
};

}  // namespace stepwell::python::torch
