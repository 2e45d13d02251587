if(CMAKE_CROSSCOMPILING)
  add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL SYSTEM)  # From libgtest-dev.
else()
  find_package(GTest CONFIG REQUIRED)
endif()

add_executable(stepwell_tests
  adafactor_test.cpp
  allocation_test.cpp
  api_test.cpp
  backward_step_test.cpp
  collection_test.cpp
  formats_test.cpp
  gpu_backward_test.cpp
  gpu_bits_test.cpp
  gpu_checkpoint_test.cpp
  gpu_stream_test.cpp
  muon_test.cpp
  norm_test.cpp
  ops_test.cpp
  optimizer_checkpoint_test.cpp
  optimizer_test.cpp
  outlier_test.cpp
  overlap_test.cpp
  plan_test.cpp
  snapshot_test.cpp
  step_test.cpp
  support.cpp
  switches_test.cpp
  table_test.cpp
  tensor_layout_test.cpp)
set_target_properties(stepwell_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 6)

# Shared, as the Python tests load it too.
add_library(simulator SHARED simulator.cpp)
stepwell_compile_options(simulator)
target_include_directories(simulator PRIVATE ${PROJECT_SOURCE_DIR}/src)
# Inlined as for a GPU, the kernels take many minutes to compile with sanitizers.
target_compile_definitions(simulator PRIVATE STEPWELL_INLINE=inline)
target_compile_options(simulator PRIVATE -O1 $<$<CONFIG:None>:-fno-inline>)
target_link_libraries(stepwell_tests PRIVATE stepwell simulator ${CMAKE_DL_LIBS})

# On its own, as it replaces some functions of the C library to make them fail.
add_executable(stepwell_store_tests checkpoint_test.cpp)
target_link_libraries(stepwell_store_tests PRIVATE stepwell)

# On its own, so that the ThreadSanitizer build is quick.
add_executable(stepwell_thread_tests table_threads_test.cpp)
target_link_libraries(stepwell_thread_tests PRIVATE stepwell)

add_executable(digest digest.cpp)
stepwell_compile_options(digest)
target_include_directories(digest PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(digest PRIVATE stepwell)

# The Python tests run these two.
foreach(source relay.cpp ${PROJECT_SOURCE_DIR}/examples/cpp/click_model.cpp)
  cmake_path(GET source STEM program)
  add_executable(${program} ${source})
  stepwell_compile_options(${program})
  target_link_libraries(${program} PRIVATE stepwell)
endforeach()

# The calls of CUDA, linked to a fake one. It needs CUDA's headers, but neither nvcc nor a GPU.
find_package(CUDAToolkit 12.5 QUIET)
if(CUDAToolkit_FOUND AND NOT CMAKE_CROSSCOMPILING)
  set(runtime_tests stepwell_runtime_tests)
  set(runtime_source ${PROJECT_SOURCE_DIR}/src/cuda/runtime.cu)
  add_executable(${runtime_tests} gpu_runtime_test.cpp gpu_fake_cuda.cpp ${runtime_source})
  set_source_files_properties(${runtime_source} PROPERTIES LANGUAGE CXX)
  target_include_directories(${runtime_tests} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
else()
  message(NOTICE "The tests of src/cuda/runtime.cu are left out, as they need CUDA's headers")
endif()

include(GoogleTest)
foreach(tests stepwell_tests stepwell_store_tests stepwell_thread_tests ${runtime_tests})
  stepwell_compile_options(${tests})
  target_include_directories(${tests} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${tests} PRIVATE GTest::gmock_main)
  gtest_discover_tests(${tests} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endforeach()

foreach(isa avx2 avx512)
  if(TARGET stepwell_${isa})
    add_test(NAME isa_symbols.${isa} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
      "-DOBJECT=$<TARGET_OBJECTS:stepwell_${isa}>" -P ${CMAKE_CURRENT_SOURCE_DIR}/isa_symbols.cmake)
  endif()
endforeach()
