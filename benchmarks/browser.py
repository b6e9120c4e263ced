"""Running a script in headless Chromium, on a page of a folder that is served to this machine."""

import json
import os
import queue
import subprocess
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync""".split()
PAGE = """<!doctype html><meta charset="utf-8"><body><script type="module">
const answer = (value) => fetch("/", { method: "POST", body: JSON.stringify(value) });
const script = await (await fetch("script.js")).text();
const AsyncFunction = (async () => {}).constructor;
const given = await (await fetch("given.json")).json();
try { answer({ value: await AsyncFunction("given", script)(given) }); }
catch (error) { answer({ error: String(error.stack ?? error) }); }
</script>"""


def in_browser(folder: Path, script: str, given: Any = None, seconds: float = 120) -> Any:
    """`script` is the body of an async function of `given`, and returns JSON."""
    for name, text in {
        "run.html": PAGE,
        "script.js": script,
        "given.json": json.dumps(given),
    }.items():
        (folder / name).write_text(text)
    answers: queue.Queue[dict[str, Any]] = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def guess_type(self, path: Any) -> str:
            """The exported module, as a stock nginx serves it."""
            unknown = path.endswith("model.mjs")
            return "application/octet-stream" if unknown else super().guess_type(path)

        def do_POST(self) -> None:
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def log_message(self, *_: Any) -> None:
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=str(folder))) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # Chromium does not start as root with its sandbox.
        flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        page = f"http://127.0.0.1:{server.server_port}/run.html"
        browser = subprocess.Popen(["chromium", *flags, page], stderr=subprocess.DEVNULL)
        try:
            answer = answers.get(timeout=seconds)
        finally:
            browser.terminate()
            browser.wait()
            server.shutdown()
    if "error" in answer:
        raise RuntimeError(answer["error"])
    return answer["value"]
