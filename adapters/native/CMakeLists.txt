add_library(statistics STATIC statistics.cc)
target_include_directories(statistics PUBLIC .)
target_link_libraries(statistics PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# scan.cc is compiled once per instruction set; statistics.cc picks one when it first runs.
function(add_scan name bytes)
  add_library(scan_${name} OBJECT scan.cc)
  target_compile_definitions(scan_${name} PRIVATE SCAN=scan_${name} VECTOR_BYTES=${bytes})
  target_compile_options(scan_${name} PRIVATE -O3 -Wall -Wextra -ffp-contract=fast ${ARGN})
  target_sources(statistics PRIVATE $<TARGET_OBJECTS:scan_${name}>)
endfunction()

add_scan(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_scan(avx2 32 -mavx2 -mfma -mf16c)
  add_scan(avx512 64 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()

find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_kernel NB_DOMAIN debug_agent NOMINSIZE binding.cc block.cc)

# Each module that writes readings has its own copy of this code; _kernel binds the types for all.
add_library(buffer STATIC buffer.cc host_reader.cc)
target_compile_options(buffer PRIVATE -Wall)
target_compile_definitions(buffer PRIVATE NB_DOMAIN=debug_agent)
target_include_directories(buffer SYSTEM PRIVATE ${NB_DIR}/include)
target_link_libraries(buffer PUBLIC statistics Python::Module)
target_link_libraries(_kernel PRIVATE buffer)
install(TARGETS _kernel LIBRARY DESTINATION debug_agent/adapters/native)
