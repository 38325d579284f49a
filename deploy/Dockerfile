# From the repository's root: docker build -f deploy/Dockerfile -t tokenloom:0.1.0 .
FROM python:3.11-slim-bookworm AS build
# AVX2 on x86, so that it runs on other machines than the builder. ON is faster where it runs.
ARG CMAKE_ARGS="-DGGML_NATIVE=OFF"
RUN apt-get update && apt-get install -y --no-install-recommends g++ git make
COPY constraints.txt scripts/library-only.cmake /source/
# A layer of its own, because it takes minutes and the code changes more often.
RUN python3 -m venv /opt/tokenloom \
    && CMAKE_ARGS="-DGGML_RPC=ON -DGGML_RPC_RDMA=OFF $CMAKE_ARGS \
        -DMTMD_VIDEO=OFF -DLLAMA_OPENSSL=OFF \
        -DCMAKE_PROJECT_llama.cpp_INCLUDE=/source/library-only.cmake" \
        /opt/tokenloom/bin/pip install --no-cache-dir -c /source/constraints.txt llama-cpp-python
COPY . /source
RUN /opt/tokenloom/bin/pip install --no-cache-dir -c /source/constraints.txt "/source[otel]"

FROM python:3.11-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home tokenloom \
    && install -d -o tokenloom -g tokenloom /models /keys
COPY --from=build /opt/tokenloom /opt/tokenloom
ENV PATH=/opt/tokenloom/bin:$PATH HF_HOME=/models/huggingface TOKENLOOM_CACHE_DIR=/models/tokenloom
USER 10001
EXPOSE 8000
ENTRYPOINT ["tokenloom"]
CMD ["serve", "--host=0.0.0.0"]
