FROM python:3.13-slim

COPY setup.cfg pyproject.toml README.md LICENSE /src/
COPY llm_server /src/llm_server
COPY workers /src/workers
RUN pip install --no-cache-dir /src

# A new named volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home llm \
    && install -d -o llm -g llm /data /data/files /data/states
USER llm

ENV LLM_SERVER_HOST=0.0.0.0 LLM_SERVER_DATA_DIR=/data
EXPOSE 8000
ENTRYPOINT ["llm-server"]
CMD ["serve"]
