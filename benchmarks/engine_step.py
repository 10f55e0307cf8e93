"""What a step of 64 streams costs the engine's thread with the model stubbed out, beside an older commit.

The engine takes its GPU path: graphs' inputs, block tables, drafts, masks and text are real. The forward pass
is a clock that says when a GPU would be done, and the sampler follows a script. Their own time is left out.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any
from unittest import mock

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "140a84f"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS = 64
WORKLOADS = ("free text", "tickets")


class StubDevice:
    """Stands for a GPU, and for a model that writes a given reply to each prompt."""

    def __init__(self, step_seconds: float) -> None:
        self.step_seconds, self.done_at = step_seconds, 0.0
        self.own_time = 0.0
        self.replies: dict[str, bytes] = {}
        self.token_bytes: list[bytes] = []
        self.ids: dict[bytes, int] = {}
        self.rows: list[tuple[Any, int, list[int]]] = []

    def launch(self, spans: list[Any]) -> None:
        started = time.thread_time()
        self.done_at = max(self.done_at, time.perf_counter()) + self.step_seconds
        self.rows = []
        for span in spans:
            offsets = span.sample_offsets if hasattr(span, "sample_offsets") else span.choice_points
            drafted = span.tokens[span.end - span.start :]
            self.rows += [(span.sequence, span.end, drafted[: at - offsets[0]]) for at in offsets]
        self.own_time += time.thread_time() - started

    def sample(self, logits: Any, inputs: list[Any], count: int) -> Any:
        import torch

        started = time.thread_time()
        pairs = zip(self.rows, inputs, strict=True)
        table = torch.tensor([[self.next_token(*row, one[1]), 0.0] for row, one in pairs])
        values, done_at = table.tolist(), self.done_at

        def wait() -> list[list[float]]:
            time.sleep(max(0.0, done_at - time.perf_counter()))
            return values

        table.tolist = wait
        self.own_time += time.thread_time() - started
        return table

    def next_token(self, sequence: Any, end: int, drafted: list[int], mask: Any) -> int:
        """The longest that is allowed and goes on with the reply, and else the end token."""
        if not hasattr(sequence, "script"):
            prompt, _, said = self.text(sequence.tokens).rpartition(b"assistant\n")
            length = len(sequence.tokens)
            while len(self.text(sequence.tokens[length:])) < len(said):
                length -= 1
            sequence.script = self.replies[prompt.rpartition(b"#")[2].split()[0].decode()], length, 0
        reply, length, at = sequence.script
        at += len(self.text(sequence.tokens[length:end]))
        sequence.script = reply, max(length, min(end, len(sequence.tokens))), at
        at += len(self.text(drafted))
        for size in range(min(16, len(reply) - at), 0, -1):
            token = self.ids.get(reply[at : at + size])
            if token is not None and (mask is None or mask[token // 8] >> token % 8 & 1):
                return token
        return 2

    def text(self, tokens: list[int]) -> bytes:
        return b"".join(map(self.token_bytes.__getitem__, tokens))


def install(device: StubDevice) -> None:
    """Put the engine of this process's tree on its GPU path. The first release had other names."""
    import torch

    def capturer(graph: Any) -> Any:
        return lambda: lambda work: graph(lambda: None, torch.zeros(1024, 1))

    from local_backend.engine import engine

    if hasattr(engine, "pick_all"):
        from local_backend.cuda import graphs

        from local_backend import generator as loading
        from local_backend.engine import picking

        loading._PACES["cpu"], picking.outcomes = loading._PACES["cuda"], device.sample
        loading.fast.picks_on = lambda device: True
        graphs.Recorder, runner_class = capturer(graphs.Recording), graphs.GraphedRunner
    else:
        from local_backend.engine import loaded_model as loading
        from local_backend.engine import sampling
        from local_backend.kernels.cuda import graphs

        sampling._sample_on_cpu = device.sample  # the stub's logits are on the CPU
        engine.selection = SimpleNamespace(is_cuda=lambda device: True, can_sample_on=lambda device: True)
        graphs.GraphCapturer, runner_class = capturer(graphs.CapturedGraph), graphs.CUDAGraphRunner
    runner_class._run = lambda runner, size: None
    choose, make_vocabulary = loading.choose_runner, loading.Vocabulary

    def choose_runner(*arguments: Any, **options: Any) -> Any:
        runner = runner_class(choose(*arguments, **options))
        forward = runner.forward
        eager = getattr(runner, "eager", None) or runner._eager
        # A step that is too large for a graph is stubbed whole, which flatters the side with smaller graphs.
        eager.forward, runner.logits = lambda spans: torch.zeros(1, 1), lambda states: states
        runner.forward = lambda spans: (forward(spans), device.launch(spans))[0]
        return runner

    def vocabulary(*arguments: Any) -> Any:
        made = make_vocabulary(*arguments)
        device.token_bytes = getattr(made, "token_bytes", None) or made.pieces
        device.ids = {piece: token for token, piece in enumerate(device.token_bytes)}
        return made

    loading.choose_runner, loading.Vocabulary = choose_runner, vocabulary


