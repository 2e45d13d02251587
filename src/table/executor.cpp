// The share of a module's tables in an optimizer step: it sums the gradients by key, and updates
// each row once.
#include "plan/executor.h"

#include "stepwell/internal/table_step.h"
#include "table/pass/gradients.h"

namespace stepwell::table {
namespace {

/// All but apply(), which differs between rows in this process and rows elsewhere.
template <class Interface>
class TableExecutor : public Interface, public plan::Executor {
 public:
  TableExecutor(detail::Tables tables, std::vector<detail::PassGradient> sources)
      : stores_(tables, *sources.at(0).forward_pass), sources_(std::move(sources)) {}

  bool applied() const override { return applied_; }

  plan::Executor& executor(std::uint32_t id, std::size_t group) override {
    id_ = id;
    group_ = group;
    return *this;
  }

  void bind(const plan::Plan& plan, plan::HostNumbers& host) override {
    plan_ = &plan;
    rule_ = host.settings_of(plan, plan.schedules[group_]);
    naming_the_table("", [&] {
      if (applied_) throw InvalidArgument("has had these gradients applied already");
      const double most =
          std::ranges::max(sources_[0].forward_pass->tables, {}, &TablePass::lr_scale)->lr_scale;
      if (!has_float32_factors(scaled(rule_, std::max(most, 1.0)))) {
        throw InvalidArgument(plan::kFactorExpectation);
      }
      gradients_ = std::make_unique<Gradients>(sources_, plan.threads);
    });
    unready_.clear();
    for (std::size_t t = 0; t < stores_.size(); ++t) {
      const auto lock = stores_[t].lock_to_read();
      if (t == held_) ++stores_[held_++].steps;
      if (pass_of(t).is_frozen() || stores_[t].is_ready_for(rule_)) continue;
      naming_the_table(pass_of(t).name, [&] { stores_[t].check_rule(rule_); });
      unready_.push_back(t);
    }
  }

  /// Even a step that takes no norm has to know that the gradients are finite.
  rule::SquareSum measure() override {
    rule::SquareSum squares = rule::SquareSum::empty();
    squares.medium = gradients_->sum_squares(plan_->policy.measures);
    if (!squares.finite()) squares.note_nonfinite(id_);
    return squares;
  }

  std::string nonfinite_table() const override { return gradients_->first_nonfinite(); }

  /// At its first step, a table allocates the rule's state for all its rows. It keeps that state,
  /// and the rule, even if a later executor then runs out of memory; no row changes.
  void reserve(const plan::Verdict& verdict) override {
    if (verdict.skipped()) return;
    for (const std::size_t t : unready_) {
      const auto lock = stores_[t].lock_to_write();
      naming_the_table(pass_of(t).name, [&] { stores_[t].set_rule(rule_); });
    }
  }

  void finish() noexcept override {
    gradients_.reset();
    while (held_ > 0) --stores_[--held_].steps;
  }

 protected:
  const TablePass& pass_of(std::size_t t) const { return *sources_[0].forward_pass->tables[t]; }

  Stores stores_;
  Rule rule_;
  std::unique_ptr<Gradients> gradients_;
  bool applied_ = false;

 private:
  /// The store's errors know neither its name, nor which parameter of the step it is.
  template <class Work>
  void naming_the_table(const std::string& name, Work work) const {
    try {
      work();
    } catch (const InvalidArgument& error) {
      const std::string table = name.empty() ? "the table" : "the table " + name;
      plan_->call->refuse({table.c_str(), id_}, error.what());
    }
  }

  std::vector<detail::PassGradient> sources_;
  std::vector<std::size_t> unready_;  // The tables that need set_rule().
  std::size_t held_ = 0;  // The first so many stores count this step among their `steps`.
  const plan::Plan* plan_ = nullptr;
  std::uint32_t id_ = 0;
  std::size_t group_ = 0;
};

class LocalExecutor final : public TableExecutor<TableUpdate> {
 public:
  using TableExecutor::TableExecutor;

  void apply(const plan::Verdict& verdict) override {
    if (verdict.skipped()) {
      for (std::size_t t = 0; t < stores_.size(); ++t) stores_[t].holds->clear();
      return;
    }
    stores_.writing([&] {
      for (std::size_t t = 0; t < stores_.size(); ++t) {
        if (!pass_of(t).is_frozen()) stores_[t].options.rule = rule_;
      }
      gradients_->apply(stores_, Duplicates::sum, verdict.grad_factor);
    });
    applied_ = true;
  }
};

/// Sending can fail, so it is no part of the step. This only makes the message, and marks it as
/// due.
class RemoteExecutor final : public TableExecutor<detail::RemoteUpdate> {
 public:
  RemoteExecutor(Table* twin, std::vector<detail::PassGradient> sources, std::int64_t shards)
      : TableExecutor({&twin, 1}, std::move(sources)), shards_(shards) {}

  void reserve(const plan::Verdict& verdict) override {
    if (verdict.skipped()) return;
    packed_ = gradients_->pack(0, shards_, static_cast<float>(verdict.grad_factor));
    TableExecutor::reserve(verdict);
    // The twin's rule is what the server applies.
    stores_.writing([&] { stores_[0].options.rule = scaled(rule_, pass_of(0).lr_scale); });
  }

  void apply(const plan::Verdict& verdict) override { applied_ = !verdict.skipped(); }

  const detail::RowsByShard& packed() const override { return packed_; }

 private:
  std::int64_t shards_;
  detail::RowsByShard packed_;
};

}  // namespace
}  // namespace stepwell::table

namespace stepwell::detail {

std::unique_ptr<TableUpdate> local_update(Tables tables, std::vector<PassGradient> gradients) {
  return std::make_unique<table::LocalExecutor>(tables, std::move(gradients));
}

double squared_norm(std::vector<PassGradient> gradients, bool exact) {
  const cpu::DefaultFloatMode mode;
  return table::Gradients(std::move(gradients), 0).sum_squares(exact);
}

std::unique_ptr<RemoteUpdate> remote_update(Table& twin, std::vector<PassGradient> gradients,
                                            std::int64_t shards) {
  return std::make_unique<table::RemoteExecutor>(&twin, std::move(gradients), shards);
}

}  // namespace stepwell::detail
