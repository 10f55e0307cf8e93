"""Runs in instructor's environment: reads a job from stdin, and writes the answers and the seconds taken.

llama-server enforces a schema but does not show it to the model. So in the mode JSON_SCHEMA it is added to
the system prompt, as hfclient's local engine does. instructor's other modes show it themselves.
"""

import json
import logging
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import instructor
import openai
from instructor.core import IncompleteOutputException, InstructorRetryException
from pydantic import create_model


def main() -> None:
    job = json.load(sys.stdin)
    logging.getLogger("instructor").setLevel(logging.CRITICAL)
    http = openai.DefaultHttpxClient(trust_env=False)
    server = openai.OpenAI(base_url=f"{job['url']}/v1", api_key="none", http_client=http)
    client = instructor.from_openai(server, mode=instructor.Mode[job["mode"]])
    # Without a grammar the model may leave a slot out, which should not fail the call.
    is_enforced = job["mode"] == "JSON_SCHEMA"
    model = create_model("Slots", **dict.fromkeys(job["slots"], (str | None, ... if is_enforced else None)))
    system = job["system"]
    if is_enforced:
        system += f"\nAnswer with JSON that follows this schema:\n{json.dumps(model.model_json_schema())}"
    turns = [("system", system)]
    for text, answer in job["examples"]:
        turns += [("user", text), ("assistant", json.dumps(answer, ensure_ascii=False))]

    def ask(text: str) -> dict[str, str | None] | None:
        messages = [{"role": role, "content": content} for role, content in [*turns, ("user", text)]]
        try:
            return client.chat.completions.create(
                model="", messages=messages, response_model=model, temperature=0, max_tokens=job["max_tokens"]
            ).model_dump()
        except (IncompleteOutputException, InstructorRetryException) as error:
            if isinstance(error.__cause__, openai.APIConnectionError):
                raise
            return None

    started = time.perf_counter()
    with ThreadPoolExecutor(job["callers"]) as pool:
        answers = list(pool.map(ask, job["texts"]))
    json.dump([answers, time.perf_counter() - started], sys.stdout)


if __name__ == "__main__":
    main()
