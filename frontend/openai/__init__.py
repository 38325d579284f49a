"""OpenAI's requests and replies on top of `RouterClient`, for HTTP and for batch files."""
