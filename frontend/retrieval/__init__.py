"""The routes that embed and rerank, as OpenAI, Jina, Cohere and llama-server spell them."""
