"""The page that tries a model: in a folder for a static host, or as one file."""

import base64
import importlib.resources
from string import Template


def site_files() -> dict[str, bytes]:
    """What goes beside model.wasm."""
    # Node takes only .mjs for a module, and a browser only what is served as JavaScript, which on
    # a stock nginx .mjs is not.
    return {
        "model.js": _source("model.mjs").encode(),
        "model.mjs": _source("model.mjs").encode(),
        "index.html": _page("model.js", "model.wasm"),
        "offline.js": _source("offline.js").encode(),
    }


def whole_page(wasm: bytes) -> bytes:
    """A page that is opened from a disk may read no other file, so this one holds them all."""
    return _page(_data_url(_source("model.mjs").encode()), _data_url(wasm))


def _page(module_url: str, wasm_url: str) -> bytes:
    parts = {"style": "page.css", "script": "page.js", "worker": "worker.js"}
    texts = {place: _source(name) for place, name in parts.items()}
    template = Template(_source("page.html"))
    return template.substitute(texts, module_url=module_url, wasm_url=wasm_url).encode()


def _data_url(content: bytes) -> str:
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"


def _source(name: str) -> str:
    return (importlib.resources.files("prunery.export.portable") / "web" / name).read_text("utf-8")
