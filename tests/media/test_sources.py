"""Downloads, from a server of the test's own."""

import http.server
import threading

import pytest

import fastmm
from fastmm import RowError
from fastmm.media.audio import load_audio
from fastmm.media.images import load_image
from fastmm.patches.online.logs import gather_with_media_named
from support import oracle
from support.data import picture, user
from support.media import tone, write_audio

SIGNED = "?X-Amz-Signature=MADEUP&a=b"


@pytest.fixture
def link(tmp_path):
    """Serves `tmp_path`. A path that begins with /cut gets half of its file."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(tmp_path / path.partition("?")[0].rpartition("/")[2])

        def copyfile(self, source, target):
            body = source.read()
            target.write(body[: len(body) // 2] if self.path.startswith("/cut") else body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_that_breaks_off_is_an_error(link, tmp_path):
    write_audio(tmp_path / "a.wav", tone(4))
    assert load_audio(f"{link}/a.wav", 16_000, 30).seconds == 4
    with pytest.raises(RowError, match=r"a.wav cannot be read \(the download broke off"):
        load_audio(f"{link}/cut/a.wav", 16_000, 30)


@pytest.mark.parametrize("name", ["gone.png", "cut/a.png", "a b.png"])
def test_an_error_leaves_out_a_links_signature(link, tmp_path, name):
    picture(0).save(tmp_path / "a.png")
    with pytest.raises(RowError, match=name) as refusal:
        load_image(f"{link}/{name}{SIGNED}")
    assert "MADEUP" not in f"{refusal.value} {refusal.value.__cause__}"


def test_pages_and_logs_leave_out_a_links_signature(link, tmp_path, checkpoint):
    picture(0).save(tmp_path / "a.png")
    conversation = [user({"type": "image", "image": f"{link}/a.png{SIGNED}"}, "?")]
    rows = [{"prompt": conversation, "answer": 1}]
    result = fastmm.evaluate(*oracle.load_plain(checkpoint("llava")), rows, fastmm.rewards.number(), max_new_tokens=1)
    for name in ("eval.html", "eval.jsonl"):
        result.save(tmp_path / name)
    logged = str(gather_with_media_named(lambda entries: entries, [conversation]))
    for text in (logged, (tmp_path / "eval.html").read_text(), (tmp_path / "eval.jsonl").read_text()):
        assert "a.png" in text and "MADEUP" not in text
