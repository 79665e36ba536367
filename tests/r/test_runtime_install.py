"""The real installer, against a mirror on loopback that serves a few tiny packages."""

import hashlib
import io
import json
import os
import random
import shutil
import signal
import ssl
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from filelock import FileLock

from pybridge_impute.errors import SetupError
from pybridge_impute.r.install import launcher, pins
from pybridge_impute.r.runtime import find_runtime, get_private_prefix, get_runtime, install

PLACEHOLDER = "/opt/placeholder"
FIRST_CALL = """
import pathlib, sys
from pybridge_impute.r import runtime
from pybridge_impute.r.install import pins
pins.PIN_FILE, pins.is_system_pinned = pathlib.Path(sys.argv[1]), lambda: True
runtime.get_runtime()
"""


class Mirror(ThreadingHTTPServer):
    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), Handler)
        self.directory, self.index, self.downloads = directory, {}, []
        self.stalled_file, self.stalling, self.resume = None, threading.Event(), threading.Event()
        (directory / "noarch").mkdir(parents=True)

    def publish(self, name, version="1", depends=()):
        """Add a package with one file, which holds the version and the prefix."""
        index = {"name": name, "version": version, "build": "0", "build_number": 0}
        index |= {"subdir": "noarch", "noarch": "generic", "depends": list(depends)}
        path = {"_path": f"share/{name}", "path_type": "hardlink", "file_mode": "text"}
        paths = {"paths_version": 1, "paths": [path | {"prefix_placeholder": PLACEHOLDER}]}
        members = {
            "info/index.json": json.dumps(index).encode(),
            "info/paths.json": json.dumps(paths).encode(),
            "info/padding": random.Random(0).randbytes(30_000),
            f"share/{name}": f"{version} {PLACEHOLDER}".encode(),
        }
        archive = self.directory / "noarch" / f"{name}-{version}-0.tar.bz2"
        with tarfile.open(archive, "w:bz2") as tar:
            for member, content in members.items():
                info = tarfile.TarInfo(member)
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
        sha256, size = hashlib.sha256(archive.read_bytes()).hexdigest(), archive.stat().st_size
        self.index[archive.name] = index | {"sha256": sha256, "size": size}
        repodata = {"info": {"subdir": "noarch"}, "packages": self.index}
        (archive.parent / "repodata.json").write_text(json.dumps(repodata))
        return pins.Pin(name, version, "0", "noarch", "tar.bz2", sha256, size)

    def go_offline(self):
        self.resume.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Ignore disconnects from killed clients."""


class Handler(SimpleHTTPRequestHandler):
    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.directory)

    def copyfile(self, source, target):
        name = self.path.rpartition("/")[2]
        if name.endswith(".tar.bz2"):
            self.server.downloads.append(name)
        if name == self.server.stalled_file:
            target.write(source.read(20_000))
            self.server.stalling.set()
            self.server.resume.wait(60)
        shutil.copyfileobj(source, target)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    server = Mirror(tmp_path / "mirror")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    server.publish("gcc_linux-64", depends=["sysroot"])
    server.publish("sysroot")
    server.publish("r-core", "2")
    server.pins = [server.publish("r-core", depends=["gcc_linux-64"]), server.publish("r-second")]
    pins.write_pins(server.pins, tmp_path / "pins.csv")
    monkeypatch.setattr(pins, "PIN_FILE", tmp_path / "pins.csv")
    monkeypatch.setattr(pins, "is_system_pinned", lambda: True)
    monkeypatch.delenv("PYBRIDGE_IMPUTE_R", raising=False)
    monkeypatch.setenv("PYBRIDGE_IMPUTE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYBRIDGE_IMPUTE_MIRROR", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    server.go_offline()


def read_installed_versions():
    """Return each installed package's version, and check that its file contains the prefix."""
    files = {path.name: path.read_text().split() for path in get_private_prefix().glob("share/*")}
    assert all(prefix == str(get_private_prefix()) for _, prefix in files.values())
    return {name: version for name, (version, _) in files.items()}


PINNED = {"r-core": "1", "r-second": "1"}


