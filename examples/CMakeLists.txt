# This folder is also a project of its own, which uses an installed gemmsmith as yours would.
cmake_minimum_required(VERSION 3.24)
project(gemmsmith_examples LANGUAGES CXX)

if(NOT TARGET gemmsmith::gemmsmith)
  find_package(gemmsmith 0.1 REQUIRED)
endif()

foreach(example IN ITEMS fused_mlp reuse_a_plan)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE gemmsmith::gemmsmith)
endforeach()
