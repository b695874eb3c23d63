"""The processes of users' Python: what a crash or a hang costs, and how they end."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from serving.python_models import X_TO_Y, ask, is_running, put_python
from serving.repositories import index, served, settle
from support import body_of, eventually, request, serving

CRASH, HANG, NO_MEMORY, EXIT, SLOW, CHILD = range(1, 7)
FRAGILE = f"""
def initialize(self, args):
    self.folder = os.path.dirname(args["model_repository"])
    if os.path.exists(self.folder + "/.broken"):
        raise RuntimeError("broken for now")

def is_ready(self):
    return not os.path.exists(self.folder + "/.unready")

def execute(self, requests):
    import ctypes, re, subprocess
    order, process = read(requests[0])[0], os.getpid()
    open(self.folder + "/.began", "w").close()
    import signal
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # AddressSanitizer would catch it.
    if order == {CRASH}: ctypes.string_at(0)
    if order == {HANG}: re.match("(a+)+b", "a" * 99)  # It keeps the GIL.
    if order == {NO_MEMORY}: np.empty(1 << 60, "u1")
    if order == {EXIT}: sys.exit(4)
    if order == {SLOW}: time.sleep(0.8)
    if order == {CHILD}: process = subprocess.Popen(["sleep", "100"]).pid
    return [reply(y=[process])]

def finalize(self):
    open(self.folder + "/.finalized", "w").close()
"""


def process_of(server, order=0):
    return ask(server, "m", x=[order])["y"][0]


@pytest.mark.parametrize(
    ("order", "status", "message"),
    [
        (CRASH, 500, "killed by signal 11"),
        (HANG, 504, "did not finish within 1.5 s"),
        (NO_MEMORY, 500, "ran out of memory"),
        (EXIT, 500, "exited with status 4"),
    ],
)
def test_a_process_that_fails_takes_only_its_request_with_it(order, status, message, tmp_path):
    put_python(tmp_path / "m", FRAGILE)
    with (
        served(tmp_path, allow_native_code=True, run_timeout=1.5) as (_, server),
        ThreadPoolExecutor(4) as pool,
    ):
        first = process_of(server)
        (tmp_path / ".began").unlink()
        fatal = pool.submit(ask, server, "m", x=[order])
        eventually((tmp_path / ".began").exists)
        later = set(pool.map(lambda _: process_of(server), range(3)))
        assert fatal.result()[0] == status
        assert message in fatal.result()[1]
        assert len(later - {first}) == 1
        assert not is_running(first)


@pytest.mark.full
def test_readiness_follows_the_processes(tmp_path):
    def is_ready():
        return request(server, "/v2/models/m/ready")[0] == 200

    put_python(tmp_path / "m", FRAGILE)
    with served(tmp_path, allow_native_code=True) as (_, server):
        (tmp_path / ".broken").touch()
        assert ask(server, "m", x=[CRASH])[0] == 500
        assert ask(server, "m", x=[0])[0] == 503
        assert not is_ready()
        (tmp_path / ".broken").unlink()
        eventually(is_ready)
        (tmp_path / ".unready").touch()
        eventually(lambda: not is_ready())


def test_instances_run_side_by_side_and_survive_a_client_that_leaves(tmp_path):
    put_python(tmp_path / "m", FRAGILE, X_TO_Y + "instance_group { count: 2 }")
    with served(tmp_path, allow_native_code=True) as (repository, server):
        first, body = process_of(server), body_of(x=np.array([SLOW], "f"))
        (tmp_path / ".began").unlink()
        left = repository.service.handle(
            "POST", "/v2/models/m/infer", {}, json.dumps(body).encode()
        )
        eventually((tmp_path / ".began").exists)
        left.cancel()
        assert process_of(server, SLOW) != first
        assert is_running(first)


def test_reloading_finalizes_the_old_process_and_a_bad_edit_changes_nothing(tmp_path):
    put_python(tmp_path / "m", FRAGILE)
    with served(tmp_path, allow_native_code=True, start_timeout=3) as (repository, server):
        old, child = process_of(server), process_of(server, CHILD)
        put_python(tmp_path / "m", "def (")
        settle(repository)
        assert "SyntaxError" in index(server)["m", "1"]
        assert process_of(server) == old
        put_python(tmp_path / "m", FRAGILE)
        settle(repository)
        new = process_of(server)
        eventually(lambda: not is_running(old) and not is_running(child))
        assert (tmp_path / ".finalized").exists()
    assert not is_running(new)


def test_loading_has_a_time_limit(tmp_path):
    put_python(tmp_path / "m", "time.sleep(100)")
    options = {"allow_native_code": True, "allow_control": True, "start_timeout": 0.3}
    with served(tmp_path, **options) as (_, server):
        assert "did not finish loading within 0.3 s" in index(server)["m", None]


def test_stopping_ends_a_call_that_hangs(tmp_path):
    put_python(tmp_path / "m", FRAGILE)
    with ThreadPoolExecutor(1) as pool:
        with served(tmp_path, allow_native_code=True, shutdown_timeout=0.2) as (_, server):
            hung = pool.submit(ask, server, "m", x=[HANG])
            eventually((tmp_path / ".began").exists)
        assert hung.result() == (503, "the server is shutting down; send the request elsewhere")


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGTERM, marks=pytest.mark.full), signal.SIGKILL]
)
def test_no_process_outlives_the_server(number, tmp_path):
    put_python(tmp_path / "m", FRAGILE)
    with (
        serving(tmp_path, "--allow-native-code") as (process, address),
        ThreadPoolExecutor(1) as pool,
    ):
        port = int(address.rpartition(":")[2])
        worker = process_of(port)
        held = pool.submit(process_of, port, SLOW if number == signal.SIGTERM else HANG)
        time.sleep(0.3)
        process.send_signal(number)
        process.wait(30)
        eventually(lambda: not is_running(worker))
        if number == signal.SIGTERM:
            assert held.result() == worker
            assert (tmp_path / ".finalized").exists()
