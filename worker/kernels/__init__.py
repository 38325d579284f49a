"""Our own CPU kernels: matrix products and attention under ggml, and sampling."""
