"""Run with an installed segserve's Python, outside the checkout: does it serve a mask?"""

import re
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

assert not find_spec("rasterio"), "the base install must stay without the geo extra"
fetch = build_opener(ProxyHandler({})).open
command = [Path(sys.executable).with_name("segserve"), "serve", "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        line = server.stderr.readline()
        assert "site-packages" in line, line
        url = re.search(r"http://\S+", line)[0]
        for _ in range(300):
            try:
                fetch(f"{url}/readyz")
                break
            except HTTPError:
                time.sleep(0.1)
        photo = fetch(f"{url}/static/sample.jpg").read()
        assert fetch(f"{url}/segment?model=portrait", photo).read().startswith(b"\x89PNG")
        assert b"segserve" in fetch(url).read()
    finally:
        server.terminate()
assert server.returncode == 0
print("it serves")
