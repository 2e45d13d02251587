# Finds the header-only dependencies. They are needed to build, and never to run or to link.

# Sets `out` to the folder that holds `header`: in the Python package `module` if that is installed,
# as it is when pip builds, and else on the system. `remedy` ends the error if neither has it.
# A further argument is the folder within the package's `include` that holds the header.
function(stepwell_find_headers out header module remedy)
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('${module}').submodule_search_locations[0])"
    OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_path(${out} ${header} HINTS "${package}/include/${ARGN}" NO_CACHE)
  if(NOT ${out})
    message(FATAL_ERROR "${header} is missing: ${remedy}. The Python that was asked is "
      "'${Python_EXECUTABLE}'; to ask another, delete the build folder.")
  endif()
  set(${out} "${${out}}" PARENT_SCOPE)
endfunction()
