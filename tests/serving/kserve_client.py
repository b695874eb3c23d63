"""Asks with KServe's clients. Their messages clash with tritonclient's, so this runs by itself."""

import asyncio
import json
import sys

import kserve
import numpy as np


async def ask(url, grpc_address, rows):
    def call():
        tensor = kserve.InferInput("input", list(rows.shape), "FP32")
        tensor.set_data_from_numpy(rows, binary_data=False)
        return kserve.InferRequest("mlp", [tensor])

    rest = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
    remote = kserve.InferenceGRPCClient(grpc_address)
    assert await rest.is_server_ready(url)
    assert await rest.is_model_ready(url, "mlp")
    replies = [await rest.infer(url, call(), "mlp"), await remote.infer(call())]
    await rest.close()
    await remote.close()
    return [reply.outputs[0].as_numpy().tolist() for reply in replies]


print(json.dumps(asyncio.run(ask(*sys.argv[1:3], np.array(json.loads(sys.argv[3]), "f")))))
