"""EncoderService. notes.proto says what it promises."""

from pilothouse._common.limits import MAX_NOTE_BYTES, check_size
from pilothouse._server.grpc_server import Context
from pilothouse.errors import Refused
from pilothouse.v1 import notes_pb2 as pb
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_TOO_LARGE
from pilothouse.v1.notes_pb2_grpc import EncoderServiceServicer
from pilothouse_judge.engines.local.engine import LocalEngine

_MAX_TEXTS = 64


class EncoderApi(EncoderServiceServicer):
    def __init__(self, engine: LocalEngine) -> None:
        self._engine = engine

    async def Embed(self, request: pb.EmbedRequest, _: Context) -> pb.EmbedResponse:
        if len(request.texts) > _MAX_TEXTS:
            raise Refused(
                REFUSAL_REASON_TOO_LARGE,
                f"there are {len(request.texts)} texts",
                f"send at most {_MAX_TEXTS}",
            )
        for text in request.texts:
            check_size("text", text, MAX_NOTE_BYTES)
        if not request.texts:
            return pb.EmbedResponse()
        name, vectors = await self._engine.run(lambda loaded: loaded.embed(request.texts))
        return pb.EmbedResponse(
            encoder=name, embeddings=[pb.Embedding(values=each.tolist()) for each in vectors]
        )
