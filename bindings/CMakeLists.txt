find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS NB_DOMAIN stepwell
  checkpoints.cpp forward.cpp hash_keys.cpp importer.cpp
  model_checkpoints.cpp module.cpp ops.cpp paddle.cpp shards.cpp snapshot.cpp state.cpp table.cpp table_floats.cpp table_queries.cpp table_step.cpp
  torch/features.cpp torch/groups.cpp torch/reader.cpp torch/states.cpp torch/stepper.cpp
  torch/tensors.cpp torch/viewer.cpp torch/weights.cpp)
target_link_libraries(_native PRIVATE stepwell::stepwell)
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 6)
stepwell_compile_options(_native)

nanobind_add_stub(_native_stub MODULE _native OUTPUT _native.pyi
  PYTHON_PATH $<TARGET_FILE_DIR:_native> DEPENDS _native)
install(TARGETS _native LIBRARY DESTINATION stepwell)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_native.pyi DESTINATION stepwell)
