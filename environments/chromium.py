"""A bounded pool of headless Chromium browsers, in which each episode borrows a tab.

An episode never waits for another to end, because a browser is locked for one command only. Commands go over
Chromium's DevTools pipe: there is no driver and no open port, and a browser exits when its owner dies and the pipe
closes.
"""

import atexit
import contextlib
import itertools
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from typing import Any

from easyr1.messages import UserError

PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--hide-scrollbars",
    "--no-first-run",
    # The pages are local files, so nothing has a reason to use the network.
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    # Tabs share one renderer, and all of them run as if they were in front.
    "--process-per-site",
    "--disable-background-timer-throttling",
    "--disable-renderer-backgrounding",
    "--disable-features=BackForwardCache",
)
# Chromium wants its pipe on descriptors 3 and 4. The shell outlasts it to remove the profile, even if we are killed.
LAUNCHER = '"$@" --user-data-dir="$0" 3<&0 4>&1 </dev/null >/dev/null; rm -rf "$0"'
PATIENCE = 60.0  # seconds for one command


class BrowserError(RuntimeError):
    pass


class Browser:
    def __init__(self, program: str) -> None:
        self.program, self.lock, self.ids, self.unread = program, threading.Lock(), itertools.count(1), b""
        self.idle: list[Tab] = []
        self.lent = 0
        self.profile = tempfile.mkdtemp(prefix="easyr1-chromium-")
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # it refuses to start otherwise
        self.process: Any = subprocess.Popen(
            ["sh", "-c", LAUNCHER, self.profile, program, *FLAGS, *as_root],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            start_new_session=True,  # Ctrl-C is for the trainer to handle
        )

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def call(self, method: str, session: str | None = None, **params: Any) -> dict[str, Any]:
        with self.lock:
            request = {"id": next(self.ids), "method": method, "params": params}
            request |= {"sessionId": session} if session else {}
            deadline = time.monotonic() + PATIENCE
            try:
                self.process.stdin.write(json.dumps(request).encode() + b"\0")
                self.process.stdin.flush()
                while (reply := self.receive(deadline)).get("id") != request["id"]:
                    if reply.get("method") == "Inspector.targetCrashed":
                        raise EOFError("its renderer crashed")
            except (OSError, EOFError) as error:
                self.kill()
                self.errors.seek(0)
                said = self.errors.read()[-600:].decode(errors="replace")
                raise BrowserError(f"{self.program} was lost during {method}: {error}.\n{said}".strip()) from None
        if "error" in reply:
            raise BrowserError(f"{self.program} refused {method}: {reply['error']['message']}")
        return reply["result"]

    def receive(self, deadline: float) -> dict[str, Any]:
        while b"\0" not in self.unread:
            waiting = select.poll()  # select() fails once a process has over 1024 descriptors
            waiting.register(self.process.stdout, select.POLLIN)
            if not waiting.poll(1000 * max(deadline - time.monotonic(), 0)):
                raise TimeoutError(f"no answer in {PATIENCE:g} s")
            if not (more := os.read(self.process.stdout.fileno(), 1 << 16)):
                raise EOFError("it exited")
            self.unread += more
        message, _, self.unread = self.unread.partition(b"\0")
        return json.loads(message)

    def kill(self) -> None:
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        shutil.rmtree(self.profile, ignore_errors=True)


class Tab:
    def __init__(self, browser: Browser) -> None:
        self.browser = browser
        # A tab behind another is not painted, so each has a window.
        self.target = browser.call("Target.createTarget", url="about:blank", newWindow=True)["targetId"]
        self.session = browser.call("Target.attachToTarget", targetId=self.target, flatten=True)["sessionId"]
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def call(self, method: str, **params: Any) -> dict[str, Any]:
        return self.browser.call(method, self.session, **params)

    def evaluate(self, script: str) -> Any:
        options = {"returnByValue": True, "awaitPromise": True, "includeCommandLineAPI": True}
        reply = self.call("Runtime.evaluate", expression=script, **options)
        if fault := reply.get("exceptionDetails"):
            raise BrowserError(f"A script failed in the page: {fault.get('exception', {}).get('description', fault)}")
        return reply["result"].get("value")

    def open(self, url: str) -> None:
        if fault := self.call("Page.navigate", url=url).get("errorText"):
            raise BrowserError(f"{url} did not load: {fault}")
        self.evaluate("document.readyState == 'complete' || new Promise(go => addEventListener('load', () => go()))")

    def press(self, character: str) -> None:
        key = {"key": "Enter", "windowsVirtualKeyCode": 13} if character == "\r" else {"key": character}
        self.call("Input.dispatchKeyEvent", type="keyDown", text=character, **key)
        self.call("Input.dispatchKeyEvent", type="keyUp", **key)


class Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.browsers: list[Browser] = []
        atexit.register(self.close)

    def borrow(self, program: str, most_browsers: int) -> Tab:
        with self.lock:
            self.browsers = [browser for browser in self.browsers if browser.running]
            ours = [browser for browser in self.browsers if browser.program == program]
            browser = min(ours, key=lambda browser: browser.lent, default=None)
            if browser is None or (browser.lent and len(ours) < most_browsers):
                browser = Browser(program)
                self.browsers.append(browser)
            browser.lent += 1
            if browser.idle:
                return browser.idle.pop()
        return Tab(browser)

    def give_back(self, tab: Tab) -> None:
        with self.lock:
            tab.browser.lent -= 1
            tab.browser.idle.append(tab)

    def close(self) -> None:
        with self.lock:
            while self.browsers:
                self.browsers.pop().kill()


def find_program(name: str | None) -> str:
    if found := next(filter(None, map(shutil.which, [name] if name else PROGRAMS)), None):
        return found
    raise UserError(
        f"Cannot find {name or 'Chromium'}. Install it (on Debian, `apt-get install chromium`), "
        "or set worker.agent.kwargs.chromium to its path."
    )


POOL = Pool()
