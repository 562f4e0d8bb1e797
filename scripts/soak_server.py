"""Send SmolVLM's server mixed requests, a tenth of them malformed or abandoned, and watch its memory.

python scripts/soak_server.py --requests 1000
python scripts/soak_server.py --requests 10000 --tiny    # its processor, on small seeded weights
"""

import argparse
import http.client
import json
import random
import re
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from statistics import median

from benchmarks.servers import DEFAULT_MODEL, OURS, PHOTOS, photo_url, question, started, tiny_checkpoint

CHAT = "/v1/chat/completions"
QUESTIONS = ["What is this?", "Which colour stands out?", "Is it day or night?"]
SCHEMA = {"type": "object", "properties": {"indoors": {"type": "boolean"}}, "required": ["indoors"]}
SCHEMA["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": SCHEMA}}]
BRIEF = {"max_tokens": 6, "temperature": 0}
MOST_GROWTH = 0.03  # of resident memory, from the first half's peak to the second's
# As many as the tiny model's encoder cache holds. In the mix they would take 8,500 requests, and look like a leak.
TINY_CACHED_PICTURES = 256

known_photo = cache(photo_url)


def known_question(number):
    photo, text = number % len(PHOTOS), number % len(QUESTIONS)
    return question(QUESTIONS[text], known_photo(photo))


def text_of(completion):
    return completion.choices[0].message.content


def connected(server):
    return closing(http.client.HTTPConnection("127.0.0.1", server.port))


class Clients:
    """Each method sends one kind of request, and returns whether the server did right by it."""

    def __init__(self, server):
        self.server = server
        count = len(PHOTOS) * len(QUESTIONS)
        self.lone = [text_of(server.chat(known_question(number), **BRIEF)) for number in range(count)]

    def picture(self, number):
        return text_of(self.server.chat(known_question(number), **BRIEF)) == self.lone[number % len(self.lone)]

    def streamed(self, number):
        chunks = self.server.chat(known_question(number), stream=True, **BRIEF)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == self.lone[number % len(self.lone)]

    def new_picture(self, number):
        return bool(text_of(self.server.chat(question(QUESTIONS[0], photo_url(len(PHOTOS) + number)), **BRIEF)))

    def text(self, number):
        return bool(text_of(self.server.chat(question(f"What comes after {number}?"), **BRIEF)))

    def sampled(self, number):
        completion = self.server.chat(known_question(number), max_tokens=4, n=2, temperature=1, logprobs=True)
        return [choice.logprobs is not None for choice in completion.choices] == [True, True]

    def schema(self, number):
        form = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
        return "indoors" in json.loads(text_of(self.server.chat(known_question(number), response_format=form)))

    def tool_round(self, number):
        history = question(f"Note whether room {number} is indoors.")
        called = self.server.chat(history, tools=TOOLS, tool_choice="required").choices[0].message
        (call,) = called.tool_calls
        history += [called, {"role": "tool", "tool_call_id": call.id, "content": "Noted."}]
        told = text_of(self.server.chat(history, tools=TOOLS, **BRIEF))
        return "indoors" in json.loads(call.function.arguments) and bool(told)

    def response(self, number):
        photo, text = known_question(number)[0]["content"]
        parts = [{"type": "input_image", "image_url": photo["image_url"]["url"]}, text | {"type": "input_text"}]
        fields = {"input": [{"role": "user", "content": parts}], "max_output_tokens": BRIEF["max_tokens"]}
        events = self.server.client.responses.create(model=self.server.model, temperature=0, stream=True, **fields)
        said = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        return said == self.lone[number % len(self.lone)]

    def malformed(self, number):
        bodies = [
            '{"messages": [',
            json.dumps({"messages": question("Hi"), "temperature": "hot"}),
            json.dumps({"messages": question("Hi"), "reasoning_effort": "high"}),
            json.dumps({"messages": question("Hi", known_photo(0)[:2000])}),
            json.dumps({"messages": question("pear " * 20_000)}),
        ]
        with connected(self.server) as connection:
            connection.request("POST", CHAT, bodies[number % len(bodies)])
            response = connection.getresponse()
            return response.status == 400 and "message" in json.load(response)["error"]

    def abandoned(self, number):
        """It leaves while it uploads, while it waits for a whole answer, or within a stream."""
        way = number % 3
        body = json.dumps({"messages": question("Tell a long story.", known_photo(0)), "stream": way == 2})
        with connected(self.server) as connection:
            connection.request("POST", CHAT, body[:1000] if way == 0 else body, {"Content-Length": str(len(body))})
            if way == 2:
                with connection.getresponse() as response:
                    return len(response.read(1000)) == 1000
            time.sleep(0.2)
        return True


# Of every hundred requests.
MIX = {"picture": 18, "streamed": 18, "new_picture": 3, "text": 27, "sampled": 7, "schema": 6}
MIX |= {"tool_round": 5, "response": 6, "malformed": 5, "abandoned": 5}


def metric(server, name):
    return float(re.search(rf"^mm_models_{name} (\S+)", server.get("/metrics"), re.MULTILINE)[1])


def send(clients, number, kind):
    return getattr(clients, kind)(number), clients.server.process.memory_info().rss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=1000, help="a multiple of 100")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    kinds = list(Counter(MIX).elements()) * (args.requests // 100)
    random.Random(0).shuffle(kinds)
    folder = tempfile.TemporaryDirectory()
    model = tiny_checkpoint(folder.name) if args.tiny else DEFAULT_MODEL
    command = [model if word == DEFAULT_MODEL else word for word in OURS] + ["--name", DEFAULT_MODEL]
    with folder, started(command, DEFAULT_MODEL) as server, ThreadPoolExecutor(args.clients) as pool:
        clients = Clients(server)
        if args.tiny:
            list(pool.map(clients.new_picture, range(len(kinds), len(kinds) + TINY_CACHED_PICTURES)))
        passed, memory = zip(*pool.map(partial(send, clients), range(len(kinds)), kinds), strict=True)
        server.chat(question("Hello"), **BRIEF)  # by its end the server has seen the last client leave
        held, cancelled = metric(server, "running") + metric(server, "waiting"), metric(server, "abandoned_total")
        held += metric(server, "places_taken")
    for kind in MIX:
        results = [result for result, own in zip(passed, kinds, strict=True) if own == kind]
        print(f"{kind}: {sum(results)} of {len(results)}")
    print(f"Cancelled in the engine: {cancelled:.0f}. Places held at the end: {held:.0f}.")
    tenth = len(kinds) // 10
    for name, figure in (("Peak", max), ("Median", median)):
        figures = (figure(memory[at : at + tenth]) for at in range(0, len(kinds), tenth))
        print(f"{name} MiB in each tenth:", *map(round, figures))
    half = len(kinds) // 2
    if held or not all(passed) or max(memory[half:]) > max(memory[:half]) * (1 + MOST_GROWTH):
        raise SystemExit("The server failed a request, kept a place, or grew.")


if __name__ == "__main__":
    main()
