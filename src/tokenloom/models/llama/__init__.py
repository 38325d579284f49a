"""The part of llama.cpp's C API that reads files and vocabularies. It runs no model."""

from tokenloom.models.llama.binding import check_binding

check_binding()
