nanobind_add_module(_native BACKEND_MODULE nanobind_backend NOMINSIZE NB_SUPPRESS_WARNINGS
                    module.cpp call.cpp)
target_link_libraries(_native PRIVATE polykern::core)
set_target_properties(_native PROPERTIES INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/lib)
install(TARGETS _native LIBRARY DESTINATION .)
