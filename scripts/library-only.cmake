# Included into llama.cpp's own project, this shadows values that llama-cpp-python forces.

# It builds llama.cpp's "common" library, though it never loads it.
set(LLAMA_BUILD_COMMON OFF)

# On a Mac it turns Metal on, whatever GGML_METAL says.
if(DEFINED TOKENLOOM_METAL)
    set(GGML_METAL ${TOKENLOOM_METAL})
endif()
