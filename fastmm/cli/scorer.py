"""`fastmm scorer`: serve the Whisper reward over HTTP."""

import argparse
from contextlib import suppress

SUMMARY = "Serve Whisper's intelligibility reward to fastmm.speech.HttpScorer."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="NAME", help="a Whisper checkpoint")
    parser.add_argument("--language", help="for requests that name none")
    parser.add_argument("--device", help="such as cpu or cuda:1")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one")


def run(host: str, port: int, **whisper_options: str) -> int:
    from fastmm.speech import Intelligibility
    from fastmm.speech.server import make_server

    reward = Intelligibility(**whisper_options)
    with make_server(reward, host, port) as server, suppress(KeyboardInterrupt):
        print(f"Scoring at http://{host}:{server.server_port}/score", flush=True)
        server.serve_forever()
    return 0
