"""The one error type. Each dialect renders it in one place."""

import traceback

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
}


class GatewayError(Exception):
    """A refusal or failure that a client may read: it names no backend address, key or other user."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.retry_after = retry_after

    @property
    def type(self) -> str:
        if self.status >= 500:
            return "server_error"
        return _TYPES.get(self.status, "invalid_request_error")


class EngineError(GatewayError):
    """The engine failed and the request is not to blame, so another backend may still serve it.

    `down` says that the engine is unreachable or loading and should get no more work for now.
    `detail` is for the operator and may name addresses; it never holds prompt text.
    """

    def __init__(self, status: int, code: str, message: str, *, down: bool = False, detail: str = "") -> None:
        super().__init__(status, code, message)
        self.down = down
        self.detail = detail or message


class SetupError(Exception):
    """A problem that the operator must fix. The command line prints it without a traceback."""


CONTEXT_EXCEEDED = "context_length_exceeded"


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
    """For the log. An exception's text may quote a prompt, so it is left out."""
    return f"unexpected {type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__))}"
