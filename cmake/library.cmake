# Defines the static library `stepwell` from everything in src/.
find_package(Threads REQUIRED)
stepwell_find_headers(STEPWELL_JSON_INCLUDE_DIR nlohmann/json.hpp nlohmann_json
  "run 'apt-get install nlohmann-json3-dev' or 'pip install nlohmann-json'")
# xxHash has no package of its own on PyPI that carries its header. Apache Arrow's has a copy.
stepwell_find_headers(STEPWELL_XXHASH_INCLUDE_DIR xxhash.h pyarrow
  "run 'apt-get install libxxhash-dev' or 'pip install pyarrow', which has a copy"
  arrow/vendored/xxhash)

# Generates a header that includes every rule, so that a new rule needs no change to the build.
file(GLOB rule_headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src src/rules/*.h)
list(REMOVE_ITEM rule_headers rules/registry.h rules/select.h)
list(TRANSFORM rule_headers REPLACE ".+" "#include \"\\0\"\n")
string(JOIN "" rule_includes ${rule_headers})
file(CONFIGURE OUTPUT generated/rule_headers.h CONTENT "${rule_includes}")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/*.cpp)
# The kernels are added once per instruction set below, and cuda.cmake decides on no_cuda.cpp.
set(kernel_sources src/cpu/adafactor_kernels.cpp src/cpu/kernels.cpp
  src/cpu/interleave_kernels.cpp src/cpu/packed_kernels.cpp src/cpu/row_kernels.cpp)
list(REMOVE_ITEM sources ${kernel_sources} src/cuda/no_cuda.cpp)
add_library(stepwell STATIC ${sources})
add_library(stepwell::stepwell ALIAS stepwell)
stepwell_compile_options(stepwell)
target_include_directories(stepwell
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
target_include_directories(stepwell SYSTEM PRIVATE ${STEPWELL_JSON_INCLUDE_DIR}
  ${STEPWELL_XXHASH_INCLUDE_DIR})
target_link_libraries(stepwell PRIVATE OpenMP::OpenMP_CXX Threads::Threads)
# Parsing the standard headers is most of the work, so each folder is compiled as one file.
foreach(source ${sources})
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME group)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()
set_target_properties(stepwell PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
# An object of its own, which the fuzzers replace.
set_source_files_properties(src/store/crc32.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(src/version.cpp PROPERTIES
  COMPILE_DEFINITIONS STEPWELL_VERSION="${PROJECT_VERSION}")

# Compiles the CPU loops for one instruction set. Further arguments are its compiler flags.
function(stepwell_add_kernels isa)
  add_library(stepwell_${isa} OBJECT ${kernel_sources})
  stepwell_compile_options(stepwell_${isa})
  target_include_directories(stepwell_${isa} PRIVATE src)
  target_compile_definitions(stepwell_${isa} PRIVATE STEPWELL_ISA=${isa})
  # GCC 12 warns about the undefined vectors in its own intrinsics.
  target_compile_options(stepwell_${isa} PRIVATE ${ARGN}
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  target_sources(stepwell PRIVATE $<TARGET_OBJECTS:stepwell_${isa}>)
endfunction()

stepwell_add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  stepwell_add_kernels(avx2 -mavx2 -mf16c)
  stepwell_add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
  # GCC would build each vector constant from an integer register within the loops, 6% slower.
  set_source_files_properties(src/cpu/adafactor_kernels.cpp src/cpu/kernels.cpp PROPERTIES
    COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-mtune-ctrl=^inter_unit_moves_to_vec>)
endif()

include(cmake/cuda.cmake)
