"""`fastmm export`: a run's model as one checkpoint, or as GGUF."""

import argparse
from pathlib import Path

from fastmm.cli.flags import add_flag
from fastmm.cli.inputs import resolve_model

SUMMARY = "Merge a run's adapter into its model, for transformers and vLLM, or as GGUF for llama.cpp and Ollama."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run's folder, a checkpoint or an adapter")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument("--format", choices=("merged", "gguf"), help="the default is merged")
    parser.add_argument(
        "--quantization", nargs="+", metavar="METHOD", help="of GGUF: q8_0 (the default), f16, q4_k_m, ..."
    )
    for bits in (4, 8):
        purpose = f"for an adapter that has no record, and was trained over {bits}-bit weights"
        add_flag(parser, f"load_in_{bits}bit", action="store_true", help=purpose)
    add_flag(parser, "trust_remote_code", action="store_true")


def run(source: str, out: Path, format: str = "merged", quantization: list[str] | None = None, **loading: bool) -> int:
    from fastmm import FastModel
    from fastmm.export import destination, gguf
    from fastmm.models.loading.precision import stored_precision
    from fastmm.models.loading.source import Location, ModelSource

    if not Path(source).expanduser().is_dir():
        raise FileNotFoundError(f"{source} is not a folder. Give the output_dir of a run.")
    if quantization and format != "gguf":
        raise ValueError(
            "--quantization is for --format gguf. A merged model is in 16 bits, and is quantised on loading."
        )
    if Path(source).expanduser().resolve().is_relative_to(out.expanduser().resolve()):
        raise ValueError(f"{out} holds the run itself. Export into another folder.")
    name = resolve_model(source)
    checkpoint = ModelSource.find(Location(name, {}), loading.get("trust_remote_code", False))
    destination.require_no_other_model(out, checkpoint.config)
    if format != "gguf":
        destination.require_no_adapter(out, destination.files_in(out))
    methods = gguf.method_names(quantization or "q8_0")
    programs = gguf.prepare(checkpoint, methods, None) if format == "gguf" else None

    model, processor = FastModel.from_pretrained(name, **stored_precision(name, loading))
    if programs is None:
        model.save_pretrained_merged(out, processor)
        print(f"The merged model is in {out}")
    else:
        gguf.write_gguf(model, processor, out, methods, programs)
        print(f"The GGUF files are in {out}. For Ollama, run `ollama create NAME` in that folder.")
    return 0
