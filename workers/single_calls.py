"""The tasks whose engine call has one answer and no stream: embedding, reranking and transcription."""

from llm_server.errors import GatewayError
from llm_server.generation import Call, Embedding, Event, Scores, Text, Usage
from llm_server.records.disk import in_thread
from workers.run import Run


def run_single_call(run: Run, call: Call) -> Usage:
    work, backend, choice = run.payload.work, run.backend, run.output.choice
    event: Event
    if work.audio:
        data = _read_audio(run)
        run.place()
        transcript, usage = backend.transcribe(work.audio, data, run.info)
        event = Text(transcript, choice)
    elif work.task == "rerank":
        scores, usage = backend.rerank(work.query, call.documents, run.info, run.place())
        event = Scores(scores, choice)
    else:
        vector, usage = backend.embed(call.prompt, run.info, run.place())
        event = Embedding(vector, choice)
    run.note_progress()
    run.write(event)
    return usage


def _read_audio(run: Run) -> bytes:
    path = run.monitor.config.server.files_path / run.payload.audio_file
    try:
        return in_thread(path.read_bytes)
    except OSError as error:
        message = "A worker cannot read the audio. It must see the same files_dir as the web processes."
        raise GatewayError(503, "files_unavailable", message, detail=str(error)) from None
