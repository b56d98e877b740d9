"""The hub's refusals and downloads, against a server on loopback that speaks its protocol."""

import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from clusterq_ptq.spec.data.named import named_datasets
from support.cluster import clusterq, clusterq_json
from support.plans import headers_only_model

COMMIT = "c" * 40
GOOD_TOKEN = "hf_" + "good" * 9
NEWS = named_datasets()["cnn_dailymail"]
CONFIGS = [{"config_name": name, "data_files": f"{name}-*.jsonl"} for name in ("en", "de")]
CARD = f"---\n{json.dumps({'configs': CONFIGS})}\n---\n".encode()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        match = re.match(r"/(api/)?(?:models/|datasets/)?([^/]+/[^/?]+)(?:/resolve/\w+/([^?]+))?", self.path)
        is_api, repo, name = match.groups()
        files, token = self.server.repos.get(repo), self.headers.get("Authorization", "")
        if files is None:
            return self.answer(401, **{"X-Error-Code": "RepoNotFound"})
        if is_api and self.path.endswith("/auth-check") and GOOD_TOKEN not in token:
            return self.answer(403 if token else 401, **{"X-Error-Code": "GatedRepo"})
        if is_api and "/tree/" in self.path:
            entries = [
                {"type": "file", "path": key, "size": len(body), "oid": COMMIT} for key, body in files.items()
            ]
            return self.answer(200, json.dumps(entries).encode())
        if is_api:
            siblings = [{"rfilename": key, "size": len(body)} for key, body in files.items()]
            info = {"id": repo, "sha": COMMIT, "gated": "gated" in repo and "manual", "siblings": siblings}
            if "README.md" in files:
                info["cardData"] = json.loads(files["README.md"].split(b"---")[1])
            return self.answer(200, json.dumps(info).encode())
        if "gated" in repo and GOOD_TOKEN not in token:
            return self.answer(403 if token else 401, **{"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.answer(404, **{"X-Error-Code": "EntryNotFound"})
        self.server.fetched.add(name)
        body, headers = (
            files[name],
            {"ETag": hashlib.sha256(files[name]).hexdigest(), "X-Repo-Commit": COMMIT},
        )
        if span := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, body[int(span[1]) : int(span[2]) + 1], **headers)
        return self.answer(200, body, **headers)

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    model = {path.name: path.read_bytes() for path in headers_only_model(tmp_path / "source").iterdir()}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = set()
        server.repos = {
            "org/open": model | {"onnx/model.onnx": b"large", "pytorch_model.bin": b"large"},
            "org/gated": model,
            "org/texts": {"en/train.jsonl": b'{"text": "a"}', "de/train.jsonl": b'{"text": "b"}'},
            "org/languages": {"README.md": CARD, "en-1.jsonl": b"{}", "de-1.jsonl": b"{}"},
            "org/gated-texts": {},
            NEWS["repo"]: dict.fromkeys([*NEWS["files"], "1.0.0/train.parquet"], b"rows"),
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN_PATH"):
            monkeypatch.delenv(name, raising=False)
        yield server
        server.shutdown()


def check(*flags, **options):
    return clusterq("submit", "--dry-run", *flags, **options).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=org/absent"], "org/absent is neither a path here nor on the hub"),
        (["--model=org/gated"], "gated, and you have no token"),
        (["--model=org/gated", "--env=HF_TOKEN=hf_" + "bad0" * 9], "your token has no access"),
        (["--model=org/texts"], "lacks config.json"),
        (["--model=org/open", "--dataset=org/absent"], "org/absent is neither"),
        (["--model=org/open", "--dataset=org/gated-texts"], "datasets/org/gated-texts is gated"),
        (["--model=org/open", "--dataset=org/gated-texts", "--env=HF_TOKEN=hf_" + "bad0" * 9], "no access"),
        (["--model=org/open", "--eval-dataset=org/languages"], "Give --eval-dataset-config one of en, de."),
        (
            ["--model=org/open", "--dataset=org/languages", "--dataset-config=de", "--dataset-split=dev"],
            "has no split dev",
        ),
        (["--model=org/open", "--offline"], "clusterq fetch org/open"),
    ],
)
def test_refusals(hub, flags, message):
    assert message in check(*flags, status=2)


