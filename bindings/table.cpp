// Binds Table, its options, and its files.
#include "arrays.h"
#include "signals.h"
#include "stepwell/internal/shards.h"

namespace stepwell::python {
namespace {

using namespace nb::literals;

void make_table_options(TableOptions* self, const std::optional<NamedSettings>& rule,
                        const NamedSettings& init, std::uint64_t seed, std::int64_t min_count,
                        double admit_probability, std::optional<std::int64_t> max_rows,
                        RowType dtype) {
  new (self) TableOptions{
      rule ? std::optional(read_settings<Rule>(rule->first, rule->second)) : std::nullopt,
      read_settings<Initializer>(init.first, init.second),
      seed,
      min_count,
      admit_probability,
      max_rows,
      static_cast<DType>(dtype)};
}

template <class... Settings>
std::vector<NamedSettings> defaults_of(const std::variant<Settings...>&) {
  return {write_settings(std::variant<Settings...>(Settings{}))...};
}

void bind_types(nb::module_& module) {
  module.def("default_rules", [] { return defaults_of(Rule{}); });
  nb::enum_<RowType>(module, "RowType")
      .value("float32", RowType::float32)
      .value("bfloat16", RowType::bfloat16);
  nb::class_<TableOptions>(module, "TableOptions")
      .def("__init__", make_table_options, "rule"_a.none(), "init"_a, "seed"_a, "min_count"_a,
           "admit_probability"_a, "max_rows"_a.none(), "dtype"_a)
      .def_prop_ro("dtype", [](const TableOptions& o) { return static_cast<RowType>(o.dtype); })
      .def_prop_ro("rule",
                   [](const TableOptions& o) {
                     return o.rule ? std::optional(write_settings(*o.rule)) : std::nullopt;
                   })
      .def_prop_ro("init", [](const TableOptions& o) { return write_settings(o.init); })
      .def_ro("seed", &TableOptions::seed)
      .def_ro("min_count", &TableOptions::min_count)
      .def_ro("admit_probability", &TableOptions::admit_probability)
      .def_ro("max_rows", &TableOptions::max_rows);

  nb::class_<TableChanges>(module, "TableChanges")
      .def(nb::init<>())
      .def_ro_static("NO_LIMIT", &TableChanges::kNoLimit)
      .def_rw("max_rows", &TableChanges::max_rows)
      .def_rw("min_count", &TableChanges::min_count)
      .def_rw("admit_probability", &TableChanges::admit_probability);
  module.def("check_first_rule", [](const std::string& name, const nb::dict& values) {
    detail::check_first_rule(read_settings<Rule>(name, values));
  });

  nb::enum_<Duplicates>(module, "Duplicates")
      .value("sum", Duplicates::sum)
      .value("mean", Duplicates::mean)
      .value("sequential", Duplicates::sequential);
}

void bind_signals(nb::module_& module) {
  const nb::exception<Interrupted> registered(module, "Interrupted", PyExc_BaseException);
  nb::class_<HeldSignals>(module, "HeldSignals")
      .def(nb::init<HeldSignals::Limits>())
      .def_static("check", &HeldSignals::check, "done"_a)
      .def_prop_rw("released", &HeldSignals::released,
                   [](HeldSignals& held, bool released) {
                     if (released) held.release();
                   })
      .def("run_handlers", [](HeldSignals& held) {
        held.release();
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
      });
}

void bind_files(nb::class_<Table>& table) {
  table
      .def(
          "save",
          [](Table& t, const Path& path, bool delta, const Progress& progress) {
            t.save(path, {delta, checking_signals(progress)});
          },
          "path"_a, "delta"_a, "progress"_a.none() = nb::none(), Unlocked())
      .def_static(
          "load",
          [](const Path& path, const Progress& progress, std::optional<RowType> dtype) {
            return Table::load(path, checking_signals(progress), dtype_of(dtype));
          },
          "path"_a, "progress"_a.none() = nb::none(), "dtype"_a.none() = nb::none(), Unlocked())
      .def(
          "save_paddle",
          [](const Table& t, const Path& path, const std::string& name, std::int64_t servers,
             const Progress& progress) {
            t.save_paddle(path, {name, servers, checking_signals(progress)});
          },
          "path"_a, "name"_a, "servers"_a, "progress"_a.none() = nb::none(), Unlocked())
      .def_static(
          "load_paddle",
          [](const Path& path, const TableOptions& options, const Progress& progress,
             std::optional<std::int64_t> dim, const std::optional<std::string>& saved_by,
             std::optional<std::int64_t> blocks) {
            return Table::load_paddle(path, options, checking_signals(progress),
                                      {dim, saved_by, blocks})
                .table;
          },
          "path"_a, "options"_a, "progress"_a.none(), "dim"_a.none(), "saved_by"_a.none(),
          "blocks"_a.none(), Unlocked())
      .def("serialize",
           [](const Table& t) {
             return adopt<std::uint8_t>([&] { return detail::serialize(t, checking_signals()); });
           })
      .def_static(
          "deserialize",
          [](const Array<const std::uint8_t>& bytes, std::optional<RowType> dtype) {
            return detail::deserialize_shard(std::as_bytes(span_of(bytes)), {}, std::nullopt,
                                             checking_signals(), dtype_of(dtype));
          },
          "bytes"_a, "dtype"_a.none() = nb::none(), Unlocked());
}

}  // namespace

void bind_table(nb::module_& module) {
  bind_types(module);
  bind_signals(module);
  nb::class_<Table> table(module, "Table");
  table.def(nb::init<std::int64_t, const TableOptions&>(), "dim"_a, "options"_a)
      .def(
          "read",
          [](Table& t, const KeyArray& array, bool counts) {
            return new_rows(array, t.dim(), [&](Table::Keys keys, std::span<float> rows) {
              counts ? t.pull(keys, rows) : t.lookup(keys, rows);
            });
          },
          nb::sig("def read(self, keys: NDArray[numpy.int64], counts: bool, /) -> "
                  "NDArray[numpy.float32]"))
      .def(
          "push",
          [](Table& t, const KeyArray& keys, const Floats& grads, Duplicates duplicates) {
            t.push(keys_of(keys), span_of(grads), duplicates);
          },
          Unlocked())
      .def(
          "assign",
          [](Table& t, const KeyArray& keys, const Floats& rows) {
            t.assign(keys_of(keys), span_of(rows));
          },
          Unlocked())
      .def(
          "set_row_lr",
          [](Table& t, const KeyArray& keys, const Floats& factors) {
            t.set_row_lr(keys_of(keys), span_of(factors));
          },
          Unlocked())
      .def(
          "erase", [](Table& t, const KeyArray& keys) { return t.erase(keys_of(keys)); },
          Unlocked())
      .def("evict", &Table::evict, Unlocked())
      .def("configure", &Table::configure, Unlocked())
      .def("lr", &Table::lr, Unlocked())
      .def("set_lr", &Table::set_lr, Unlocked())
      .def("options", &Table::options, Unlocked())
      .def("dim", &Table::dim)
      .def("keys", [](const Table& t) { return adopt<std::int64_t>([&] { return t.keys(); }); })
      .def(
          "stats",
          [](const Table& t) {
            const auto [rows, pending, dropped, evicted, bytes] = t.stats();
            return std::tuple(rows, pending, dropped, evicted, bytes);
          },
          Unlocked());
  bind_files(table);
  module.def(
      "prepare_reset",
      [](Table& t, const TableOptions& with_rule) {
        return detail::prepare_reset(t, with_rule.rule);
      },
      nb::keep_alive<0, 1>(), Unlocked());
}

}  // namespace stepwell::python
