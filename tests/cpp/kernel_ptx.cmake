# Fails if a kernel's PTX could fuse a multiply and an add or cuts another corner, or if one that
# passes over the tensors lacks 128-bit loads. Spills and local memory already fail the build.
# It also fails if a kernel for contiguous tensors is not bound to 128 registers, by asking for at
# least two blocks of 256 threads on each multiprocessor.
file(GLOB files ${FOLDER}/kernels*.ptx)
if(NOT files)
  message(FATAL_ERROR "${FOLDER} has no PTX")
endif()

set(float "f(32|64)")
# Without a rounding mode, ptxas is free to contract a multiply and an add.
set(inexact "[ \t](fma|mad)[.a-z]*\\.${float}|[ \t](add|sub|mul)\\.${float}|\\.(approx|full|ftz)\\.")
set(wide "global[.a-z]*\\.(v4\\.[bfsu]32|v2\\.[bfsu]64)")

foreach(file ${files})
  file(STRINGS ${file} lines REGEX "${inexact}|[ \t](atom|red)\\.[.a-z]*${float}")
  if(lines)
    message(FATAL_ERROR "${file} has inexact arithmetic or atomics on floats: ${lines}")
  endif()

  file(STRINGS ${file} lines REGEX "\\.entry |\\.maxntid|\\.minnctapersm|(ld|st)\\.${wide}")
  string(REGEX REPLACE "[][;\\]" " " text "${lines}")
  string(REPLACE ".entry " ";" kernels "${text}")
  list(FILTER kernels INCLUDE REGEX "6Update|4Norm")
  list(LENGTH kernels count)
  if(count LESS 3)
    message(FATAL_ERROR "${file} has only ${count} update and norm kernels")
  endif()
  foreach(kernel ${kernels})
    if(NOT kernel MATCHES "GeneralShape|\\.maxntid 256[, 1]*\\.minnctapersm [23]")
      message(FATAL_ERROR "too many registers are allowed in ${kernel}")
    endif()
    # Those of the tensors, and not of the descriptors, which go through generic addresses.
    string(REGEX MATCHALL "ld\\.${wide}" loads "${kernel}")
    list(LENGTH loads in_flight)
    if(in_flight LESS 2 OR (kernel MATCHES "6Update" AND NOT kernel MATCHES "st\\.${wide}"))
      message(FATAL_ERROR "too few 128-bit loads or stores in ${kernel}")
    endif()
  endforeach()
  message(STATUS "${file}: ${count} kernels have 128-bit loads")
endforeach()
