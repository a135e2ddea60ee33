nanobind_add_module(_visits NB_DOMAIN debug_agent NOMINSIZE binding.cc gradients.cc visits.cc)
target_compile_options(_visits PRIVATE -Wall)
target_link_libraries(_visits PRIVATE buffer)
install(TARGETS _visits LIBRARY DESTINATION debug_agent/adapters/torch/native)
