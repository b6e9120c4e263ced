"""Running a script in a headless browser that has a fake camera and reaches only this machine."""

import json
import os
import queue
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

CHROMIUM_FLAGS = [
    *"""--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --no-proxy-server --use-fake-ui-for-media-stream
    --use-fake-device-for-media-stream=device-count=2""".split(),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIREFOX_PREFERENCES = {
    "media.navigator.streams.fake": True,
    "media.navigator.permission.disabled": True,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "toolkit.telemetry.unified": False,
    # These only make it start sooner.
    "browser.aboutwelcome.enabled": False,
    "browser.newtabpage.enabled": False,
    "browser.preonboarding.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
}
RUNNER = """<script type="module">
const [server, script, given] = %s;
const answer = (body) =>
  fetch(server, { method: "POST", mode: "no-cors", body: JSON.stringify(body) });
const AsyncFunction = (async () => {}).constructor;
try { answer({ value: await AsyncFunction("given", script)(given) }); }
catch (error) { answer({ error: `${error}\\n${error.stack}` }); }
</script>"""


def in_browser(
    folder: Path,
    script: str,
    given: Any = None,
    seconds: float = 120,
    browser: str = "chromium",
    from_disk: Path | None = None,
    actions: Mapping[str, Callable[[], object]] | None = None,
) -> Any:
    """`script` is the body of an async function of `given`, and returns JSON.

    It runs on an empty page of the served `folder`, or in a copy of the page `from_disk`, opened
    as a file. To call one of the `actions`, it fetches that path. Once it has fetched /unplug, the
    server drops every request for a file.
    """
    answers: queue.Queue[dict[str, Any]] = queue.Queue()
    unplugged = threading.Event()
    calls = {"/unplug": unplugged.set, **(actions or {})}

    class Handler(SimpleHTTPRequestHandler):
        def guess_type(self, path: Any) -> str:
            """The exported module, as a stock nginx serves it."""
            unknown = path.endswith("model.mjs")
            return "application/octet-stream" if unknown else super().guess_type(path)

        def end_headers(self) -> None:
            # As many static hosts do.
            self.send_header("Cache-Control", "max-age=600")
            super().end_headers()

        def do_GET(self) -> None:
            if self.path in calls:
                calls[self.path]()
            if not unplugged.is_set():
                super().do_GET()

        def do_POST(self) -> None:
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def log_message(self, *_: Any) -> None:
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=str(folder))) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        origin, page = f"http://127.0.0.1:{server.server_port}", folder / "run.html"
        empty = '<!doctype html><meta charset="utf-8"><body>'
        runner = RUNNER % json.dumps([origin, script, given]).replace("<", "\\u003c")
        page.write_text((from_disk.read_text("utf-8") if from_disk else empty) + runner, "utf-8")
        url = page.resolve().as_uri() if from_disk else f"{origin}/{page.name}"
        command = [*_command(browser, Path(profile)), url]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            answer = answers.get(timeout=seconds)
        finally:
            process.terminate()
            process.wait()
            server.shutdown()
    if "error" in answer:
        raise RuntimeError(answer["error"])
    return answer["value"]


def _command(browser: str, profile: Path) -> list[str]:
    if browser == "chromium":
        # Chromium does not start as root with its sandbox.
        sandbox = ["--no-sandbox"] * (os.geteuid() == 0)
        return [browser, *CHROMIUM_FLAGS, f"--user-data-dir={profile}", *sandbox]
    lines = (f'user_pref("{name}", {json.dumps(to)});' for name, to in FIREFOX_PREFERENCES.items())
    (profile / "user.js").write_text("\n".join(lines))
    return [browser, "--headless", "--no-remote", "--profile", str(profile)]
