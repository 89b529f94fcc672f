# A project in C alone, which tests/python/interfaces/test_c_abi.py builds against an installed gemmsmith.
cmake_minimum_required(VERSION 3.24)
project(gemmsmith_c_tests LANGUAGES C)

find_package(gemmsmith REQUIRED)
add_executable(results results.c)
target_link_libraries(results PRIVATE gemmsmith::gemmsmith ${CMAKE_DL_LIBS})
