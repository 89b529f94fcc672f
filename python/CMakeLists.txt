file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
# NOMINSIZE: the time that a call spends on the host matters more than the module's size.
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN gemmsmith ${sources})
target_link_libraries(_native PRIVATE gemmsmith::gemmsmith gemmsmith_dlpack)
target_compile_options(_native PRIVATE -Wall -Wextra)
gemmsmith_compile_by_folder(_native)
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN)

# Writing the stub imports the module, which a sanitized one does not survive.
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  nanobind_add_stub(_native_stub MODULE _native OUTPUT _native.pyi PYTHON_PATH $<TARGET_FILE_DIR:_native> DEPENDS _native
                    INCLUDE_PRIVATE)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_native.pyi DESTINATION gemmsmith COMPONENT python EXCLUDE_FROM_ALL)
endif()
