# The FFI is a C interface in headers alone, so nothing of jaxlib is linked or imported.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${JAXLIB}/include/xla/ffi/api/ffi.h")
  message(STATUS "jaxlib's headers were not found: JAX programs will take the portable path")
  return()
endif()

find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_handler NB_DOMAIN debug_agent NOMINSIZE binding.cc handler.cc journal.cc)
target_include_directories(_handler SYSTEM PRIVATE "${JAXLIB}/include")
target_compile_options(_handler PRIVATE -Wall -Wextra)
target_link_libraries(_handler PRIVATE statistics)
install(TARGETS _handler LIBRARY DESTINATION debug_agent/adapters/jax/native)
