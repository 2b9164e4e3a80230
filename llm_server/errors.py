"""The errors that clients and operators see. Each API dialect renders GatewayError in one place."""

import traceback

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
}


class GatewayError(Exception):
    """A refusal or failure that a client may read: it names no backend address, key or other user.

    `detail`, `redacted` and `backend` are for the operator. They may name addresses, but hold no prompt text.
    """

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after: float | None = None,
        detail: str = "",
        redacted: str = "",
        backend: str = "",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.retry_after = retry_after
        self.detail = detail  # the cause behind the message, such as an engine's own words
        self.redacted = redacted  # what to keep in place of a message that passes on an engine's words
        self.backend = backend  # the id of the one that failed or refused
        self.recorded = False  # the scheduler has put it in the ledger

    @property
    def type(self) -> str:
        if self.status >= 500:
            return "server_error"
        return _TYPES.get(self.status, "invalid_request_error")

    def without_frames(self) -> "GatewayError":
        """Call this before keeping a caught error: its traceback holds the request's body, in a cycle."""
        self.__traceback__ = self.__context__ = self.__cause__ = None
        return self


class EngineError(GatewayError):
    """The engine failed and the request is not to blame, so another backend may still serve it.

    `down` says that the engine is unreachable or loading and should get no more work for now.
    """

    def __init__(self, status: int, code: str, message: str, *, down: bool = False, detail: str = "") -> None:
        super().__init__(status, code, message, detail=detail or message)
        self.down = down


class SetupError(Exception):
    """A problem that the operator must fix. The command line prints it without a traceback."""


CONTEXT_EXCEEDED = "context_length_exceeded"
# Never reaches a client: the web process admits the request again, without the fields in `param`.
PREFERENCE_REFUSED = "preference_refused"


def invalid(message: str, param: str | None = None, code: str = "invalid_value") -> GatewayError:
    return GatewayError(400, code, message, param=param)


def missing(param: str) -> GatewayError:
    return invalid(f"'{param}' is required.", param, "missing_required_parameter")


def account_deleted() -> GatewayError:
    return GatewayError(401, "invalid_api_key", "The account has been deleted.")


def unsupported(param: str, why: str) -> GatewayError:
    return GatewayError(400, "unsupported_parameter", f"'{param}' cannot be honoured: {why}.", param=param)


def not_found(what: str, param: str | None = None, code: str = "not_found") -> GatewayError:
    return GatewayError(404, code, f"{what} does not exist.", param=param)


def kind_and_place(error: Exception) -> str:
    """An exception's type and traceback, for the log. Its text may quote a prompt, so it is left out."""
    return f"unexpected {type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__))}"
