// The extension `stepwell._native` has a file for each topic, and each has one of these functions.
#pragma once

#include <nanobind/nanobind.h>

namespace stepwell::python {

namespace nb = nanobind;

void bind_checkpoints(nb::module_& module);  // After bind_shards().
void bind_forward(nb::module_& module);
void bind_hash_keys(nb::module_& module);
void bind_model_checkpoints(nb::module_& module);  // After bind_table().
void bind_ops(nb::module_& module);
void bind_paddle(nb::module_& module);  // After bind_table_step().
void bind_state(nb::module_& module);
void bind_states(nb::module_& module);  // After bind_state().
void bind_stepper(nb::module_& module);
void bind_shards(nb::module_& module);
void bind_table(nb::module_& module);
void bind_snapshot(nb::module_& module);       // After bind_table().
void bind_table_queries(nb::module_& module);  // After bind_table().
void bind_table_floats(nb::module_& module);
void bind_table_step(nb::module_& module);  // After bind_table().
void bind_weights(nb::module_& module);

}  // namespace stepwell::python
