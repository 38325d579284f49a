"""Safetensors models of the Llama family to GGUF, without torch."""
