if(NOT TARGET coloshard_cuda)
  message(STATUS "Skipping the NCCL module: it needs the CUDA module")
  return()
endif()
find_package(CUDAToolkit QUIET)

set(nccl_hints ${NCCL_ROOT} $ENV{NCCL_ROOT} ${CUDAToolkit_BIN_DIR}/..)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${nccl_hints} PATH_SUFFIXES include)
# NCCL's Python wheel has only the versioned name.
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${nccl_hints} PATH_SUFFIXES lib lib64)
if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  message(STATUS "Skipping the NCCL module, which jobs of several GPUs need: NCCL was not found "
    "(NCCL_ROOT may name its folder)")
  return()
endif()

file(GLOB nccl_sources CONFIGURE_DEPENDS *.c)
add_coloshard_module(nccl ${nccl_sources})
target_include_directories(coloshard_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
# Like NCCL itself, it has a private copy of the runtime. Streams and events are the driver's, so
# every copy can use those that the CUDA module made.
target_link_libraries(coloshard_nccl PRIVATE ${NCCL_LIBRARY} CUDA::cudart_static)
target_link_options(coloshard_nccl PRIVATE LINKER:--exclude-libs,ALL)
