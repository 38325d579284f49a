"""The only part of the worker that touches llama.cpp's C API."""

from tokenloom.models.llama.binding import check_binding

check_binding()
