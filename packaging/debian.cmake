# Run by CPack on the staged files, to fill in what the .deb depends on. CPack's own call of
# dpkg-shlibdeps would make every module's libraries a requirement.
if(NOT CPACK_GENERATOR STREQUAL "DEB")
  return()
endif()

set(prefix ${CPACK_TEMPORARY_DIRECTORY}${CPACK_PACKAGING_INSTALL_PREFIX})
file(GLOB programs ${prefix}/bin/*)
file(GLOB modules ${prefix}/lib/coloshard/*.so)
set(gpu_modules ${modules})
list(FILTER gpu_modules INCLUDE REGEX "/(cuda|nccl)[.]so$")
list(FILTER modules EXCLUDE REGEX "/(cuda|nccl)[.]so$")

# It insists on a source package around it. NCCL often comes from no package at all.
file(WRITE ${CPACK_TOPLEVEL_DIRECTORY}/debian/control "")
execute_process(
  COMMAND dpkg-shlibdeps -O --ignore-missing-info
    -dDepends ${programs} -dRecommends ${modules} -dSuggests ${gpu_modules}
  WORKING_DIRECTORY ${CPACK_TOPLEVEL_DIRECTORY}
  OUTPUT_VARIABLE linked ERROR_VARIABLE complaints RESULT_VARIABLE failure)
if(failure)
  message(FATAL_ERROR "dpkg-shlibdeps (from dpkg-dev) failed: ${failure}\n${complaints}")
endif()

# What no file is linked to. OpenBLAS is opened when training starts, and colotrain runs mpirun.
set(Depends libopenblas0)
set(Suggests python3 python3-numpy)
if(EXISTS ${prefix}/lib/coloshard/mpi.so AND linked MATCHES "libopenmpi")
  set(Recommends openmpi-bin)
endif()

foreach(field Depends Recommends Suggests)
  if(linked MATCHES "shlibs:${field}=([^\n]+)")
    list(PREPEND ${field} "${CMAKE_MATCH_1}")
  endif()
  string(TOUPPER ${field} name)
  list(JOIN ${field} ", " CPACK_DEBIAN_PACKAGE_${name})
endforeach()
