"""Small PDFs, written with pypdf."""

import base64
import io

from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def pdf(*pages, password=None):
    """As base64. A page is its text, or bytes of drawing operators."""
    writer = PdfWriter()
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    for each in pages:
        page, contents = writer.add_blank_page(200, 50), DecodedStreamObject()
        page[NameObject("/Resources")] = _dictionary({"/Font": {"/F": font}})
        contents.set_data(each if isinstance(each, bytes) else f"BT /F 12 Tf ({each}) Tj ET".encode())
        page.replace_contents(contents.flate_encode())
    if password:
        writer.encrypt(password)
    writer.write(data := io.BytesIO())
    return base64.b64encode(data.getvalue()).decode()


def slow_page():
    """A few kilobytes in the file, and minutes to read."""
    return b"BT /F 12 Tf " + b"1 0 Td () Tj " * 3_000_000 + b"ET"


def _dictionary(plain):
    return DictionaryObject(
        {NameObject(k): _dictionary(v) if isinstance(v, dict) else NameObject(v) for k, v in plain.items()}
    )
