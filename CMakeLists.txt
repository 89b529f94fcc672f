cmake_minimum_required(VERSION 3.24...4.1)
project(gemmsmith VERSION 0.2.0 LANGUAGES CXX)

option(GEMMSMITH_PYTHON "Build the Python package's native module" OFF)
option(GEMMSMITH_EXAMPLES "Build the C++ examples" ${PROJECT_IS_TOP_LEVEL})
option(GEMMSMITH_TESTS "Build the C++ tests, if GoogleTest is installed" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# A call crosses between libraries many times.
add_compile_options(-fno-plt)

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/UnityBuild.cmake)

file(GLOB_RECURSE device_headers CONFIGURE_DEPENDS src/cuda/device/* src/cuda/model/*)
add_custom_command(
  OUTPUT generated/device_headers.inc
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src -DFOLDERS=cuda/device,cuda/model
          -DOUTPUT=${PROJECT_BINARY_DIR}/generated/device_headers.inc -P ${PROJECT_SOURCE_DIR}/cmake/EmbedFiles.cmake
  DEPENDS ${device_headers} cmake/EmbedFiles.cmake
  VERBATIM)

# The tests link these objects directly, to reach what the shared library hides.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(gemmsmith_objects OBJECT ${sources} generated/device_headers.inc)
target_include_directories(gemmsmith_objects PUBLIC include src PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_compile_definitions(gemmsmith_objects PRIVATE GEMMSMITH_VERSION="${PROJECT_VERSION}")
target_compile_options(gemmsmith_objects PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)
target_link_libraries(gemmsmith_objects PUBLIC gemmsmith_fmt Eigen3::Eigen Threads::Threads ${CMAKE_DL_LIBS})
gemmsmith_compile_by_folder(gemmsmith_objects)
# These compile other libraries, each with settings of its own.
set_source_files_properties(src/core/fmt_library.cpp src/cpu/eigen_avx2.cpp src/cpu/eigen_baseline.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
include(cmake/CpuVariants.cmake OPTIONAL)

add_library(gemmsmith SHARED)
add_library(gemmsmith::gemmsmith ALIAS gemmsmith)
target_link_libraries(gemmsmith PRIVATE gemmsmith_objects)
target_include_directories(gemmsmith PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(gemmsmith PUBLIC cxx_std_20)
# Threads and caches last as long as the process, so dlclose must leave the library loaded.
target_link_options(gemmsmith PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:-z,nodelete)
set_target_properties(gemmsmith PROPERTIES LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)
# Programs keep compiling from one release to the next, but the structs that they pass grow.
set_target_properties(gemmsmith PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

if(GEMMSMITH_PYTHON)
  add_subdirectory(python)
endif()
if(GEMMSMITH_EXAMPLES)
  add_subdirectory(examples)
endif()
if(GEMMSMITH_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_executable(host_time benchmarks/host_time.cpp)
  target_link_libraries(host_time PRIVATE gemmsmith::gemmsmith)
  target_compile_options(host_time PRIVATE -Wall -Wextra)
  set_target_properties(host_time PROPERTIES INSTALL_RPATH $ORIGIN/../gemmsmith)
  install(TARGETS host_time RUNTIME DESTINATION bin COMPONENT stage EXCLUDE_FROM_ALL)
  add_executable(fit_costs benchmarks/fit_costs.cpp)
  target_link_libraries(fit_costs PRIVATE gemmsmith_objects)
  target_compile_options(fit_costs PRIVATE -Wall -Wextra -O1)
  # It links only in the build of `make fuzz`.
  add_executable(fuzz_parsers EXCLUDE_FROM_ALL tests/fuzz/parsers.cpp)
  target_link_libraries(fuzz_parsers PRIVATE gemmsmith_objects)
  target_link_options(fuzz_parsers PRIVATE -fsanitize=fuzzer)
endif()
include(cmake/Install.cmake)
