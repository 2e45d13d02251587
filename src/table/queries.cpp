// Table's methods that report on keys, and change nothing.
#include <algorithm>

#include "base/checks.h"
#include "stepwell/table.h"
#include "table/rows/store.h"

namespace stepwell {
namespace {

/// Sets each key's answer to answer_of(its entry). The entry of an unknown key is vacant.
template <class Answer, class AnswerOf>
void answer_each(const table::Store& store, const char* operation, Table::Keys keys,
                 std::span<Answer> answers, AnswerOf answer_of) {
  if (answers.size() != keys.size()) {
    base::Call{operation, nullptr}.refuse({"out"}, "must have an element for each of ", keys.size(),
                                          " keys, got ", answers.size());
  }
  const auto lock = store.lock_to_read();
  for (std::size_t i = 0; i < keys.size(); ++i) answers[i] = answer_of(store.index.find(keys[i]));
}

class ItemReader {
 public:
  explicit ItemReader(const table::Store& store) : store_(&store) {}
  std::optional<TableItems::Batch> operator()(std::int64_t limit);

 private:
  const table::Store* store_;
  std::size_t next_partition_ = 0;
  std::vector<std::uint64_t> waiting_;  // Keys of the partition before it that have yet to come.
};

// A place in the index would not survive changes to the table, since growing and erasing move the
// entries. But a key never leaves its partition. So this reads whole partitions, and keeps the keys
// that the batch has no room for, to look them up at the next call.
std::optional<TableItems::Batch> ItemReader::operator()(std::int64_t limit) {
  const table::Store& store = *store_;
  const auto lock = store.lock_to_read();
  const auto most = static_cast<std::size_t>(std::min(limit, store.rows.size()));
  TableItems::Batch batch;
  std::vector<table::Slot> rows;
  const auto take = [&](table::Entry entry) {
    batch.keys.push_back(entry.key());
    rows.push_back(entry.slot());
  };

  // The members change only after the last allocation, so a call that throws can be repeated.
  std::size_t left = waiting_.size(), partition = next_partition_;
  for (; left > 0 && rows.size() < most; --left) {
    if (const table::Entry entry = store.index.find(waiting_[left - 1]); entry.has_row())
      take(entry);
  }
  std::vector<std::uint64_t> surplus;
  for (; partition < table::kPartitions && rows.size() < most; ++partition) {
    store.index.partitions[partition].for_each([&](table::Entry entry) {
      if (!entry.has_row()) return;
      rows.size() < most ? take(entry) : surplus.push_back(entry.key());
    });
  }
  const auto dim = static_cast<std::size_t>(store.dim);
  batch.rows.resize(rows.size() * dim);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    store.rows.read(store.rows.columns().front(), rows[i], &batch.rows[i * dim]);
  }

  waiting_.resize(rows.empty() ? 0 : left);
  if (!surplus.empty()) waiting_ = std::move(surplus);
  next_partition_ = rows.empty() ? table::kPartitions : partition;
  if (rows.empty()) return std::nullopt;
  return batch;
}

}  // namespace

void Table::contains(Keys keys, std::span<bool> out) const {
  answer_each(*store_, "Table.contains", keys, out,
              [](table::Entry entry) { return entry.has_row(); });
}

void Table::counts(Keys keys, std::span<std::int64_t> out) const {
  answer_each(*store_, "Table.counts", keys, out, [](table::Entry entry) -> std::int64_t {
    return entry.slot() == table::kVacant ? 0 : entry.count();
  });
}

TableItems::TableItems(const char* operation, std::int64_t batch, Next next)
    : batch_(batch), next_(std::move(next)) {
  if (batch < 1)
    base::Call{operation, nullptr}.refuse({"batch"}, "must be at least 1, got ", batch);
}

TableItems Table::items(std::int64_t batch) const {
  return {"Table.items", batch, ItemReader(*store_)};
}

}  // namespace stepwell
