"""Against moto's S3 server on loopback."""

import http.client
import os
import threading
import uuid
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from mpcore import dist_checkpointing as dc
from mpcore.dist_checkpointing import stores
from mpcore.dist_checkpointing.object_store import ObjectStore
from tests.dist_checkpointing.helpers import FORMATS, failure_of, restore_step, resume, save_steps, step_state


@pytest.fixture(scope="module")
def server():
    moto, state = DomainDispatcherApplication(create_backend_app), SimpleNamespace(fails=None)

    def application(request, respond):
        if state.fails and (status := state.fails(request["REQUEST_METHOD"], request["PATH_INFO"])):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond(status, [("Content-Length", "0")])
            return []
        return moto(request, respond)

    listener = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    state.port = listener.server_port
    yield state
    listener.shutdown()


def pointed_at(port):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    ours = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    return mock.patch.dict(os.environ, kept | ours, clear=True)


def call_at(port, function, *args, **kwargs):
    with pointed_at(port):
        return function(*args, **kwargs)


@pytest.fixture
def url(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stores, "RETRY_DELAYS_S", (0,))
    server.fails, bucket = None, uuid.uuid4().hex
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("PUT", f"/{bucket}")
    assert connection.getresponse().status == 200
    connection.close()
    with pointed_at(server.port):
        yield f"s3://{bucket}/my run é"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", FORMATS)
def test_save_resume_and_retention(ranks, server, url, format):
    assert dc.CheckpointSeries(url).check_destination(step_state(0)) == 512 * 256 * 4
    ranks(2, call_at, server.port, save_steps, url, [1, 2, 3], keep=2, format=format)
    assert sorted(stores.open_store(url).entries()) == ["step_00000002", "step_00000003"]
    assert dc.find_latest(url) == f"{url}/step_00000003"
    assert resume(url) == 3


@pytest.mark.parametrize("content", [None, b"", b"short"])
def test_damage_is_set_aside(url, content):
    save_steps(url, [1, 2])
    newest = stores.open_store(f"{url}/step_00000002")
    newest.delete(["w/c.0.0"]) if content is None else newest.write("w/c.0.0", [content])
    assert resume(url) == 1
    assert sorted(stores.open_store(url).entries()) == ["step_00000001", "step_00000002.damaged"]


def test_overwrite(url):
    dc.save({"a": torch.ones(1)}, url)
    dc.save({"b #1": torch.ones(2)}, url, overwrite=True)
    assert {key: tensor.tolist() for key, tensor in dc.load_plain_tensors(url).items()} == {"b #1": [1, 1]}


def test_failed_requests_are_retried(server, url):
    failed = []

    def four_times_each(method, path):  # more than the client retries by itself
        if path.endswith("c.0.0") and method != "HEAD" and failed.count(method) < 4:
            failed.append(method)
            return "503 Slow Down"
        return None

    server.fails = four_times_each
    save_steps(url, [1])
    assert resume(url) == 1
    assert failed == ["PUT"] * 4 + ["GET"] * 4


@pytest.mark.parametrize("status", ["500 Internal Server Error", "403 Forbidden"])
def test_lasting_failures_stop_and_lose_nothing(server, url, status):
    save_steps(url, [1, 2])
    server.fails = lambda method, path: path.endswith("c.0.0") and status
    for error in (failure_of(resume, url), failure_of(save_steps, url, [3], keep=1)):
        assert "w/c.0.0" in str(error)
        assert not isinstance(error, dc.DamagedCheckpointError)
    server.fails = None
    assert sorted(stores.open_store(url).entries()) == ["step_00000001", "step_00000002"]
    assert resume(url) == 2


def test_a_missing_bucket_is_an_error(url):
    with pytest.raises(dc.CheckpointError, match="s3://absent/run"):
        resume("s3://absent/run")


@pytest.mark.parametrize("format", FORMATS)
def test_an_overwrite_that_stops_within_a_move_heals(url, format):
    dc.save(step_state(1) | {"old": torch.ones(1)}, url, format)
    delete = ObjectStore._delete

    def failing(store, names):  # the old checkpoint has been copied away, and has lost only its manifest
        if store.root == url and names != ["manifest.json"]:
            raise PermissionError("denied")
        delete(store, names)

    with mock.patch.object(ObjectStore, "_delete", failing):
        failure_of(dc.save, step_state(2), url, format, overwrite=True)
    assert restore_step(url) == 2
    dc.save(step_state(3), url, format, overwrite=True)
    assert restore_step(url) == 3
    assert stores.open_store(url.rpartition("/")[0]).entries() == ["my run é"]


def test_a_whole_bucket_leads_to_no_other_bucket(server, url):
    bucket, asked = url.rpartition("/")[0], set()
    server.fails = lambda method, path: asked.add(path.split("/")[1])
    dc.save(step_state(1), bucket)
    assert "whole bucket" in str(failure_of(dc.save, step_state(2), bucket, overwrite=True))
    assert (restore_step(bucket), asked) == (1, {bucket.removeprefix("s3://")})
