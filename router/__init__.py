"""The router process, its tokenizer and detokenizer processes, and its client."""
