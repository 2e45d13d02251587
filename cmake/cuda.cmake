# Adds the CUDA back end to the `stepwell` target, or a stub that refuses tensors on a GPU.
# Sets STEPWELL_HAS_CUDA, and stepwell_NO_CUDA_REASON where it is off.
set(STEPWELL_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO where nvcc works")

include(cmake/find_nvcc.cmake)
string(TOUPPER "${STEPWELL_CUDA}" cuda_choice)
set(nvcc "")
if(cuda_choice MATCHES "^(AUTO|ON|YES|Y|TRUE|1)$")
  stepwell_find_nvcc(nvcc stepwell_NO_CUDA_REASON)
elseif(NOT STEPWELL_CUDA)
  set(stepwell_NO_CUDA_REASON "STEPWELL_CUDA is OFF")
else()
  message(FATAL_ERROR "STEPWELL_CUDA must be ON, OFF or AUTO, got '${STEPWELL_CUDA}'")
endif()

if(stepwell_NO_CUDA_REASON)
  set(notice "Stepwell is built for the CPU only: ${stepwell_NO_CUDA_REASON}")
  if(STEPWELL_CUDA AND NOT cuda_choice STREQUAL "AUTO")
    message(FATAL_ERROR "STEPWELL_CUDA is ON, but ${stepwell_NO_CUDA_REASON}")
  elseif(nvcc)
    message(WARNING "${notice}")
    if(SKBUILD)
      # pip shows a build's output only if it fails, so this also goes to the user's terminal.
      execute_process(COMMAND ${CMAKE_COMMAND} -E echo "\nWARNING: ${notice}"
        OUTPUT_FILE /dev/tty RESULT_VARIABLE fails_without_a_terminal)
    endif()
  else()
    message(STATUS "${notice}")
  endif()
  set(STEPWELL_HAS_CUDA OFF)
  target_sources(stepwell PRIVATE src/cuda/no_cuda.cpp)
  return()
endif()

set(STEPWELL_HAS_CUDA ON)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Machine code for sm_80 and sm_90, and PTX from which the driver compiles for sm_75 and for
  # later cards. All three come from one PTX, which CMake's own notation cannot express, because
  # making PTX is most of nvcc's work.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(architectures --gpu-architecture=compute_75 --gpu-code=sm_80,sm_90,compute_75)
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12.1 REQUIRED)
# `stepwell` was defined before the language was enabled, so it has not picked this up.
set_property(TARGET stepwell PROPERTY CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # Debian 12's CMake 3.25.1 does not know this flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

# A target of its own, so that nvcc's flags and language stay out of the main one.
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/cuda/*.cu)
add_library(stepwell_cuda OBJECT ${cuda_sources})
target_include_directories(stepwell_cuda PRIVATE include src ${PROJECT_BINARY_DIR}/generated)
set_target_properties(stepwell_cuda PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
# A GPU gives the CPU's bits only with IEEE arithmetic and no fused multiply-add.
target_compile_options(stepwell_cuda PRIVATE ${architectures} --expt-relaxed-constexpr
  --fmad=false --ftz=false --prec-div=true --prec-sqrt=true
  $<$<BOOL:${STEPWELL_WERROR}>:--Werror=all-warnings>)

set(kernel_options --ptxas-options=--warn-on-spills,--warn-on-local-memory-usage)
if(DEFINED ENV{STEPWELL_PTX_DIR})  # Keeps the PTX for tests/cpp/kernel_ptx.cmake to read.
  file(MAKE_DIRECTORY $ENV{STEPWELL_PTX_DIR})
  list(APPEND kernel_options --keep --keep-dir=$ENV{STEPWELL_PTX_DIR})
endif()
set_source_files_properties(src/cuda/kernels.cu PROPERTIES COMPILE_OPTIONS "${kernel_options}")

# CUDA's runtime is linked statically, so that the library loads on a machine with no driver.
target_sources(stepwell PRIVATE $<TARGET_OBJECTS:stepwell_cuda>)
target_link_libraries(stepwell PRIVATE CUDA::cudart_static)