def make_calls(workload: str) -> list[tuple[str, str, str, Any]]:
    """Each call's system turn, its user turn, the reply and the schema."""
    if workload == "tickets":
        data = json.loads((ROOT / "tests/data/tickets.json").read_text(encoding="utf-8"))
        items, write = data["items"] * 24, json.JSONEncoder(ensure_ascii=False).encode
        return [(data["system"], one["text"], write(one["labels"]), data["schema"]) for one in items]
    # About 1,000 tokens in and 300 out, from unrelated places in Python's manual.
    prose = " ".join(word for text in topics.values() for word in text.split() if word.rstrip(".,").isalpha())
    rng = random.Random(0)
    places = [
        (rng.randrange(len(prose) // 2), rng.randrange(len(prose) // 2, len(prose) - 2000))
        for _ in range(192)
    ]
    return [("Go on.", prose[a : a + 5000], prose[b : b + 1500].strip(), None) for a, b in places]


def measure(folder: str, workload: str, step_seconds: float) -> dict[str, float]:
    from hfclient import Client
    from local_backend.engine.engine import Engine

    device, calls = StubDevice(step_seconds), make_calls(workload)
    device.replies = {str(number): call[2].encode() for number, call in enumerate(calls)}
    install(device)
    step, steps = Engine.step, []

    def timed_step(engine: Any) -> None:
        started, own, device.rows = time.thread_time(), device.own_time, []
        step(engine)
        if len({id(row[0]) for row in device.rows}) >= STREAMS * 3 // 4:
            steps.append(time.thread_time() - started - (device.own_time - own))

    def ask(number: int) -> int:
        system, text, reply, schema = calls[number]
        messages = [{"role": "system", "content": system}, {"role": "user", "content": f"#{number} {text}"}]
        options = {"response_format": schema} if schema else {}
        with client.chat_stream(messages, max_tokens=1000, **options) as stream:
            result = stream.final()
        assert result.text == reply, (result.text, reply)
        return int(result.usage.completion_tokens)

    with Client(folder, backend="local") as client, ThreadPoolExecutor(STREAMS) as pool:
        ask(0)
        with mock.patch.object(Engine, "step", timed_step):
            started = time.perf_counter()
            tokens = sum(pool.map(ask, range(len(calls))))
            seconds = time.perf_counter() - started
    return {"ms": 1000 * statistics.mean(steps), "steps": len(steps), "tokens/s": tokens / seconds}


def save_model(folder: Path) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default=FIRST_RELEASE, help="a commit of this repository")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--step-ms", type=float, default=9, help="how long the stub's forward pass takes")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1"}
    if options.child:
        print(json.dumps(measure(*options.child, options.step_ms / 1000)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", options.against], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", scratch], input=archive, check=True)
        save_model(model := Path(scratch, "stub"))
        for workload in WORKLOADS:
            runs: dict[str, list[dict[str, float]]] = {scratch: [], str(ROOT): []}
            for tree in [*runs] * options.rounds:
                command = [
                    sys.executable,
                    __file__,
                    f"--step-ms={options.step_ms}",
                    "--child",
                    model,
                    workload,
                ]
                runs[tree].append(
                    json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": tree}))
                )
            old, new = (
                {key: statistics.median(one[key] for one in side) for key in side[0]}
                for side in runs.values()
            )
            print(
                f"{workload}: {new['ms']:.2f} ms a step, against {old['ms']:.2f} at {options.against}: "
                f"{new['ms'] / old['ms']:.2f} of it. "
                f"{new['tokens/s']:,.0f} tokens/s against {old['tokens/s']:,.0f}"
                f" ({new['steps']:.0f} and {old['steps']:.0f} full steps)",
                flush=True,
            )


if __name__ == "__main__":
    main()
