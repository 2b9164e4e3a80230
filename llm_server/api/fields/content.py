"""An image in a message."""

import re

from llm_server.errors import invalid, unsupported
from llm_server.generation import Image

_DATA_URL = re.compile(r"data:image/[\w.+-]{1,40};base64,(?=.)")


def image_of(url: str, param: str) -> Image:
    if not url.startswith("data:"):
        # An engine would fetch any other URL from inside the operator's network.
        raise unsupported(param, "this server fetches nothing, so send the image as a data: URL")
    if not _DATA_URL.match(url):
        raise invalid(f"'{param}' must look like data:image/png;base64,DATA.", param)
    return Image(url)
