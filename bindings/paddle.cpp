// The step of stepwell.paddle. The tuples are those of python/stepwell/paddle/_step.py.
#include <nanobind/stl/string.h>

#include <algorithm>

#include "gil.h"
#include "settings.h"
#include "stepwell/ops.h"

namespace stepwell::python {
namespace {

using namespace nb::literals;

/// The weights and tables that one norm clips together.
struct NormSet {
  double max_grad_norm = 0;
  std::vector<MergedParameter> parameters;
  std::vector<TableParameter> tables;

  /// Returns the stretch of `all` that the members use, and numbers their groups within that. A
  /// call checks every group that it is given, and a model may have hundreds of sets and of groups.
  std::span<const MergedGroup> narrow(std::span<const MergedGroup> all) {
    const auto for_each_group = [&](auto visit) {
      for (MergedParameter& parameter : parameters) visit(parameter.tensors.group);
      for (TableParameter& table : tables) visit(table.group);
    };
    std::size_t first = all.size(), end = 0;
    for_each_group([&](std::size_t group) {
      first = std::min(first, group);
      end = std::max(end, std::min(group + 1, all.size()));
    });
    for_each_group([&](std::size_t& group) { group -= first; });
    return all.subspan(first, std::max(first, end) - first);
  }
};

/// `member` is (id, group, parameter, gradient, state), where the state's tensors are in the order
/// below. For a table, the gradient is its update.
void add_member(NormSet& set, const nb::tuple& member, Importer& importer) {
  const auto id = nb::cast<std::uint32_t>(member[0]);
  const auto group = nb::cast<std::size_t>(member[1]);
  if (member[4].is_none()) {
    set.tables.push_back({id, group, nb::cast<TableUpdate*>(member[3])});
    return;
  }
  const auto name = [&] { return "step: " + nb::cast<std::string>(member[2].attr("name")); };
  MergedParameter& parameter = set.parameters.emplace_back();
  Parameter& tensors = parameter.tensors;
  tensors.id = id;
  tensors.group = group;
  tensors.weight = importer.view(member[2], name);
  tensors.grad = importer.gradient(member[3], [&] { return name() + "'s gradient"; });
  const auto state = nb::cast<nb::tuple>(member[4]);
  std::size_t read = 0;
  const auto next = [&] {
    return importer.view(state[read++], [&] { return name() + "'s state"; });
  };
  tensors.master = next();
  tensors.step = next();
  parameter.beta1_pow = next();
  parameter.beta2_pow = next();
  for (Moment& moment : tensors.moments) {
    if (read + 2 <= state.size()) moment = {next(), next()};
  }
}

/// No Python code runs between the sets, so no signal's handler can split a step.
void paddle_step(const nb::list& given_sets, const nb::list& given_groups, std::uint64_t seed,
                 const nb::callable& name_of) {
  std::vector<MergedGroup> groups;
  for (const nb::handle group : given_groups) {
    groups.push_back(
        {read_settings<Rule>(nb::cast<std::string>(group[0]), nb::cast<nb::dict>(group[1])),
         nb::cast<double>(group[2]), nb::cast<bool>(group[3])});
  }
  Importer importer;
  std::vector<NormSet> sets;
  for (const nb::handle given : given_sets) {
    sets.push_back({.max_grad_norm = nb::cast<double>(given[0])});
    for (const nb::handle member : nb::object(given[1])) {
      add_member(sets.back(), nb::cast<nb::tuple>(member), importer);
    }
  }
  // A table refuses a gradient that is not finite, which is best found before any write.
  std::ranges::partition(sets, [](const NormSet& set) { return !set.tables.empty(); });

  StepOptions options{.seed = seed, .name_of = [&](std::size_t id) {
                        const WithGil locked;
                        return nb::cast<std::string>(name_of(id));
                      }};
  const WithoutGil unlocked;
  for (NormSet& set : sets) {
    // The first call checks the settings of all groups before any write.
    const auto own =
        &set == sets.data() ? std::span<const MergedGroup>(groups) : set.narrow(groups);
    options.max_grad_norm = set.max_grad_norm;
    merged_step(set.parameters, set.tables, own, options, importer.context());
  }
}

}  // namespace

void bind_paddle(nb::module_& module) {
  module.def("paddle_step", paddle_step, "sets"_a, "groups"_a, "seed"_a, "name_of"_a);
}

}  // namespace stepwell::python
