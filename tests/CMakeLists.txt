# Programs through which the Python tests reach the library.
foreach(probe cast_probe data_probe mesh_probe rendezvous_probe shard_probe tokenizer_probe view_probe)
  add_executable(${probe} interop/${probe}.c)
  target_link_libraries(${probe} PRIVATE shard)
endforeach()

# Preloaded into programs that may lack the sanitizers, so built without the project's settings.
add_library(faulty_storage MODULE support/faulty_storage.c)
target_compile_definitions(faulty_storage PRIVATE _GNU_SOURCE)
target_link_libraries(faulty_storage PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(faulty_storage PROPERTIES PREFIX "" C_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# Sees only the public header and the shared library, as it would once they are installed.
add_executable(shard_and_read ../examples/c/shard_and_read.c)
target_include_directories(shard_and_read PRIVATE ../libshard/include)
target_compile_options(shard_and_read PRIVATE ${warnings})
target_link_options(shard_and_read PRIVATE ${sanitizers})
target_link_libraries(shard_and_read PRIVATE coloshard_shared)

# The programs again, on the shared library and the plumbing that lint_layers.py allows them. These
# fail to link if a program calls anything else.
set(plumbing "/base/(crc32c|json_read|json_write|memory|status|text)[.]c")
foreach(program coloshard colotrain)
  add_executable(${program}_on_shared $<TARGET_OBJECTS:${program}> $<TARGET_OBJECTS:tools_common>
    "$<FILTER:$<TARGET_OBJECTS:shard>,INCLUDE,${plumbing}>")
  add_dependencies(${program}_on_shared ${program})
  set_target_properties(${program}_on_shared PROPERTIES LINKER_LANGUAGE C)
  target_link_libraries(${program}_on_shared PRIVATE coloshard_settings coloshard_shared
    ${CJSON_LIBRARY} ${ISAL_LIBRARY} ${UTF8PROC_LIBRARY} Threads::Threads m)
endforeach()

add_executable(kernel_times bench/kernel_times.c)
target_link_libraries(kernel_times PRIVATE tools_common)

add_subdirectory(conformance)
add_subdirectory(fuzz)
add_subdirectory(gpu/harness)

find_path(CRITERION_INCLUDE_DIR criterion/criterion.h)
find_library(CRITERION_LIBRARY criterion)
if(NOT CRITERION_INCLUDE_DIR OR NOT CRITERION_LIBRARY)
  message(STATUS "Skipping the C tests: Criterion was not found")
  return()
endif()

file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.c)
add_executable(unit_tests ${unit_sources})
target_include_directories(unit_tests SYSTEM PRIVATE ${CRITERION_INCLUDE_DIR})
target_link_libraries(unit_tests PRIVATE shard ${CRITERION_LIBRARY})
add_test(NAME unit_tests COMMAND unit_tests)
