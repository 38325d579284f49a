"""Prompts to token ids.

This runs in child processes of the router. llama.cpp's tokenizer can overflow its stack or take
quadratic time on odd text, and a chat template is a program; neither may stop the router.
"""
