"""The worker process: it embeds R through rpy2 and answers one request at a time.

This is a script for the runtime's Python, started in a private directory. It is never imported.
"""

import os
import shutil
import signal
import sys
import threading
from io import FileIO
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from . import wire
else:
    import wire

SCRIPTS = Path(__file__).with_name("scripts")
KEPT_ATTRIBUTES = {"class", "dim", "dimnames", "levels", "names", "row.names", "tzone", "units"}


class EmbeddedR:
    """The embedded R interpreter, with conversion to and from the wire format."""

    def __init__(self) -> None:
        # The import runs Rscript to read LD_LIBRARY_PATH, which is quicker with no packages.
        os.environ["R_DEFAULT_PACKAGES"] = "NULL"
        from rpy2 import rinterface
        from rpy2.rinterface_lib import embedded

        del os.environ["R_DEFAULT_PACKAGES"]
        embedded.set_initoptions(("R", "--vanilla", "--no-echo"))
        rinterface.initr(interactive=False)
        self.api = rinterface
        self.buffers: dict[str, tuple[Any, Literal["d", "i"]]] = {
            "double": (rinterface.FloatSexpVector, "d"),
            "integer": (rinterface.IntSexpVector, "i"),
            "logical": (rinterface.BoolSexpVector, "i"),
        }
        self.types = {
            rinterface.RTYPES.REALSXP: "double",
            rinterface.RTYPES.INTSXP: "integer",
            rinterface.RTYPES.LGLSXP: "logical",
            rinterface.RTYPES.STRSXP: "character",
            rinterface.RTYPES.VECSXP: "list",
        }
        base = rinterface.baseenv
        self.attributes, self.with_attributes = base["attributes"], base["attributes<-"]
        # Lookups skip the workspace and later attached packages, so neither can mask a function.
        environment = base["new.env"](parent=base["as.environment"]("package:stats"))
        environment["script_directory"] = rinterface.StrSexpVector([str(SCRIPTS)])
        base["sys.source"](str(SCRIPTS / "dispatch.R"), envir=environment)
        self.dispatch = environment["dispatch"]

    def to_r(self, value: wire.Message | None) -> Any:
        if value is None:
            return self.api.NULL
        kind, data = value["type"], value.pop("data")
        if kind == "list":
            vector = self.api.ListSexpVector([self.to_r(item) for item in data])
        elif kind == "character":
            vector = self.api.StrSexpVector(
                [self.api.NA_Character if s is None else s for s in data]
            )
        else:
            vector_class, code = self.buffers[kind]
            vector = vector_class.from_memoryview(memoryview(data).cast(code))
        if not value["attributes"]:
            return vector
        attributes = self.api.ListSexpVector([self.to_r(a) for a in value["attributes"].values()])
        attributes.names = self.api.StrSexpVector(list(value["attributes"]))
        return self.with_attributes(vector, attributes)

    def from_r(self, vector: Any) -> wire.Message | None:
        if vector is self.api.NULL:
            return None
        kind = self.types.get(vector.typeof, "other")
        data: Any
        if kind == "other":
            return {"type": kind, "data": list(vector.rclass), "attributes": {}}
        if kind == "list":
            data = [self.from_r(item) for item in vector]
        elif kind == "character":
            data = [s if isinstance(s, str) else None for s in vector]
        else:
            # A copy, because R may free the vector before the reply is written.
            data = vector.memoryview().tobytes(order="A") if len(vector) else b""
        attributes = self.attributes(vector)
        pairs = (
            () if attributes is self.api.NULL else zip(attributes.names, attributes, strict=True)
        )
        kept = {name: self.from_r(item) for name, item in pairs if name in KEPT_ATTRIBUTES}
        return {"type": kind, "data": data, "attributes": kept}

    def handle_request(self, request: wire.Message) -> wire.Message:
        return {"reply": self.from_r(self.dispatch(self.to_r(request["call"])))}


def receive_requests(pipe: FileIO, requests: "SimpleQueue[wire.Message]", directory: Path) -> None:
    """Queue requests. Exit when the parent's death closes the pipe, even while R is busy."""
    try:
        while True:
            requests.put(wire.receive(pipe))
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(0)


def main() -> None:
    # Reserve the pipes for messages: R reads from the null device, and prints to the log on stderr.
    incoming, outgoing = FileIO(os.dup(0), "r"), FileIO(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: SimpleQueue[wire.Message] = SimpleQueue()
    listener = threading.Thread(
        target=receive_requests, args=(incoming, requests, Path.cwd()), daemon=True
    )
    listener.start()
    r = EmbeddedR()
    try:
        wire.send(outgoing, {"ready": True})
        while True:
            wire.send(outgoing, r.handle_request(requests.get()))
    except BrokenPipeError:
        listener.join()


if __name__ == "__main__":
    main()
