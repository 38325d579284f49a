"""The client inside a FastAPI app, with OpenAI's API mounted beside the app's own route.

uvicorn examples.fastapi_app:app --port 8080
curl 'http://127.0.0.1:8080/ask?question=Why+is+the+sky+blue'
"""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

from tokenloom import InvalidRequest, RouterClient, TokenloomError
from tokenloom.asgi import create_app

client = RouterClient(os.environ.get("TOKENLOOM_ROUTER", "tcp://127.0.0.1:30400"))


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with client:
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/llm", create_app(client))


@app.get("/ask")
async def ask(question: str) -> StreamingResponse:
    messages = [{"role": "user", "content": question}]
    chunks = client.stream(messages, max_new_tokens=40, temperature=0)
    first = await anext(chunks)  # before the response starts, so that a refusal has a status

    async def text() -> AsyncIterator[str]:
        async with aclosing(chunks):  # which aborts the request if the visitor leaves
            yield first.text
            async for chunk in chunks:
                yield chunk.text

    return StreamingResponse(text(), media_type="text/plain")


@app.exception_handler(TokenloomError)
async def refuse(_: Request, error: TokenloomError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 400 if isinstance(error, InvalidRequest) else 503)
