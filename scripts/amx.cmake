# Included into ggml's own project, this keeps GCC from miscompiling ggml's AMX kernels.

# GCC 12's _tile_loadconfig declares 8 of the 64 bytes that it reads. So the stores that set the
# tiles' shapes are dropped as dead, and the first tile instruction is an illegal one.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    cmake_language(DEFER CALL set_source_files_properties src/ggml-cpu/amx/mmq.cpp
        DIRECTORY src PROPERTIES COMPILE_OPTIONS "-fno-tree-dse;-fno-dse")
endif()
