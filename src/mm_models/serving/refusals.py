"""Errors in OpenAI's form."""

import re
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from ..errors import ContextLengthError, InputError, printable

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# The library's words for what a client knows by other names.
API_WORDS = {"max_new_tokens": "max_tokens", "stop_strings": "stop", "Row 0": "The prompt"}
LIBRARY_WORD = re.compile("|".join(API_WORDS))
MAX_MESSAGE_LENGTH = 1000


class Refusal(HTTPException):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        # Both may quote the client.
        super().__init__(status, printable(message[:MAX_MESSAGE_LENGTH]), headers)
        self.param = param and printable(param[:MAX_MESSAGE_LENGTH])
        self.code = code

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, HTTPException):
            return cls(error.detail, status=error.status_code, headers=dict(error.headers or {}))
        if isinstance(error, InputError):
            message = LIBRARY_WORD.sub(lambda match: API_WORDS[match[0]], str(error))
            if isinstance(error, ContextLengthError):  # LiteLLM goes by these words of OpenAI's, not by the code
                return cls(
                    f"This model's maximum context length is exceeded. {message}", code="context_length_exceeded"
                )
            return cls(message)
        if isinstance(error, RecursionError):
            return cls("The request's JSON is nested too deeply.")
        return cls(f"The server failed with {type(error).__name__}. Its log has the details.", status=500)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status_code >= 500 else ERROR_TYPES.get(self.status_code, "invalid_request_error")
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status_code, self.headers)
