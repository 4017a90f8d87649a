"""The images' HEALTHCHECK. It imports nothing heavy, and ignores proxy variables."""

import os
import sys
from http.client import HTTPConnection

connection = HTTPConnection("127.0.0.1", int(os.environ.get("SEGSERVE_PORT") or 8080), timeout=4)
connection.request("GET", "/readyz")
sys.exit(connection.getresponse().status != 200)
