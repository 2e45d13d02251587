# Builds the C++ library, and with it either its CMake package or the Python extension.
cmake_minimum_required(VERSION 3.25)
project(stepwell VERSION 0.2.0 LANGUAGES CXX)

option(STEPWELL_BUILD_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(STEPWELL_BUILD_PYTHON "Build the Python extension instead of the C++ package" OFF)
option(STEPWELL_USE_INSTALLED "Link the extension to an installed C++ package" OFF)
option(STEPWELL_BUILD_FUZZERS "Build the libFuzzer targets, which need Clang" OFF)
option(STEPWELL_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(GNUInstallDirs)
include(cmake/find_headers.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# Gives a target of ours its language, warnings and floating-point flags. Results have the same bits
# everywhere only with IEEE arithmetic and no fused multiply-add, so these override the user's flags.
function(stepwell_compile_options target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include
    ${PROJECT_BINARY_DIR}/generated)
  target_compile_options(${target} PRIVATE
    -fno-fast-math -ffp-contract=off -fno-math-errno -fno-semantic-interposition
    -Wall -Wextra -Wshadow -Wno-missing-field-initializers
    $<$<BOOL:${STEPWELL_WERROR}>:-Werror>)
endfunction()

if(STEPWELL_USE_INSTALLED)
  find_package(stepwell ${PROJECT_VERSION} EXACT REQUIRED)
else()
  include(cmake/library.cmake)
endif()

if(STEPWELL_BUILD_PYTHON)
  include(cmake/python.cmake)
else()
  include(cmake/install.cmake)
endif()

if(STEPWELL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  # The benchmarks compile these files themselves. Here they get our warnings, and clang-tidy.
  add_library(benchmark_limit OBJECT benchmarks/limit.cpp benchmarks/survey/optimizer.cpp)
  stepwell_compile_options(benchmark_limit)
  target_link_libraries(benchmark_limit PRIVATE OpenMP::OpenMP_CXX)
endif()

if(STEPWELL_BUILD_TESTS OR STEPWELL_BUILD_FUZZERS)
  add_subdirectory(tests/fuzz)
endif()
