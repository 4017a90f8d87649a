"""Other servers' own clients, unmodified."""

import asyncio

import numpy as np
import pytest

from parts import GOLDEN
from parts.pictures import b64

pytestmark = pytest.mark.tools
PHOTO, MODEL = GOLDEN / "images/chelsea.png", "fixed_resize"
FILE = PHOTO.read_bytes()


@pytest.fixture
def triton(server):
    import tritonclient.http as module

    with module.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield module, client


def test_tritonclient_reads_health_and_metadata(triton):
    module, client = triton
    assert (
        client.is_server_live() and client.is_server_ready() and client.is_model_ready(MODEL, "1")
    )
    assert not client.is_model_ready("broken") and not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata(MODEL)["outputs"][1] == {
        "name": "probabilities",
        "datatype": "FP32",
        "shape": [5, -1, -1],
    }
    assert client.get_model_config("道路 1")["input"] == [
        {"name": "image", "data_type": "TYPE_STRING", "dims": [1]}
    ]
    assert MODEL in [model["name"] for model in client.get_model_repository_index()]
    with pytest.raises(module.InferenceServerException, match="no model"):
        client.get_model_metadata("absent")


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("model", [MODEL, "wide"])
def test_tritonclient_gets_the_mask_of_segment(server, triton, binary, compression, model):
    module, client = triton
    image = module.InferInput("image", [1], "BYTES")
    image.set_data_from_numpy(np.array([FILE if binary else b64(FILE)], object), binary_data=binary)
    result = client.infer(
        model,
        [image],
        outputs=None if binary else [module.InferRequestedOutput("mask", binary_data=False)],
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert np.array_equal(result.as_numpy("mask"), server.result(FILE, model))


def test_tritonclient_mixes_binary_and_json_outputs(server, triton):
    module, client = triton
    image = module.InferInput("image", [1], "BYTES").set_data_from_numpy(np.array([FILE], object))
    wanted = [
        module.InferRequestedOutput("mask", binary_data=False),
        module.InferRequestedOutput("probabilities"),
    ]
    result = client.infer(MODEL, [image], outputs=wanted, parameters={"flip": "horizontal"})
    for name in ("mask", "probabilities"):
        assert np.array_equal(
            result.as_numpy(name),
            server.result(FILE, MODEL, output=name, format="npy", flip="horizontal"),
        )


@pytest.mark.parametrize("binary", [True, False])
def test_kserve_client_gets_the_mask_of_segment(server, binary):
    from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

    image = InferInput("image", [1], "BYTES")
    image.set_data_from_numpy(np.array([FILE if binary else b64(FILE)], object), binary_data=binary)

    async def ask():
        async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
            assert await client.is_server_live(server.url) and await client.is_server_ready(
                server.url
            )
            assert await client.is_model_ready(server.url, MODEL)
            assert not await client.is_model_ready(server.url, "broken")
            request = InferRequest(MODEL, [image], parameters={"binary_data_output": binary})
            return await client.infer(server.url, request, MODEL)

    assert np.array_equal(asyncio.run(ask()).outputs[0].as_numpy(), server.result(FILE, MODEL))


@pytest.mark.parametrize("image", [PHOTO, FILE], ids=["path", "bytes"])
@pytest.mark.parametrize(
    "options", [{}, {"subtask": "semantic", "threshold": 0.9, "mask_threshold": 0.5}]
)
def test_huggingface_client_gets_the_mask_of_segment(server, image, options):
    from huggingface_hub import InferenceClient

    segments = InferenceClient(f"{server.url}/hf/{MODEL}", token="unused").image_segmentation(
        image, **options
    )
    mask = server.result(FILE, MODEL)
    assert [int(segment.label) for segment in segments] == np.unique(mask).tolist()
    for segment in segments:
        assert np.array_equal(segment.mask, 255 * (mask == int(segment.label)))
