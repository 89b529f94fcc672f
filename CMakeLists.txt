cmake_minimum_required(VERSION 3.24)
project(gemmsmith VERSION 0.1.0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(Eigen3 REQUIRED)

file(GLOB device_headers CONFIGURE_DEPENDS src/cuda/device/*)
add_custom_command(
  OUTPUT generated/device_headers.inc
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${PROJECT_SOURCE_DIR}/src/cuda/device
          -DOUTPUT=${PROJECT_BINARY_DIR}/generated/device_headers.inc -P ${PROJECT_SOURCE_DIR}/cmake/EmbedFiles.cmake
  DEPENDS ${device_headers} cmake/EmbedFiles.cmake
  VERBATIM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(gemmsmith_objects OBJECT ${sources} generated/device_headers.inc)
target_include_directories(gemmsmith_objects PUBLIC include src PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_compile_definitions(gemmsmith_objects PRIVATE GEMMSMITH_VERSION="${PROJECT_VERSION}")
target_compile_options(gemmsmith_objects PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)
target_link_libraries(gemmsmith_objects PUBLIC fmt::fmt-header-only Eigen3::Eigen Threads::Threads ${CMAKE_DL_LIBS})

add_library(gemmsmith SHARED)
target_link_libraries(gemmsmith PRIVATE gemmsmith_objects)
target_include_directories(gemmsmith PUBLIC include)
