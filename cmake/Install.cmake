# A plain `cmake --install` gives the C++ library. The other components are installed only when they are named:
#   python  the native module, its stub and the library beside it, which a wheel adds to the package's Python files
#   stage   with `python`, a folder that runs wherever it is copied: the package, the examples and the tests
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/gemmsmith)
write_basic_package_version_file(gemmsmith-config-version.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS gemmsmith EXPORT gemmsmith LIBRARY COMPONENT library)
install(DIRECTORY include/gemmsmith TYPE INCLUDE COMPONENT library)
install(EXPORT gemmsmith NAMESPACE gemmsmith:: FILE gemmsmith-config.cmake DESTINATION ${package_folder}
        COMPONENT library)
install(FILES ${PROJECT_BINARY_DIR}/gemmsmith-config-version.cmake DESTINATION ${package_folder} COMPONENT library)

if(GEMMSMITH_PYTHON)
  install(TARGETS gemmsmith _native LIBRARY DESTINATION gemmsmith COMPONENT python EXCLUDE_FROM_ALL NAMELINK_SKIP)
  # gemmsmith.jax compiles its handlers against these.
  install(FILES include/gemmsmith/gemmsmith.h include/gemmsmith/export.hpp DESTINATION gemmsmith/jax/include/gemmsmith
          COMPONENT python EXCLUDE_FROM_ALL)
  install(DIRECTORY python/gemmsmith DESTINATION . COMPONENT stage EXCLUDE_FROM_ALL PATTERN __pycache__ EXCLUDE
          PATTERN _native.pyi EXCLUDE)
  get_directory_property(folders SUBDIRECTORIES)
  list(FILTER folders INCLUDE REGEX "/(examples|tests/cpp)$")
  foreach(folder IN LISTS folders)
    get_directory_property(programs DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
    foreach(program IN LISTS programs)
      set_target_properties(${program} PROPERTIES INSTALL_RPATH $ORIGIN/../gemmsmith)
      install(TARGETS ${program} RUNTIME DESTINATION bin COMPONENT stage EXCLUDE_FROM_ALL)
    endforeach()
  endforeach()
endif()
