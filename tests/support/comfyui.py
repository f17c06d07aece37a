"""A real ComfyUI on loopback, with this checkout as its plugin. COMFYUI_PATH names the ComfyUI to run."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[2]
START_SECONDS, JOB_SECONDS = 240, 600
TEXT_MESSAGE = 3  # the type of the binary message that puts text on a node


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@dataclass
class Result:
    folder: Path
    error: str | None = None
    failed_node: str | None = None
    interrupted: bool = False
    seconds: float = 0.0
    log: str = ""
    outputs: dict = field(default_factory=dict)
    progress: list = field(default_factory=list)  # (node, value, maximum)
    progress_times: list = field(default_factory=list)
    texts: dict = field(default_factory=dict)  # what each node ends up showing

    @property
    def shown(self):
        return [line for text in self.texts.values() for line in text.split("\n\n")]

    @property
    def warnings(self):
        return [line for line in self.shown if ". SHA-256" not in line]

    def _files(self, kind):
        assert self.error is None, self.error
        return [self.folder / file["subfolder"] / file["filename"] for file in self.outputs["save"][kind]]

    def pictures(self):
        return [np.array(Image.open(path)) / 255 for path in self._files("images")]

    def latent(self):
        return load_file(self._files("latents")[0])["latent_tensor"]


class ComfyUI:
    def __init__(self, base, arguments=(), environment=None, editor=False, python=sys.executable):
        """With `editor`, it serves ComfyUI's real front end and has the nodes of `newer_nodes.py`."""
        self.base, self.models = base, base / "models" / "diffusion_models"
        self._arguments, self._environment = list(arguments), environment or {}
        self._log, self._editor, self._python = base / "log.txt", editor, python
        # A dot makes the folder's name a hard case for imports, but the editor finds no help pages under such a name.
        self.plugin_name = "QuickDiT" if editor else "ComfyUI-QuickDiT.main"

    def __enter__(self):
        for folder in (self.models, *(self.base / name for name in ("custom_nodes", "input", "models/loras", "web"))):
            folder.mkdir(parents=True)
        (self.base / "web" / "index.html").touch()
        (self.base / "custom_nodes" / self.plugin_name).symlink_to(ROOT, target_is_directory=True)
        # The stand-ins must load before our plugin. Within one folder the order is the file system's.
        (self.base / "first_nodes").mkdir()
        (self.base / "first_nodes" / "stand_ins").symlink_to(Path(__file__).resolve().with_name("stand_ins"), True)
        (paths := self.base / "paths.yaml").write_text("tests: {custom_nodes: first_nodes, is_default: true}")
        if self._editor:
            (self.base / "custom_nodes" / "newer_nodes.py").symlink_to(ROOT / "tests" / "support" / "newer_nodes.py")
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [self._python, Path(os.environ["COMFYUI_PATH"]).resolve() / "main.py", *self._arguments]
        command += ["--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes", "--disable-auto-launch"]
        command += ["--base-directory", self.base, *([] if self._editor else ["--front-end-root", self.base / "web"])]
        command += ["--extra-model-paths-config", paths]
        command += ["--database-url", "sqlite:///:memory:", *([] if torch.cuda.is_available() else ["--cpu"])]
        environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
        environment |= {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(torch.get_num_threads()), **self._environment}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.base, env=environment)
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                self.request("/system_stats")
                return self
            except OSError:
                time.sleep(0.2)
        self.__exit__()
        raise RuntimeError(f"ComfyUI did not start:\n{self.log()}")

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    @property
    def pid(self):
        return self._process.pid

    def log(self):
        return self._log.read_text(errors="replace")

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(self.url + path, data, timeout=60) as response:
            return json.loads(response.read() or "null")

    @contextmanager
    def cancelling(self, ready):
        """Presses Cancel, from another thread, once `ready` has returned."""
        with ThreadPoolExecutor() as pool:
            pressed = pool.submit(lambda: (ready(), self.request("/interrupt", {})))
            yield
            pressed.result()

    def run(self, graph, interrupt_at=None):
        """Queues the graph and follows it as the editor does. `interrupt_at` is a (node, progress value)."""
        logged, result = len(self.log()), Result(self.base / "output")
        asyncio.run(asyncio.wait_for(self._follow(graph, interrupt_at, result), JOB_SECONDS))
        result.log = self.log()[logged:]
        return result

    async def _follow(self, graph, interrupt_at, result):
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{self.url}/ws?clientId=test") as events:
            await events.receive()  # the greeting: from here on nothing is missed
            try:
                job = self.request("/prompt", {"prompt": graph, "client_id": "test"})["prompt_id"]
            except urllib.error.HTTPError as refusal:
                result.error = refusal.read().decode()
                return
            async for message in events:
                if message.type == aiohttp.WSMsgType.BINARY:
                    if int.from_bytes(message.data[:4], "big") == TEXT_MESSAGE:
                        text_start = 8 + int.from_bytes(message.data[4:8], "big")
                        result.texts[message.data[8:text_start].decode()] = message.data[text_start:].decode()
                    continue
                kind, data = message.json()["type"], message.json()["data"]
                if data.get("prompt_id") != job:
                    continue
                if kind == "progress":
                    result.progress.append((data["node"], data["value"], data["max"]))
                    result.progress_times.append(time.perf_counter())
                    if (data["node"], data["value"]) == interrupt_at:
                        self.request("/interrupt", {})
                elif kind == "execution_start":
                    started = data["timestamp"]
                elif kind == "execution_success":
                    result.seconds = (data["timestamp"] - started) / 1000
                elif kind == "execution_error":
                    result.error, result.failed_node = data["exception_message"], data["node_id"]
                elif kind == "execution_interrupted":
                    result.interrupted = True
                elif kind == "executing" and data["node"] is None:
                    result.outputs = self.request(f"/history/{job}")[job]["outputs"]
                    return
        raise RuntimeError(f"ComfyUI stopped:\n{self.log()}")
