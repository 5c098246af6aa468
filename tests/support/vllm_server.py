"""As much of a vLLM server as TRL's client needs, on the loopback. It decodes greedily, with the weights it is sent."""

import json
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import requests
import torch
from safetensors.torch import load, save
from transformers import AutoModelForCausalLM


class Server(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.model = f"http://127.0.0.1:{self.server_port}", AutoModelForCausalLM.from_pretrained(folder)
        self.updates, self.announced, self.prompts = [], [], []
        self.returns_sampling_mask = self.refuses_weights = False

    def answer(self, path, body):
        if path == "/v1/models":
            return {"data": [{"id": "tiny"}]}
        if path == "/server_info":
            settings = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": self.returns_sampling_mask}
            return {"vllm_config": {"model_config": settings}}
        if path == "/v1/completions":
            request = json.loads(body)
            self.prompts.append(request["prompt"])
            return {
                "choices": [self._complete(ids, n, request) for ids in request["prompt"] for n in range(request["n"])]
            }
        if path == "/start_weight_update":
            self.updates.append({})
        elif path == "/update_weights":
            self.announced.append(json.loads(body)["update_info"])
        elif path == "/tensor":
            self.updates[-1] |= load(body)
        elif path == "/finish_weight_update":
            self.model.load_state_dict(self.updates[-1], strict=False)
        return {}

    @torch.no_grad()
    def _complete(self, prompt, number, request):
        """The completions of a group differ in their first token."""
        tokens, logprobs = [], []
        for _ in range(2 + number % 3):
            scores = (self.model(torch.tensor([prompt + tokens])).logits[0, -1] / request["temperature"]).log_softmax(0)
            tokens.append(int(scores.argmax()) if tokens else 3 + number)
            logprobs.append(float(scores[tokens[-1]]))
        names = [f"token_id:{token}" for token in tokens]
        scored = {"tokens": names, "token_logprobs": logprobs, "top_logprobs": [None] * len(tokens)}
        return {"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": scored}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        path, body = self.path.partition("?")[0], self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = json.dumps(self.server.answer(path, body)).encode()
        self.send_response(400 if self.server.refuses_weights and "weight" in path else 200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def _connect(client, device):
    client.communicator = client.base_url


def _post_tensors(iterator, group, **_):
    for name, tensor in iterator:
        requests.post(f"{group}/tensor", save({name: tensor.cpu().contiguous()}), timeout=60).raise_for_status()


@contextmanager
def without_vllm():
    """Let TRL's client run where vLLM is not installed. It posts the tensors that vLLM would broadcast by NCCL."""
    from trl.generation import vllm_client, vllm_generation
    from trl.trainer import distillation_trainer, grpo_trainer

    transport = {"_HAS_STATEFUL_TRAINER_ENGINE": True, "packed_nccl_broadcast_producer": _post_tensors}
    with ExitStack() as stack:
        for module in (vllm_client, vllm_generation, distillation_trainer, grpo_trainer):
            stack.enter_context(mock.patch.object(module, "is_vllm_available", lambda **_: True))
        stack.enter_context(mock.patch.multiple(vllm_client, create=True, **transport))
        stack.enter_context(mock.patch.object(vllm_client.VLLMClient, "init_communicator", _connect))
        yield


class WithoutVllm:
    """A trainer's methods, for a script that uses the server."""

    def __init__(self, *args, **kwargs):
        with without_vllm():
            super().__init__(*args, **kwargs)

    def _prepare_inputs(self, inputs):
        with without_vllm():
            return super()._prepare_inputs(inputs)
