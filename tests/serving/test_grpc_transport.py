"""The gRPC transport, through grpcio and, for what no client would send, through raw frames."""

import os
import random
import socket
import struct
import threading
import time

import grpc
import jitney
import numpy as np
import pytest
from serving.stress import Inflating, Summing
from support import ROOT, eventually, run
from tritonclient.grpc import service_pb2, service_pb2_grpc

MIB = 1 << 20
DATA, HEADERS, RESET, SETTINGS = 0, 1, 3, 4


@pytest.fixture
def start(loaded):
    models = {"sum": loaded(Summing()), "inflate": loaded(Inflating())}
    return lambda **options: jitney.Server(models, port=0, grpc_port=0, **options)


def stub_of(server, **options):
    settings = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    channel = grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", settings, **options)
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def call_of(array, model="sum", name="x", **fields):
    array = np.asarray(array, "i8")
    call = service_pb2.ModelInferRequest(
        model_name=model, raw_input_contents=[array.tobytes()], **fields
    )
    call.inputs.add(name=name, datatype="INT64", shape=array.shape)
    return call


def answer(reply):
    return np.frombuffer(reply.raw_output_contents[0], "i8").item()


def frame(kind, stream, payload=b"", flags=0):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def opening(method):
    fields = {":method": "POST", ":scheme": "http", ":authority": "localhost"}
    fields[":path"] = f"/inference.GRPCInferenceService/{method}"
    block = b"".join(
        bytes([0, len(key)]) + key.encode() + bytes([len(text)]) + text.encode()
        for key, text in fields.items()
    )
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0)
    return preface + frame(SETTINGS, 0, flags=1) + frame(HEADERS, 1, block, flags=4)


def raw_call(server, method, data):
    client = socket.create_connection(("127.0.0.1", server.grpc_port), timeout=30)
    client.sendall(opening(method))
    for at in range(0, len(data), 16384):
        client.sendall(frame(DATA, 1, data[at : at + 16384]))
    return client


def wait_for(kind, client):
    reader = client.makefile("rb")
    while (head := reader.read(9))[3] != kind:
        reader.read(int.from_bytes(head[:3]))


def has_room(server, size):
    return server.service.reserve().try_resize(size)


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_messages_count_as_they_arrive_and_not_as_announced(start, method):
    with start(max_queue_bytes=8 * MIB) as server:
        prefix = b"\0" + (7 * MIB).to_bytes(4)
        clients = [raw_call(server, method, prefix + b"x") for _ in range(5)]
        assert has_room(server, 12 * MIB)
        clients += [raw_call(server, method, prefix + bytes(MIB + MIB // 2)) for _ in range(4)]
        eventually(lambda: not has_room(server, 3 * MIB))
        with pytest.raises(grpc.RpcError, match="try again") as refused:
            stub_of(server).ModelInfer(call_of(np.ones(MIB // 2)))
        assert refused.value.code() == grpc.StatusCode.UNAVAILABLE
        assert answer(stub_of(server).ModelInfer(call_of([4]))) == 5
        for client in clients:
            client.close()
        eventually(lambda: has_room(server, 12 * MIB))


def test_a_stalled_upload_and_an_unread_reply_end(start):
    message = call_of(MIB, "inflate", "count").SerializeToString()
    with start(timeout=0.3, max_queue_bytes=8 * MIB) as server:
        for data in (b"\0\0\0\1\0x", b"\0" + len(message).to_bytes(4) + message):
            with raw_call(server, "ModelInfer", data) as client:
                wait_for(RESET, client)
                eventually(lambda: has_room(server, 12 * MIB))


def test_a_client_outlives_its_idle_connection(start):
    with start(timeout=0.1) as server:
        stub = stub_of(server)
        for pause in (0, 0.15, 0.2, 0.3, 0.45, 0.8):
            time.sleep(pause)
            assert answer(stub.ModelInfer(call_of([1]))) == 2


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_long_stream_of_mixed_sizes_keeps_its_order(start, compression):
    sizes = random.Random(0).choices([1, 40, 3000, 50_000], [90, 6, 3, 1], k=1500)
    with start() as server:
        stub = stub_of(server, compression=compression)
        calls = (call_of(np.full(size, i), id=str(i)) for i, size in enumerate(sizes))
        replies = [reply.infer_response for reply in stub.ModelStreamInfer(calls)]
        assert [(r.id, answer(r)) for r in replies] == [
            (str(i), size + i) for i, size in enumerate(sizes)
        ]
        assert answer(stub.ModelInfer(call_of(np.ones(MIB)))) == MIB + 1


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_a_message_over_the_limit_is_refused_after_the_earlier_replies(start, compression):
    with start(max_body_bytes=MIB) as server:
        stub, large = stub_of(server, compression=compression), call_of(np.ones(MIB))
        with pytest.raises(grpc.RpcError, match="--max-body-mb"):
            stub.ModelInfer(large)
        replies = stub.ModelStreamInfer(iter([call_of([1]), large, call_of([1])]))
        assert answer(next(replies).infer_response) == 2
        with pytest.raises(grpc.RpcError, match="--max-body-mb"):
            next(replies)


def test_unknown_calls_and_odd_names_get_their_reasons(start):
    with start() as server:
        stub = stub_of(server)
        with pytest.raises(grpc.RpcError, match="does not have the call TraceSetting") as refused:
            stub.TraceSetting(service_pb2.TraceSettingRequest())
        assert refused.value.code() == grpc.StatusCode.UNIMPLEMENTED
        with pytest.raises(grpc.RpcError) as refused:
            stub.ModelInfer(call_of([1], "é 100%/?"))
        assert "no model 'é 100%/?'" in refused.value.details()


def test_stopping_ends_watches_and_open_streams_with_a_reason(start):
    server, done = start(), threading.Event()

    def calls():
        yield call_of([1])
        done.wait(30)

    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        health = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        replies = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(calls())
        assert (next(health), answer(next(replies).infer_response)) == (b"\x08\x01", 2)
        server.service.drain()
        assert next(health) == b"\x08\x02"
        server.stop()
        for stream in (health, replies):
            with pytest.raises(grpc.RpcError, match="shutting down"):
                next(stream)
    done.set()


def test_mangled_connections_leave_the_server_whole(start):
    message, chance = call_of([1, 2]).SerializeToString(), random.Random(0)
    whole = opening("ModelStreamInfer") + frame(DATA, 1, b"\0" + len(message).to_bytes(4) + message)
    with start(max_queue_bytes=8 * MIB) as server:
        for _ in range(500):
            sent = bytearray(whole)
            sent[chance.randrange(len(sent))] = chance.randrange(256)
            with socket.create_connection(("127.0.0.1", server.grpc_port)) as client:
                client.sendall(sent)
        assert answer(stub_of(server).ModelInfer(call_of([1]))) == 2
        eventually(lambda: has_room(server, 12 * MIB))


@pytest.mark.full  # It needs libnghttp2-dev.
def test_the_declarations_match_nghttp2s_header():
    flags = ["-std=c++20", "-fsyntax-only", "-I", ROOT]
    run(os.environ.get("CXX") or "g++", *flags, ROOT / "tests/runtime/nghttp2_check.cpp")
