"""A server whose tokens a test dictates. All else is real: HTTP, scheduler, cache and sampler."""

import contextlib
import os
import threading
from multiprocessing.connection import Client, Listener
from pathlib import Path

from tests.support.servers import serving

KEY = "sesame-script"


def install():
    """In the engine: replaces the decoder's arithmetic, and asks the test for each reply."""
    import torch
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.scheduler import Scheduler

    from glm_server.engine.model.adapter import ServedDecoder

    replies, run_batch = {}, Scheduler.run_batch

    def ask_for_replies(scheduler, batch, *args, **options):
        for request in batch.reqs:
            if request.rid not in replies:
                with Client(str(Path(os.environ["PROBE_FOLDER"], "script"))) as test:
                    test.send((list(request.origin_input_ids), request.prefix_len))
                    replies[request.rid] = len(request.origin_input_ids), test.recv()
        return run_batch(scheduler, batch, *args, **options)

    def forward(model, input_ids, positions, forward_batch, **_):
        logits = torch.zeros(forward_batch.batch_size, model.config.vocab_size)
        for row, rid, length in zip(
            logits, forward_batch.rids, forward_batch.seq_lens.tolist(), strict=False
        ):
            prompt_length, reply = replies[rid]
            row[reply[min(max(length - prompt_length, 0), len(reply) - 1)]] = 50
        return LogitsProcessorOutput(next_token_logits=logits)

    Scheduler.run_batch, ServedDecoder.forward = ask_for_replies, forward


class Script:
    """`reply` is what the model writes: a text, or a function of the prompt's text."""

    def __init__(self, tokenizer):
        self.tokenizer, self.reply, self.prompts = tokenizer, "", []
        tokenizer.encode_special_tokens = True  # a model copies a file's markers as it saw them
        self.cached = []  # of each prompt, the tokens that the prefix cache had

    @property
    def prompt(self):
        return self.text_of(self.prompts[-1])

    def text_of(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def serve(self, listener):
        while True:
            with (
                listener.accept() as engine,
                contextlib.suppress(BrokenPipeError),
            ):  # it was stopped
                (ids, cached), reply = engine.recv(), ""
                if len(set(ids)) > 1:  # not one of the supervisor's probes
                    self.prompts.append(ids)
                    self.cached.append(cached)
                    reply = self.reply(self.prompt) if callable(self.reply) else self.reply
                end = self.tokenizer.token_to_id("<|endoftext|>")
                engine.send([*self.tokenizer.encode(reply).ids, end])


@contextlib.contextmanager
def scripted_server(folder, context, *flags, **options):
    from glm_server.checkpoint.local import open_model
    from synthetic.tiny import mixed_model

    file = mixed_model(("Q8_0",), max_position_embeddings=context).write(folder / "model.gguf")
    script = Script(open_model(file).vocabulary.build_tokenizer())
    threading.Thread(
        target=script.serve, args=[Listener(str(folder / "script"))], daemon=True
    ).start()
    with serving(
        folder,
        file,
        "--context",
        context,
        *flags,
        probes=["scripted"],
        key=KEY,
        GLM_SERVER_API_KEY=KEY,
        **options,
    ) as server:
        server.script = script
        yield server
