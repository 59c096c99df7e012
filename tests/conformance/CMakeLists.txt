# Needs no test framework, so that it runs on a GPU host where nothing can be installed.
file(GLOB kernel_conformance_sources CONFIGURE_DEPENDS kernels/*.c)
add_executable(kernel_conformance ${kernel_conformance_sources})
target_link_libraries(kernel_conformance PRIVATE tools_common)
foreach(device cpu cuda)
  add_test(NAME kernel_conformance_${device} COMMAND kernel_conformance ${device})
endforeach()
set_tests_properties(kernel_conformance_cuda PROPERTIES SKIP_RETURN_CODE 77)

# Likewise. tests/interop/test_collectives.py starts it on several ranks.
file(GLOB collective_conformance_sources CONFIGURE_DEPENDS collectives/*.c)
add_executable(collective_conformance ${collective_conformance_sources})
target_link_libraries(collective_conformance PRIVATE shard)
