// A table's gradients on their way into a step. Nothing in this folder is public API.
#pragma once

#include <memory>
#include <vector>

#include "stepwell/internal/shards.h"
#include "stepwell/step.h"

namespace stepwell::detail {

/// The tables, and the arrays of the gradients, must stay alive until the step has ended.
std::unique_ptr<TableUpdate> local_update(Tables tables, std::vector<PassGradient> gradients);

/// Of the gradients, summed by key. Unless `exact`, it may be 0 in place of any finite number.
double squared_norm(std::vector<PassGradient> gradients, bool exact);

/// For a table whose rows are in other processes. The step sums, unscales and clips the gradients;
/// once it has been applied, the caller sends them.
class RemoteUpdate : public TableUpdate {
 public:
  virtual const RowsByShard& packed() const = 0;
};

/// `twin` is a table with the remote one's dim and rule, and no rows.
std::unique_ptr<RemoteUpdate> remote_update(Table& twin, std::vector<PassGradient> gradients,
                                            std::int64_t shards);

}  // namespace stepwell::detail
