"""The only part of the worker that touches llama.cpp's C API."""
