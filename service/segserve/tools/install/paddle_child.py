"""What is done with Paddle itself. This script runs in Paddle's Python, which may lack segserve.

translate PROGRAM PREFIX    write a .pdmodel in Paddle 3's format
predict PROGRAM INPUT...    for each .npy input that runs, write its result beside it as .npz
"""

import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

_UNCHANGING = ("scale", "cast", "assign")


def _load(paddle: Any, program: Path) -> tuple[Any, Any, list[str], list[Any]]:
    executor = paddle.static.Executor(paddle.CPUPlace())
    graph, inputs, outputs = paddle.static.load_inference_model(
        str(program.with_suffix("")), executor
    )
    return executor, graph, inputs, outputs


def translate(paddle: Any, program: Path, prefix: str) -> None:
    converter = import_module("paddle2onnx")
    with paddle.pir_utils.OldIrGuard():
        graph = _load(paddle, program)[1]
    translated = paddle.pir.translate_to_pir(graph.desc)
    converter.load_parameter(translated)
    converter.save_program(translated, prefix)


def _wanted_of_json(graph: Any) -> dict[str, Any]:
    """The first output, and what the argmax behind it reads, if there is one."""
    block = graph.global_block()
    fetches = [op for op in block.ops if op.name() == "pd_op.fetch"]
    wanted = {"output": fetches[0].operand_source(0)}
    for fetch in fetches:  # The executor confuses the program's own fetches with ours.
        block.remove_op(fetch)
    op = wanted["output"].get_defining_op()
    while op.name().partition(".")[2].rstrip("_") in _UNCHANGING:
        op = op.operand_source(0).get_defining_op()
    return wanted | ({"scores": op.operand_source(0)} if op.name() == "pd_op.argmax" else {})


def _wanted_of_pdmodel(graph: Any, output: str) -> dict[str, Any]:
    """The first output, and what the argmax behind it reads, if there is one."""
    wanted, name = {"output": output}, output
    for op in reversed(graph.global_block().ops):
        if name in op.output_arg_names:
            if op.type == "arg_max":
                wanted["scores"] = op.input("X")[0]
            if op.type not in _UNCHANGING:
                break
            name = op.input("X")[0]
    return wanted


def predict(paddle: Any, program: Path, *files: str) -> None:
    numpy = import_module("numpy")
    old = program.suffix == ".pdmodel"
    paddle.enable_static()
    switchable = hasattr(getattr(paddle, "pir_utils", None), "OldIrGuard")
    with paddle.pir_utils.OldIrGuard() if old and switchable else nullcontext():
        executor, graph, inputs, outputs = _load(paddle, program)
        wanted = _wanted_of_pdmodel(graph, outputs[0].name) if old else _wanted_of_json(graph)
        for file in map(Path, files):
            try:
                results = executor.run(graph, {inputs[0]: numpy.load(file)}, list(wanted.values()))
            except Exception as error:  # The network may not take this size.
                print(f"Error: {error}", flush=True)
            else:
                named = {name: results[place] for place, name in enumerate(wanted)}
                numpy.savez(file.with_suffix(".npz"), **named)


if __name__ == "__main__":
    command = {"translate": translate, "predict": predict}[sys.argv[1]]
    command(import_module("paddle"), Path(sys.argv[2]), *sys.argv[3:])  # type: ignore[operator]
