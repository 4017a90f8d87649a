"""A stand-in for Label Studio's files and tokens, and readers of its regions."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
from PIL import Image

from parts.pictures import encode, png_chunk

PERSONAL = "personal.secret.token"
LEGACY = "0123456789abcdef0123456789abcdef01234567"


class MockStudio:
    """Serves `files` and `redirects` on loopback, and records each request's path and headers."""

    def __init__(self):
        self.files, self.redirects, self.requests = {}, {}, []
        self.personal = PERSONAL
        self.accepted = {f"Token {LEGACY}"}
        self.expires_at_once = False
        studio = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                studio.requests.append((self.path, dict(self.headers)))
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if json.loads(body) != {"refresh": studio.personal}:
                    return self.reply(401, b"PRIVATE " + body)
                access = f"access-secret-{len(studio.requests)}"
                studio.accepted.add(f"Bearer {access}")
                return self.reply(200, json.dumps({"access": access}).encode())

            def do_GET(self):
                studio.requests.append((self.path, dict(self.headers)))
                offered = self.headers["Authorization"]
                if offered not in studio.accepted:
                    return self.reply(401, f"PRIVATE {offered}".encode())
                if studio.expires_at_once:
                    studio.accepted.remove(offered)
                if self.path in studio.redirects:
                    return self.reply(302, b"", Location=studio.redirects[self.path])
                if self.path not in studio.files:
                    return self.reply(404, b"PRIVATE")
                return self.reply(200, studio.files[self.path])

            def reply(self, status, body, **headers):
                """It states no length, so a limit on the size must hold as the bytes come."""
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def paths(self):
        return [path for path, _ in self.requests]

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


def labelling_xml(labels, tag="BrushLabels", attributes="", more=""):
    """A label is a name, or the attributes of its tag."""
    tags = "".join(f"<Label {n}/>" if "=" in n else f'<Label value="{n}"/>' for n in labels)
    control = f'<{tag} name="mask" toName="image" {attributes}>{tags}</{tag}>'
    return f'<View><Image name="image" value="$image"/>{control}{more}</View>'


def turned(pixels, form, by="exif"):
    """A file whose tag says that it must be turned a quarter clockwise."""
    exif = Image.Exif()
    exif[274] = 6
    if by == "exif":
        return encode(pixels, form, exif=exif)
    if by == "xmp":
        return encode(pixels, form, xmp=b'<rdf:Description tiff:Orientation="6"/>')
    data = encode(pixels, form)
    return data[:-12] + png_chunk(b"eXIf", exif.tobytes()[6:]) + data[-12:]


def decode_brush(rle):
    """The bytes of a brush's canvas, read one field at a time."""
    bits = iter("".join(f"{byte:08b}" for byte in rle))

    def read(count):
        return int("".join(next(bits) for _ in range(count)), 2)

    total, word = read(32), read(5) + 1
    widths = [read(4) + 1 for _ in range(4)]
    values = bytearray()
    while len(values) < total:
        repeats = read(1)
        length = read(widths[read(2)]) + 1
        values += (
            bytes([read(word)]) * length if repeats else bytes(read(word) for _ in range(length))
        )
    return np.array(values, np.uint8)


def region_mask(region):
    width, height, value = region["original_width"], region["original_height"], region["value"]
    if "rle" in value:
        return decode_brush(value["rle"]).reshape(height, width, 4)[..., 3] == 255
    corners = (np.array(value["points"]) * (width, height) / 100).astype(np.float32)
    centres = ((x + 0.5, y + 0.5) for y in range(height) for x in range(width))
    inside = [cv2.pointPolygonTest(corners, centre, False) > 0 for centre in centres]
    return np.reshape(inside, (height, width))
