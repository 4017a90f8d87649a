"""A peer, run by its own Python: python peer_server.py fastdeploy|paddlex FOLDER THREADS PORT."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import uvicorn
import yaml

peer, folder, threads, port = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])


def fastdeploy_app():
    import fastdeploy as fd
    from fastdeploy.serving.server import SimpleServer

    option = fd.RuntimeOption()
    option.use_ort_backend()
    option.set_cpu_thread_num(threads)
    files = (str(folder / name) for name in ("model.pdmodel", "model.pdiparams", "deploy.yaml"))
    model = fd.vision.segmentation.PaddleSegModel(*files, runtime_option=option)
    app = SimpleServer()
    app.register(
        task_name="fd/model", model_handler=fd.serving.handler.VisionModelHandler, predictor=model
    )
    return app


def paddlex_app(copy: Path):
    os.environ.update(
        PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK="True", PADDLE_PDX_CPU_NUM_THREADS=str(threads)
    )
    from paddlex import create_pipeline
    from paddlex.inference.serving.basic_serving import create_pipeline_app

    for ending in ("pdmodel", "pdiparams"):
        shutil.copy(folder / f"model.{ending}", copy / f"inference.{ending}")
    deploy = yaml.safe_load((folder / "deploy.yaml").read_text())
    deploy["Deploy"]["transforms"][0]["keep_ratio"] = (
        False  # PaddleSeg's default, for the same tensor
    )
    name = {"model_name": "PP-LiteSeg-T"}  # any name of this task that PaddleX knows
    (copy / "inference.yml").write_text(yaml.safe_dump({**deploy, "Global": name}))
    module = {
        "module_name": "semantic_segmentation",
        "model_dir": str(copy),
        "target_size": None,
        **name,
    }
    config = {
        "pipeline_name": "semantic_segmentation",
        "SubModules": {"SemanticSegmentation": module},
    }
    return create_pipeline_app(create_pipeline(config=config, device="cpu"), config)


with tempfile.TemporaryDirectory() as scratch:
    app = fastdeploy_app() if peer == "fastdeploy" else paddlex_app(Path(scratch))
uvicorn.run(app, port=port, log_level="warning")
