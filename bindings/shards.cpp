// Binds the pieces of sharded and remote tables, from stepwell/internal/shards.h.
#include "stepwell/internal/shards.h"

#include "arrays.h"
#include "signals.h"

namespace stepwell::python {
namespace {

using namespace nb::literals;
using namespace detail;

/// The keys of a Request. They are signed in Python, since PyTorch sends no unsigned integers.
using Words = Array<const std::int32_t>;

std::span<const std::uint32_t> words_of(const Words& words) {
  return {reinterpret_cast<const std::uint32_t*>(words.data()), words.size()};
}

/// Hands the members to Python as a tuple, without a copy.
auto adopt_rows(RowsByShard rows) {
  auto packed = std::make_unique<RowsByShard>(std::move(rows));
  const nb::capsule owner(packed.get(),
                          [](void* p) noexcept { delete static_cast<RowsByShard*>(p); });
  RowsByShard& owned = *packed.release();
  const std::size_t count = owned.keys.size(), dim = static_cast<std::size_t>(owned.dim);
  return std::tuple(Array<std::int64_t>(owned.keys.data(), {count}, owner),
                    Array<float>(owned.grads.get(), {count, dim}, owner), owned.sizes,
                    owned.dropped);
}

void bind_exchange(nb::module_& module) {
  module.def("split_keys", [](const KeyArray& keys, std::int64_t shards) {
    std::vector<std::int64_t> sizes;
    auto positions = adopt<std::int64_t>([&] {
      Split split = split_keys(keys_of(keys), shards);
      sizes = std::move(split.sizes);
      return std::move(split.positions);
    });
    return std::pair(std::move(positions), std::move(sizes));
  });

  nb::class_<Request>(module, "Request")
      .def(
          "__init__",
          [](Request* self, const python::ForwardPass& forward_pass, std::int64_t shards) {
            const WithoutGil unlocked;
            new (self) Request(forward_pass.pass, shards);
          },
          "forward_pass"_a, "shards"_a)
      .def_prop_ro("key_counts", [](const Request& request) { return request.sizes().keys; })
      .def_prop_ro("word_counts", [](const Request& request) { return request.sizes().words; })
      .def_prop_ro("float_counts", [](const Request& request) { return request.sizes().floats; })
      .def_prop_ro("words",
                   [](const Request& request) {
                     const auto words = request.words();
                     return Array<std::int32_t>(const_cast<std::uint32_t*>(words.data()),
                                                {words.size()});
                   })
      .def(
          "finish",
          [](Request& request, const Floats& rows, const Array<float>& out) {
            request.finish(span_of(rows), span_of(out));
          },
          "rows"_a, "out"_a.noconvert(), Unlocked())
      .def(
          "write_gradients",
          [](const Request& request, const Floats& grad, double factor, const Array<float>& out) {
            return request.write_gradients(span_of(grad), factor, span_of(out));
          },
          "grad"_a, "factor"_a, "out"_a.noconvert(), Unlocked());

  module.def(
      "read_requests",
      [](const Words& words, const std::vector<std::int64_t>& dims,
         const python::ForwardPass* named_as) {
        return python::ForwardPass{
            read_requests(words_of(words), dims, named_as ? named_as->pass : nullptr)};
      },
      "words"_a, "dims"_a, "named_as"_a.none() = nb::none(), Unlocked());
  module.def(
      "answer",
      [](const python::Tables& tables, const python::ForwardPass& requests, bool counts,
         const Array<float>& rows) { answer(tables, requests.pass, counts, span_of(rows)); },
      "tables"_a, "requests"_a, "counts"_a, "rows"_a.noconvert(), Unlocked());

  module.def("pack_gradients", [](const Records& records, std::int64_t shards, double factor) {
    std::vector<RowsByShard> packed =
        without_gil([&] { return pack_gradients(gradients_of(records), shards, factor); });
    std::vector<decltype(adopt_rows({}))> tuples;
    tuples.reserve(packed.size());
    for (RowsByShard& rows : packed) tuples.push_back(adopt_rows(std::move(rows)));
    return tuples;
  });
  module.def("count_dropped", count_dropped, Unlocked());
}

/// Python keeps the table alive until it has applied or dropped a change.
void bind_changes(nb::module_& module) {
  nb::class_<PreparedChange>(module, "PreparedChange")
      .def("apply", [](const PreparedChange& change) { change.apply(); }, Unlocked());
  module.def(
      "prepare_answer",
      [](const python::Tables& tables, const python::ForwardPass& requests,
         const Array<float>& rows) { return prepare_answer(tables, requests.pass, span_of(rows)); },
      "tables"_a, "requests"_a, "rows"_a.noconvert(), nb::keep_alive<0, 1>(), Unlocked());
  module.def(
      "prepare_assign",
      [](Table& table, const KeyArray& keys, const Floats& rows) {
        return prepare_assign(table, keys_of(keys), span_of(rows));
      },
      "table"_a, "keys"_a, "rows"_a.noconvert(), nb::keep_alive<0, 3>(), Unlocked());
  module.def("prepare_configure", prepare_configure, Unlocked());
}

}  // namespace

void bind_shards(nb::module_& module) {
  nb::class_<Shard>(module, "Shard").def(nb::init<std::int64_t, std::int64_t>());
  module.def("make_shard", make_shard);
  module.def(
      "deserialize_shard",
      [](const Array<const std::uint8_t>& bytes, Shard shard, std::optional<std::uint64_t> seed,
         std::optional<RowType> dtype) {
        return deserialize_shard(std::as_bytes(span_of(bytes)), shard, seed, checking_signals(),
                                 dtype_of(dtype));
      },
      "bytes"_a, "shard"_a, "new_seed"_a.none(), "dtype"_a.none() = nb::none(), Unlocked());
  module.def("set_rule", [](Table& table, const std::string& name, const nb::dict& values) {
    const Rule rule = read_settings<Rule>(name, values);
    const WithoutGil unlocked;
    set_rule(table, rule);
  });
  module.def("take_differences",
             [](Table& local, Table& base, const KeyArray& keys, std::int64_t workers) {
               return adopt_rows(without_gil(
                   [&] { return take_differences(local, base, keys_of(keys), workers); }));
             });
  module.def(
      "adopt_shared",
      [](Table& local, Table& base, const KeyArray& keys, const Floats& shared) {
        adopt_shared(local, base, keys_of(keys), span_of(shared));
      },
      Unlocked());
  bind_exchange(module);
  bind_changes(module);
}

}  // namespace stepwell::python