def start_first_call():
    command = [sys.executable, "-c", FIRST_CALL, pins.PIN_FILE]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_install_runs_once_and_deletes_downloads(mirror, capfd):
    assert find_runtime() is None
    assert get_runtime() == get_runtime() == install() == find_runtime()
    assert read_installed_versions() == PINNED
    assert sorted(mirror.downloads) == [pin.file_name for pin in mirror.pins]
    assert [path for path in get_private_prefix().parent.iterdir() if path.is_dir()] == [
        get_private_prefix()
    ]
    out, err = capfd.readouterr()
    assert out == ""
    assert err.count("Installing R into") == 1


def test_install_accepts_directory_mirror(mirror, monkeypatch):
    mirror.go_offline()
    monkeypatch.setenv("PYBRIDGE_IMPUTE_MIRROR", str(mirror.directory))
    get_runtime()
    assert read_installed_versions() == PINNED


def test_install_solves_unpinned_system_without_compilers(mirror, monkeypatch):
    monkeypatch.setattr(pins, "is_system_pinned", lambda: False)
    monkeypatch.setattr(pins, "SPECS", ("r-core ==1",))
    get_runtime()
    assert read_installed_versions() == {"r-core": "1"}


def test_install_skips_unavailable_package(mirror, monkeypatch, capfd):
    monkeypatch.setattr(pins, "is_system_pinned", lambda: False)
    monkeypatch.setattr(pins, "SPECS", ("r-core ==1", "r-vim ==7.0.0", "r-second"))
    r = get_runtime()
    assert read_installed_versions() == PINNED
    assert "has no r-vim for this system" in capfd.readouterr().err
    assert "no build of it for this system" in r.remedy("VIM")
    assert "setup miceadds" in r.remedy("miceadds")


def test_install_keeps_pins_and_added_packages(mirror):
    mirror.publish("r-extra", "1", depends=["r-core", "r-helper"])
    mirror.publish("r-extra", "2", depends=["r-core >=2"])
    mirror.publish("r-helper")
    expected = PINNED | {"r-extra": "1", "r-helper": "1"}
    install(["Extra"])
    assert read_installed_versions() == expected
    (get_private_prefix() / "share" / "r-core").write_text("damaged")
    install(force=True)
    assert read_installed_versions() == expected
    mirror.go_offline()
    install(["r-extra", "second"])
    assert read_installed_versions() == expected


@pytest.mark.parametrize("package", ["misspelt", "demanding"])
def test_install_rejects_unsolvable_package_without_changes(mirror, package):
    mirror.publish("r-demanding", depends=["r-core >=2"])
    with pytest.raises(SetupError, match=f"no build of r-{package}"):
        install([package])
    assert find_runtime()
    assert read_installed_versions() == PINNED


def test_install_offline_error_has_remedies_and_omits_password(mirror, monkeypatch):
    mirror.go_offline()
    address = f"http://ada:secret@127.0.0.1:{mirror.server_port}/t/secret/channel"
    monkeypatch.setenv("PYBRIDGE_IMPUTE_MIRROR", address)
    with pytest.raises(
        SetupError, match=r"(?s)Could not download.*PYBRIDGE_IMPUTE_MIRROR"
    ) as raised:
        get_runtime()
    assert "secret" not in str(raised.value)
    assert find_runtime() is None


@pytest.fixture
def certificate(tmp_path):
    """A self-signed certificate, with its key beside it. Request it before `mirror` hides R."""
    path = tmp_path / "certificate.pem"
    options = """req -x509 -newkey rsa:2048 -nodes -subj /CN=mirror
        -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"""
    openssl = shutil.which("openssl", path=get_runtime().environment()["PATH"])
    command = [openssl, *options.split(), "-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run(command, check=True, capture_output=True)
    return path


@pytest.mark.parametrize("is_pinned", [True, False])
def test_install_names_an_untrusted_certificate_and_accepts_the_remedy(
    certificate, mirror, monkeypatch, is_pinned
):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))

    def accept_tls():
        connection, address = mirror.socket.accept()
        return context.wrap_socket(connection, server_side=True), address

    mirror.get_request = accept_tls
    monkeypatch.setenv("PYBRIDGE_IMPUTE_MIRROR", f"https://127.0.0.1:{mirror.server_port}")
    monkeypatch.setattr(pins, "is_system_pinned", lambda: is_pinned)
    monkeypatch.setattr(pins, "SPECS", ("r-second",))
    with pytest.raises(SetupError, match=r"(?s)(VERIFY_FAILED|peer certificate).*SSL_CERT_FILE"):
        install()
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    install()
    assert find_runtime() is not None


