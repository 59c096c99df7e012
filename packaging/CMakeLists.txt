# What is installed, and where. add_coloshard_module installs the modules. No installed file names
# the prefix, so it can be moved. The components are `runtime`, `development` and `python`.
if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib) # where the Python package looks
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(programs coloshard colotrain)
set(data_folder ${CMAKE_INSTALL_DATAROOTDIR})
set_target_properties(${programs} coloshard_shared PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

# A wheel's prefix is the Python package's folder. The programs also go to the environment's bin/
# as they are, so that no interpreter starts before them, and the modules to the lib/ beside it.
if(SKBUILD)
  install(TARGETS ${programs} RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT runtime)
  set(data_folder ${SKBUILD_DATA_DIR}/share)
  set(CMAKE_INSTALL_MANDIR ${data_folder}/man)
  # A wheel holds no links, so the file itself bears the soname.
  set_target_properties(coloshard_shared PROPERTIES VERSION ${abi})
endif()

install(TARGETS ${programs} RUNTIME COMPONENT runtime)

# The library, and how CMake and pkg-config find it.
set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/coloshard)
set_target_properties(coloshard_shared PROPERTIES EXPORT_NAME coloshard)
install(TARGETS coloshard_shared EXPORT coloshard
  LIBRARY COMPONENT runtime NAMELINK_COMPONENT development
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/libshard/include/ TYPE INCLUDE COMPONENT development)
install(EXPORT coloshard NAMESPACE coloshard:: FILE coloshard-config.cmake
  DESTINATION ${cmake_folder} COMPONENT development)
write_basic_package_version_file(coloshard-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/coloshard-config-version.cmake
  DESTINATION ${cmake_folder} COMPONENT development)

file(RELATIVE_PATH pkgconfig_to_include
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(coloshard.pc.in coloshard.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/coloshard.pc
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT development)

# Completion and the manual both come from the programs' --help.
foreach(program IN LISTS programs)
  install(FILES completion.bash RENAME ${program}
    DESTINATION ${data_folder}/bash-completion/completions COMPONENT runtime)
endforeach()

if(CMAKE_CROSSCOMPILING)
  message(STATUS "Skipping the manual pages: the programs cannot run here")
else()
  set(pages ${PROJECT_BINARY_DIR}/share/man/man1)
  add_custom_command(OUTPUT ${pages}/coloshard.1
    COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/manual.sh ${pages}
      $<TARGET_FILE:coloshard> $<TARGET_FILE:colotrain>
    DEPENDS ${programs} manual.sh manual.awk VERBATIM)
  add_custom_target(manual ALL DEPENDS ${pages}/coloshard.1)
  install(DIRECTORY ${pages} DESTINATION ${CMAKE_INSTALL_MANDIR} COMPONENT runtime)
endif()

# The .deb. Only it takes the Python package from here: elsewhere that is pip's work.
install(DIRECTORY ${PROJECT_SOURCE_DIR}/tools/python/coloshard
  DESTINATION lib/python3/dist-packages COMPONENT python EXCLUDE_FROM_ALL
  PATTERN __pycache__ EXCLUDE)

set(CPACK_GENERATOR DEB)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_INSTALL_CMAKE_PROJECTS
  ${PROJECT_BINARY_DIR} coloshard ALL / ${PROJECT_BINARY_DIR} coloshard python /)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "coloshard" CACHE STRING "The Maintainer field of the .deb")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY ${PROJECT_DESCRIPTION})
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
  "The programs coloshard and colotrain, the C library with its headers, and\nthe Python package.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
file(CONFIGURE OUTPUT shlibs
  CONTENT "libcoloshard ${abi} coloshard (>= ${PROJECT_VERSION})\n")
file(CONFIGURE OUTPUT triggers CONTENT "activate-noawait ldconfig\n")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_SOURCE_DIR}/prerm
  ${CMAKE_CURRENT_BINARY_DIR}/shlibs ${CMAKE_CURRENT_BINARY_DIR}/triggers)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
set(CPACK_PRE_BUILD_SCRIPTS ${CMAKE_CURRENT_SOURCE_DIR}/debian.cmake)
include(CPack)
