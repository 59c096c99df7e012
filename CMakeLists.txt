cmake_minimum_required(VERSION 3.22)
file(STRINGS libshard/include/coloshard.h version REGEX "^#define CS_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(coloshard VERSION ${version} LANGUAGES C
  DESCRIPTION "Shard, convert, check and train large models in little memory")

option(COLOSHARD_MPI "Build the MPI module if MPI is found" ON)
option(COLOSHARD_CUDA "Build the CUDA and NCCL modules if the CUDA Toolkit and NCCL are found" ON)
option(COLOSHARD_HDF5 "Build the HDF5 module if libhdf5 is found" ON)
option(COLOSHARD_HUB "Build the Hub module if libcurl and OpenSSL are found" ON)
option(COLOSHARD_S3 "Build the S3 module if libcurl, OpenSSL and Expat are found" ON)
option(COLOSHARD_TESTS "Build the C tests if Criterion is found" ON)
option(COLOSHARD_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(COLOSHARD_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# What every target of the project compiles with.
add_library(coloshard_settings INTERFACE)
target_include_directories(coloshard_settings INTERFACE libshard/include libshard kernels)
target_compile_definitions(coloshard_settings INTERFACE
  $<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE> _FILE_OFFSET_BITS=64)
set(warnings -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wstrict-prototypes
  -Wmissing-prototypes -Wformat=2 -Wvla $<$<BOOL:${COLOSHARD_WERROR}>:-Werror>)
# Assertions stay in every build: a broken invariant must stop a job, and not corrupt its output.
target_compile_options(coloshard_settings INTERFACE "$<$<COMPILE_LANGUAGE:C>:${warnings};-UNDEBUG>")
if(COLOSHARD_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  target_compile_options(coloshard_settings INTERFACE "$<$<COMPILE_LANGUAGE:C>:${sanitizers}>")
  target_link_options(coloshard_settings INTERFACE ${sanitizers})
endif()

# A back end that libshard/base/module.c loads at run time.
function(add_coloshard_module name)
  add_library(coloshard_${name} MODULE ${ARGN})
  target_link_libraries(coloshard_${name} PRIVATE coloshard_settings)
  set_target_properties(coloshard_${name} PROPERTIES PREFIX "" OUTPUT_NAME ${name}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/coloshard
    INSTALL_RPATH_USE_LINK_PATH ON) # a cluster's MPI or NCCL is seldom where the loader looks
  install(TARGETS coloshard_${name} LIBRARY DESTINATION lib/coloshard COMPONENT runtime)
  if(SKBUILD)
    install(TARGETS coloshard_${name} LIBRARY DESTINATION ${SKBUILD_DATA_DIR}/lib/coloshard
      COMPONENT runtime)
  endif()
endfunction()

find_package(Threads REQUIRED)
include(packaging/libraries.cmake)

file(GLOB library_sources CONFIGURE_DEPENDS libshard/*/*.c libshard/*/*/*.c kernels/cpu/*.c
  formats/*.c formats/*/*.c)
list(FILTER library_sources EXCLUDE REGEX "/module/[^/]*$")
# Tests link this for its internal functions, and the programs so that each is one file.
add_library(shard STATIC ${library_sources})
target_include_directories(shard PUBLIC formats)
target_include_directories(shard SYSTEM PUBLIC ${CJSON_INCLUDE_DIR} ${ISAL_INCLUDE_DIR}
  ${ZSTD_INCLUDE_DIR})
target_link_libraries(shard PUBLIC coloshard_settings ${CJSON_LIBRARY} ${ISAL_LIBRARY}
  ${ZSTD_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS} m)
# Seeded and merged values must not depend on whether the processor has fused multiply-adds.
set_source_files_properties(kernels/cpu/normal.c kernels/cpu/low_rank.c PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-fno-math-errno")

# For the tokenizer, and PCRE2 for adapters too. A program depends only on what it uses.
target_include_directories(shard SYSTEM PRIVATE ${PCRE2_INCLUDE_DIR} ${UTF8PROC_INCLUDE_DIR})
target_link_libraries(shard PUBLIC
  -Wl,--push-state,--as-needed ${PCRE2_LIBRARY} ${UTF8PROC_LIBRARY} -Wl,--pop-state)

# libcoloshard.so: the same code, of which only what libshard/include declares is visible.
# Raise `abi` when a public struct changes its size, so that no program gets a library which reads
# past the end of its options.
set(abi 1)
add_library(coloshard_shared SHARED $<TARGET_OBJECTS:shard>)
target_link_libraries(coloshard_shared PRIVATE shard)
set_target_properties(coloshard_shared PROPERTIES OUTPUT_NAME coloshard
  VERSION ${abi}.${PROJECT_VERSION} SOVERSION ${abi}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_subdirectory(libshard/ranks/comm/mpi)
add_subdirectory(formats/hdf5/module)
add_subdirectory(libshard/source/hub/module)
add_subdirectory(libshard/storage/s3/module)
add_subdirectory(kernels/cpu)
add_subdirectory(kernels/cuda)
add_subdirectory(libshard/ranks/comm/nccl)

file(GLOB common_tool_sources CONFIGURE_DEPENDS tools/common/*.c)
add_library(tools_common STATIC ${common_tool_sources})
target_include_directories(tools_common PUBLIC tools)
target_link_libraries(tools_common PUBLIC shard)

function(add_tool name)
  file(GLOB sources CONFIGURE_DEPENDS tools/${name}/*.c)
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE tools_common)
endfunction()
add_tool(coloshard)
add_tool(colotrain)

add_subdirectory(packaging)

if(COLOSHARD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