def test_install_keeps_existing_r_when_download_fails(mirror):
    before = get_runtime()
    (mirror.directory / "noarch" / mirror.pins[0].file_name).unlink()
    with pytest.raises(SetupError, match="Could not download r-core-1-0"):
        install(force=True)
    assert find_runtime() == before
    assert read_installed_versions() == PINNED


def test_install_rejects_and_refetches_corrupt_download(mirror):
    archive = mirror.directory / "noarch" / mirror.pins[1].file_name
    intact = archive.read_bytes()
    archive.write_bytes(intact[:-1] + bytes([intact[-1] ^ 1]))
    with pytest.raises(SetupError, match=r"r-second-1-0\.tar\.bz2 does not match its SHA-256"):
        get_runtime()
    assert not get_private_prefix().exists()
    archive.write_bytes(intact)
    get_runtime()
    assert read_installed_versions() == PINNED


def test_install_times_out_on_stalled_server(mirror, monkeypatch):
    monkeypatch.setattr(launcher, "DOWNLOAD_TIMEOUT", 0.5)
    mirror.stalled_file = mirror.pins[1].file_name
    with pytest.raises(SetupError, match="sent nothing for"):
        get_runtime()


def test_install_checks_disk_space_before_download(mirror):
    pins.write_pins([mirror.pins[0]._replace(size=10**15)], pins.PIN_FILE)
    with pytest.raises(SetupError, match=r"MB are free.*PYBRIDGE_IMPUTE_CACHE"):
        get_runtime()
    assert mirror.downloads == []


def test_install_reports_full_disk_and_deletes_files(mirror, monkeypatch):
    monkeypatch.setattr(launcher, "MIN_FREE_BYTES", float("inf"))
    (mirror.directory / "noarch" / mirror.pins[1].file_name).write_bytes(b"cut short")
    with pytest.raises(SetupError, match="too full to install R"):
        get_runtime()
    assert not any(path.is_dir() for path in get_private_prefix().parent.iterdir())


def test_install_rejects_unwritable_cache(mirror, monkeypatch):
    monkeypatch.setenv("PYBRIDGE_IMPUTE_CACHE", str(pins.PIN_FILE / "below-a-file"))
    with pytest.raises(SetupError, match="writable directory"):
        get_runtime()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_installer_exits_with_parent_and_resumes(mirror, how):
    mirror.stalled_file = mirror.pins[1].file_name
    with start_first_call() as parent:
        assert mirror.stalling.wait(60)
        parent.send_signal(how)
    # The lock is freed only by the installer's death, since its download is still stalled.
    with FileLock(launcher.get_lock_path(get_private_prefix()), timeout=20):
        assert find_runtime() is None
    mirror.stalled_file = None
    get_runtime()
    assert read_installed_versions() == PINNED


def test_install_reports_killed_installer(mirror):
    mirror.stalled_file = mirror.pins[1].file_name
    with start_first_call() as parent:
        assert mirror.stalling.wait(60)
        psutil.Process(parent.pid).children()[0].kill()
        assert "SetupError: The installer of R was stopped" in parent.stderr.read()


def test_install_replaces_incomplete_prefix_from_downloads(mirror):
    (get_private_prefix() / "share").mkdir(parents=True)
    (get_private_prefix() / "share" / "leftover").write_text("half written")
    shutil.copytree(mirror.directory / "noarch", get_private_prefix().with_suffix(".staging"))
    get_runtime()
    assert read_installed_versions() == PINNED
    assert mirror.downloads == []


def test_install_runs_once_for_concurrent_calls(mirror):
    mirror.stalled_file = mirror.pins[1].file_name
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(get_runtime)
        assert mirror.stalling.wait(60)
        with start_first_call() as second:
            line = second.stderr.readline()
            mirror.resume.set()
    assert "Waiting for another process" in line
    assert (first.result(), second.returncode) == (find_runtime(), os.EX_OK)
    assert sorted(mirror.downloads) == [pin.file_name for pin in mirror.pins]
    assert read_installed_versions() == PINNED
