"""Saved pages in headless Chromium, controlled through the DevTools protocol over two pipes."""

import json
import os
import shutil
import subprocess
from itertools import count

import pytest
from support import make_correlated_table, mask_cells

import pybridge_impute as pbi

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--remote-debugging-pipe"),
]
NAMES = [
    "<script>document.title='ran'</script>",
    '"><img src=planted.png>',
    "</style></title>{{ 7 * 7 }} &amp;",
    "W" * 70,
]
INSPECT = """(async () => {
  const images = [...document.images];
  await Promise.all(images.map(image => image.decode()));
  document.querySelectorAll("details").forEach(details => details.open = true);
  return {
    title: document.title,
    text: document.body.innerText,
    images: images.length,
    figures: document.querySelectorAll("figure.picture").length,
    clipped: [...document.querySelectorAll(".table .scroll")]
      .filter(e => e.scrollWidth > e.clientWidth).length,
    scripts: document.scripts.length,
    width: document.documentElement.scrollWidth,
    finding: getComputedStyle(document.querySelector(".finding")).borderLeftWidth,
    links: [...document.links].map(link => link.getAttribute("href")),
  };
})()"""


class Browser:
    def __init__(self, process):
        self.process, self.numbers, self.events, self.session = process, count(1), [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Page.enable")
        self.call("Network.enable")
        # The page must be harmless by its escaping, without the help of its policy.
        self.call("Page.setBypassCSP", enabled=True)

    def call(self, method, **params):
        request = {"id": next(self.numbers), "method": method, "params": params} | self.session
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while (message := self.receive()).get("id") != request["id"]:
            pass
        return message["result"]

    def receive(self):
        data = bytearray()
        while b"\0" not in (waiting := self.process.stdout.peek()):
            assert waiting, "Chromium stopped"
            data += self.process.stdout.read(len(waiting))
        self.events.append(json.loads(data + self.process.stdout.read(waiting.index(0) + 1)[:-1]))
        return self.events[-1]

    def open(self, path, width):
        """Return a page's contents, and the URLs that it requested."""
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not any(event.get("method") == "Page.loadEventFired" for event in self.events):
            self.receive()
        response = self.call(
            "Runtime.evaluate", expression=INSPECT, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in response
        sent = [e["params"] for e in self.events if e.get("method") == "Network.requestWillBeSent"]
        return response["result"]["value"], [each["request"]["url"] for each in sent]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("install chromium to open the reports")
    flags = [*FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    # Chromium listens on descriptor 3, answers on 4, and ends when they close.
    command = ["sh", "-c", 'exec timeout 300 chromium "$@" 3<&0 4>&1 <&- >/dev/null 2>&1', "sh"]
    with subprocess.Popen(
        command + flags, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        yield Browser(process)


def add_outcome(data):
    return data.assign(**{NAMES[0]: data[NAMES[0]].fillna(0) > 0})


def run_comparison(data):
    def raise_error(table):
        raise ValueError(NAMES[1])

    methods = dict(zip(NAMES, ["mean", "knn", raise_error], strict=False))
    design = {"rate": [0.1, 0.2], "repeats": 2, "outcome": NAMES[0], "folds": 2}
    return pbi.compare(add_outcome(data), methods, random_state=1, **design)


RESULTS = {
    "compare": run_comparison,
    "cross_check": lambda d: pbi.cross_check(d, "hot_deck", "mean", n_seeds=10, random_state=1),
    "validate": lambda d: pbi.validate(
        add_outcome(d), NAMES[0], "mean", resamples=30, random_state=1
    ),
}


@pytest.mark.filterwarnings("ignore::pybridge_impute.errors.ImputationWarning")
@pytest.mark.parametrize("kind", ["explore", *RESULTS])
def test_page_is_self_contained_and_escapes_names(kind, browser, tmp_path):
    data, title = (
        mask_cells(make_correlated_table(80, 4), 0.1).set_axis(NAMES, axis=1),
        " ".join(NAMES),
    )
    if kind == "explore":
        report = pbi.explore(data, title=title)
    else:
        report = pbi.Report.of(RESULTS[kind](data), title=title)
    path = report.save(tmp_path)
    for width in (1100, 360):
        page, requests = browser.open(path, width)
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert (page["title"], page["scripts"], page["finding"]) == (title, 0, "4px")
        assert page["images"] == page["figures"] > 0
        assert all(page["text"].count(name) > 1 for name in NAMES)
        assert page["width"] <= width
        assert width < 1100 or not page["clipped"]
    files = {link for link in page["links"] if not link.startswith("#")}
    assert files == {file.name for file in tmp_path.glob("*.csv")} != set()
