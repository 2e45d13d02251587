// The forward pass: from grouped keys to the rows of the output.
#pragma once

#include <optional>
#include <vector>

#include "table/pass/stores.h"
#include "table/rows/eviction.h"

namespace stepwell::table {

/// Pools the rows at the pass's slots into its columns of `out`. It cannot fail.
void pool_rows(const cpu::PlaneView& weights, const TablePass& pass, float* out);

/// Fills in the pass's slots, and changes nothing in the store.
void look_up(const Store& store, TablePass& pass);

/// Store::plan_pull() for each table, or nothing for one that is frozen or has no keys, and is only
/// to be looked up. The caller holds the write locks.
using Pulls = std::vector<std::optional<Evictor>>;
Pulls plan_pulls(const Stores& stores, const Pass& pass);

}  // namespace stepwell::table
