add_library(fuzz_targets OBJECT bundle.c checkpoint.c mutate.c repair.c s3.c targets.c
  training_data.c)
target_link_libraries(fuzz_targets PUBLIC shard)

add_executable(fuzz_replay replay.c)
target_link_libraries(fuzz_replay PRIVATE fuzz_targets)

# In the build that tests/fuzz/run makes.
if(CMAKE_C_FLAGS MATCHES "fuzzer-no-link")
  add_executable(fuzzer libfuzzer.c)
  target_link_libraries(fuzzer PRIVATE fuzz_targets -fsanitize=fuzzer)
endif()
