# llama-cpp-python forces llama.cpp's "common" library on, though it never loads it.
# Included into llama.cpp's own project, this shadows the forced value and skips that work.
set(LLAMA_BUILD_COMMON OFF)
