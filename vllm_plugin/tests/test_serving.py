"""`vllm serve` gives `sagpt generate`'s tokens. `make test-vllm` runs this."""

import contextlib
import json
import os
import re
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from byte_tokenizer import VOCAB_SIZE, write_byte_tokenizer
from launching import free_port, wait_until

from megatron_ext import cli
from megatron_ext.models import build_model, save_model
from megatron_ext.objectives.prefix import PrefixLM

VLLM = Path(__file__).parents[2] / ".tools/vllm/bin"
LLAMA = {"position_embedding_type": "rope", "normalization": "RMSNorm", "swiglu": True}
LLAMA |= {"add_bias_linear": False, "num_query_groups": 1}
SHARED = "Return a new list of all the items, in order. "  # more than a page of the cache
PROMPTS = ["d", "import os, sys", "one, two, six" * 2, SHARED + "A key", SHARED + "The flag"]
NEW_TOKENS = 24
ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
SMALL = """--dtype float32 --enforce-eager --block-size 32 --gpu-memory-utilization 0.2
    --compilation-config {"custom_ops":["none"]} --kernel-config {"enable_jit_warmup":false}"""


def exported(folder, objective, capfd, **shape):
    """Export a random model, and return the tokens that `sagpt generate` writes with it."""
    sizes = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "seq_length": 96}
    sizes |= {"vocab_size": VOCAB_SIZE, "untie_embeddings_and_output_weights": True}
    model = build_model("tiny", device="cpu", seed=0, init_method_std=0.2, **sizes | shape)
    model.objective = objective
    with torch.no_grad():
        model.output_layer.weight[256:] = 0  # no end token, so that the answers fill the cache
    save_model(model, folder / "model", tokenizer=write_byte_tokenizer(folder / "text"))
    assert cli.main(["export", str(folder / "model"), "--output", str(folder / "export")]) == 0
    capfd.readouterr()
    asked = [f"--max-new-tokens={NEW_TOKENS}", *(f"--prompt={each}" for each in PROMPTS)]
    assert cli.main(["generate", str(folder / "model"), "--json", *asked]) == 0
    return [each["token_ids"] for each in json.loads(capfd.readouterr().out)["samples"]]


class Server:
    def __init__(self, port):
        self._address = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path, **body):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(self._address + path, data or None, headers)
        try:
            return self._opener.open(request, timeout=600).read().decode()
        except urllib.error.HTTPError as error:
            return f"{error.code} {error.read().decode()}"

    def is_up(self):
        with contextlib.suppress(OSError):
            return self.ask("/health") == ""

    def complete(self, prompt, **options):
        options = {"max_tokens": NEW_TOKENS, "temperature": 0, "return_token_ids": True} | options
        return self.ask("/v1/completions", prompt=prompt, **options)

    def tokens(self):
        with ThreadPoolExecutor(len(PROMPTS)) as threads:
            answers = list(threads.map(self.complete, PROMPTS))
        return [json.loads(each)["choices"][0]["token_ids"] for each in answers]

    def count(self, name):
        return float(re.search(rf"^vllm:{name}_total\S* (\S+)", self.ask("/metrics"), re.M)[1])


@contextlib.contextmanager
def serving(folder, pages=64):
    info = folder / "plugins/without_gpu-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: without-gpu\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu = without_gpu:register\n")
    paths = os.pathsep.join(map(str, [info.parent, Path(__file__).parent]))
    environment = os.environ | ON_A_CPU | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    environment |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    port, log = free_port(), folder / "server.log"
    command = [VLLM / "vllm", "serve", folder / "export", "--host=127.0.0.1", f"--port={port}"]
    command += [*SMALL.split(), f"--kv-cache-memory-bytes={2**26}"]
    command.append(f"--num-gpu-blocks-override={pages}")
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        server = Server(port)
        wait_until(lambda: process.poll() is not None or server.is_up(), seconds=900, pause=1)
        assert process.poll() is None, log.read_text()[-3000:]
        yield server
    finally:
        process.terminate()
        process.wait(120)


def test_a_prefix_model_gives_our_tokens_and_refuses_what_would_leak(tmp_path, capfd):
    expected = exported(tmp_path, PrefixLM(), capfd, **LLAMA)
    with serving(tmp_path) as server:
        assert server.tokens() == server.tokens() == expected  # a prefix cache would now hit
        for options, name in [
            ({"prompt_logprobs": 1}, "prompt_logprobs"),
            ({"echo": True, "logprobs": 1}, "prompt_logprobs"),
            ({"use_beam_search": True, "n": 2}, "beam search"),
        ]:
            answer = server.complete("the", **options)
            assert answer.startswith("400") and f"does not support {name}" in answer


@pytest.mark.parametrize(("prefix", "shape"), [("uniform", LLAMA), (20, {})], ids=["llama", "gpt2"])
def test_a_preempted_request_goes_on_with_our_tokens(tmp_path, capfd, prefix, shape):
    expected = exported(tmp_path, PrefixLM(prefix), capfd, **shape)
    with serving(tmp_path, pages=6) as server:
        assert server.tokens() == expected
        assert server.count("num_preemptions") > 0


def test_a_causal_model_keeps_its_mask_its_prefix_cache_and_its_scores(tmp_path, capfd):
    expected = exported(tmp_path, PrefixLM("none"), capfd, **LLAMA)
    (tmp_path / "both").mkdir()
    assert exported(tmp_path / "both", PrefixLM(), capfd, **LLAMA) != expected  # so the mask shows
    with serving(tmp_path) as server:
        assert server.tokens() == server.tokens() == expected
        assert server.count("prefix_cache_hits") > 0
        assert json.loads(server.complete("the", prompt_logprobs=1))["choices"][0][
            "prompt_logprobs"
        ]


def test_a_model_that_writes_blocks_is_refused(tmp_path, capfd):
    exported(tmp_path, PrefixLM(block_size=2), capfd, **LLAMA)
    with pytest.raises(AssertionError), serving(tmp_path):
        pass
    assert "cannot serve a prefix model that writes blocks" in (tmp_path / "server.log").read_text()


def test_another_version_of_vllm_is_refused():
    code = "import sagpt_vllm, vllm; vllm.__version__ = '0.37.0'; sagpt_vllm.register()"
    ended = subprocess.run([VLLM / "python", "-c", code], capture_output=True, text=True)
    assert "was tested with vLLM 0.36.0, and this is 0.37.0" in ended.stderr