def test_a_gated_model_passes_with_a_token_and_only_headers_are_read(hub, tmp_path):
    assert "error" not in check("--model=org/gated", env={"HF_TOKEN": GOOD_TOKEN})
    assert not list(tmp_path.glob("hf/**/*.safetensors"))


def test_fetch_takes_what_the_job_needs_and_then_it_passes_offline(hub, tmp_path):
    hub.repos["org/open"] |= {"consolidated.safetensors": b"the same weights again"}
    fetched = clusterq_json("fetch", "org/open", "--cache=shared")
    assert hub.fetched == {"config.json", "model.safetensors", "tokenizer.json", *NEWS["files"]}
    assert fetched["model"].startswith(f"{tmp_path}/shared/hub/")
    clusterq("fetch", "--dataset=org/languages", "--dataset-config=de", "--cache=shared")
    assert {"de-1.jsonl", "en-1.jsonl"} & hub.fetched == {"de-1.jsonl"}
    hub.repos.clear()
    offline = ("--model=org/open", "--cache=shared", "--offline")
    assert "error" not in check(*offline, "--dataset=cnn_dailymail")
    languages = ("submit", "--dry-run", *offline, "--dataset=org/languages")
    assert f"--pin=datasets/org/languages@{COMMIT}" in clusterq(*languages, "--dataset-config=de").stdout
    assert (
        "org/languages --dataset-config en`" in clusterq(*languages, "--dataset-config=en", status=2).stderr
    )
    assert "neither a path" in clusterq("fetch", "org/open", status=2).stderr


def test_an_instruction_tuned_model_needs_the_chats_and_not_the_news(hub):
    chats = named_datasets()["ultrachat"]
    hub.repos["org/tuned"] = hub.repos["org/open"] | {"chat_template.jinja": b"{{ messages }}"}
    hub.repos[chats["repo"]] = dict.fromkeys(chats["files"], b"rows")
    clusterq("fetch", "org/tuned", "--dataset=builtin")
    assert "clusterq fetch --dataset ultrachat" in check("--model=org/tuned", "--offline", status=2)
    clusterq("fetch", "org/tuned")
    assert {*chats["files"], *NEWS["files"]} & hub.fetched == set(chats["files"])
    assert "error" not in check("--model=org/tuned", "--offline")
    judged_on_news = check("--model=org/tuned", "--offline", "--eval-dataset=cnn_dailymail", status=2)
    assert "clusterq fetch --dataset cnn_dailymail" in judged_on_news


@pytest.mark.torch
def test_the_payload_finds_offline_what_fetch_downloaded(hub):
    hub.repos["org/texts"] |= {".gitattributes": b"*", "picture.png": b"large"}
    clusterq("fetch", "org/open", "--dataset=org/texts")
    read = """
from clusterq_ptq.data.samples import draw_rows
from clusterq_ptq.spec.options import parse_options
from clusterq_ptq.sources.locate import locate
options = parse_options(["--model=org/open", "--dataset=org/texts", "--calib-size=2", "--export-dir=out"])
locate(options)
draw_rows(options)
"""
    job = subprocess.run(
        [sys.executable, "-c", read], env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True
    )
    assert job.returncode == 0, job.stderr


def test_a_hub_model_is_judged_as_a_folder_is_online_and_from_the_cache(hub):
    hub.repos["org/tuned"] = hub.repos["org/open"] | {"adapter_config.json": b'{"peft_type": "LORA"}'}
    assert "LoRA adapter beside its weights" in check("--model=org/tuned", status=2)
    clusterq("fetch", "org/tuned")
    assert "LoRA adapter beside its weights" in check("--model=org/tuned", "--offline", status=2)


def test_fetch_names_a_gate(hub):
    assert "gated, and you have no token" in clusterq("fetch", "org/gated", status=2).stderr


def test_a_hub_that_never_answers_is_a_warning(hub):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        said = check(
            "--model=org/open", env={"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}, timeout=60
        )
    assert "warning: The hub" in said


def test_the_commit_stays_pinned_once_the_cluster_has_sized_the_job(hub, sandbox):
    plan = clusterq_json("submit", "--dry-run", "--model=org/open", "--dataset=builtin")["plan"]
    assert plan["quantize"].get("revision") == COMMIT
