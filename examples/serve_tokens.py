"""Streams a language model's tokens to a gRPC client that knows nothing of cudarpc.

    pip install '.[huggingface]'
    python examples/serve_tokens.py "Why is the sky blue?"   # starts a server, and asks it
    python examples/serve_tokens.py --port 8500              # serves until Ctrl-C, for grpcurl
    python examples/serve_tokens.py --port 8500 --workers 2  # splits the model, and needs CUDARPC_TOKEN

The server is one generator function over transformers' continuous batching. Clients join a batch between two
tokens, hold no thread while they wait, and leave it when they hang up. A split model has a batch in flight
for each worker. Its server is then in a group, so a client with the token could join that and run any code.
"""

import argparse
import asyncio
import contextlib
import os
import secrets
import threading
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

import grpc
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import cudarpc

SERVICE = "cudarpc.v1.Functions"
PAGE_TOKENS = 32


@contextlib.contextmanager
def exposed_model(name: str, device: str, workers: list[str], cache_tokens: int) -> Iterator[None]:
    import transformers

    from cudarpc.huggingface import from_pretrained

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    devices = [f"{worker}/{device}" for worker in workers] or device
    model = from_pretrained(name, devices, dtype="float32" if device == "cpu" else "auto")
    manager = model.init_continuous_batching(
        transformers.GenerationConfig(do_sample=False, eos_token_id=tokenizer.eos_token_id),
        transformers.ContinuousBatchingConfig(
            page_size=PAGE_TOKENS, num_blocks=-(-cache_tokens // PAGE_TOKENS), max_batch_tokens=256
        ),
    )

    @cudarpc.expose
    async def generate(prompt: str, max_new_tokens: int = 60) -> AsyncIterator[str]:
        """Yields the most likely reply to `prompt`, a token at a time."""
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer(prompt).input_ids
        room = model.config.max_position_embeddings - len(tokens)
        if room < 1 or not tokens:
            raise ValueError(f"the prompt has {len(tokens)} tokens, which this model cannot continue")
        reply, sent = [], 0
        async with contextlib.aclosing(continuation(manager, tokens, min(max_new_tokens, room))) as new:
            async for token in new:
                if token == tokenizer.eos_token_id:
                    break
                reply.append(token)
                text = tokenizer.decode(reply)
                if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # one character may take several tokens
                    yield text[sent:]
                    sent = len(text)

    manager.warmup()  # which makes the cache, and raises if that does not fit
    manager.start()
    try:
        yield
    finally:
        manager.stop(hard_stop=True)


async def continuation(manager: Any, prompt: list[int], count: int) -> AsyncGenerator[int, None]:
    """The next `count` tokens, from whichever batches the request is in."""
    if count < 1:
        return
    name, news = uuid.uuid4().hex, asyncio.Queue[tuple[list[int], bool, str | None]]()
    manager.register_result_handler(
        name,
        lambda output: news.put_nowait((output.generated_tokens[-1:], output.is_finished(), output.error)),
    )
    try:
        if manager.add_request(prompt, name, count, streaming=True) is None:
            raise RuntimeError("the model has stopped")
        is_finished = False
        while not is_finished:
            tokens, is_finished, error = await news.get()
            if error is not None:
                raise RuntimeError(error)
            yield tokens[0]
    finally:
        manager.cancel_request(name)
        manager.output_router.result_handlers.pop(name, None)
        while manager.get_result(timeout=0):  # the last tokens of clients that have hung up
            pass


def ask(address: str, token: str, prompt: str, max_new_tokens: int) -> Iterator[str]:
    """The client. It needs only grpcio, and learns the messages by reflection, as grpcurl does."""
    metadata = [("authorization", f"Bearer {token}")]
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        question = reflection_pb2.ServerReflectionRequest(file_containing_symbol=SERVICE)
        reflection = reflection_pb2_grpc.ServerReflectionStub(channel)
        (answer,) = reflection.ServerReflectionInfo(iter([question]), metadata=metadata, timeout=60)
        pool = descriptor_pool.DescriptorPool()
        pool.AddSerializedFile(answer.file_descriptor_response.file_descriptor_proto[0])
        method = pool.FindServiceByName(SERVICE).methods_by_name["CallStream"]
        request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        call = channel.unary_stream(f"/{SERVICE}/CallStream", request.SerializeToString, response.FromString)
        args = [{"string_value": prompt}, {"int_value": max_new_tokens}]
        for item in call(request(function="generate", args=args), metadata=metadata):
            yield item.result.string_value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--device", default="cpu", help="such as cuda:0")
    parser.add_argument("--workers", type=int, default=0, help="how many to split the model over")
    parser.add_argument("--cache-tokens", type=int, default=8192, help="for all clients together")
    parser.add_argument("--max-new-tokens", type=int, default=60)
    parser.add_argument("--port", type=int, help="only serve, with the token in CUDARPC_TOKEN or its file")
    arguments = parser.parse_args()
    token = None if arguments.port is not None else secrets.token_hex(32)
    devices = [] if arguments.device == "cpu" else [arguments.device]
    workers = [f"worker{n}" for n in range(arguments.workers)]
    options = cudarpc.RpcOptions(
        exposed_only=not workers, port=arguments.port or 0, token=token, devices=devices
    )
    with contextlib.ExitStack() as stack:
        if workers:
            options.token = token or os.environ.get("CUDARPC_TOKEN") or parser.error("set CUDARPC_TOKEN")
            stack.enter_context(
                cudarpc.local_cluster(workers, cudarpc.RpcOptions(devices=devices), {"main": options})
            )
        else:
            cudarpc.init_rpc("server", rpc_backend_options=options)
            stack.callback(cudarpc.shutdown, graceful=False)
        stack.enter_context(exposed_model(arguments.model, arguments.device, workers, arguments.cache_tokens))
        address = cudarpc.stats().address
        if token is None:
            print(f"Serving generate() at {address}, by {SERVICE}/CallStream", flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                threading.Event().wait()
            return
        try:
            for piece in ask(address, token, arguments.prompt, arguments.max_new_tokens):
                print("".join(c for c in piece if c.isprintable() or c == "\n"), end="", flush=True)
        except grpc.RpcError as error:
            raise SystemExit(f"{error.code().name}: {error.details()}") from None
        print()


if __name__ == "__main__":
    main()
