"""What is asked. All records are made from templates, so their labels are true by construction."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

TICKETS = Path(__file__).parents[2] / "tests/data/tickets.json"


class Item(NamedTuple):
    """A prompt and its expected fields."""

    text: str
    labels: dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """Prompts that share a system prompt, a schema and settings."""

    system: str
    schema: dict[str, Any] | None
    max_tokens: int
    items: list[Item]
    warm_up: str
    """Unlike every item, so that only the system prompt is in a cache when the clock starts."""
    temperature: float = 0

    def messages(self, text: str) -> list[dict[str, str]]:
        return [{"role": "system", "content": self.system}, {"role": "user", "content": text}]


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, dict | list):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, step))
    else:
        yield path, value


def accuracy(answer: Any, labels: dict[str, Any]) -> float:
    """The share of the labelled fields that the answer has exactly right."""
    found, wanted = dict(leaves(answer)), dict(leaves(labels))
    return sum(path in found and found[path] == value for path, value in wanted.items()) / len(wanted)


def tickets() -> Workload:
    data = json.loads(TICKETS.read_text(encoding="utf-8"))
    items = [Item(item["text"], item["labels"]) for item in data["items"]]
    warm_up = "Good day. Order 5 never came, and I would like my two lamps. Kim, in Rome."
    return Workload(data["system"], data["schema"], data["max_tokens"], items, warm_up)


def _object(**members: Any) -> dict[str, Any]:
    return {"type": "object", "properties": members, "required": [*members], "additionalProperties": False}


def _text(most: int) -> dict[str, Any]:
    return {"type": "string", "maxLength": most}


def meetings() -> Workload:
    """A nested schema with lists, and two fields that the model must word itself."""
    roles = ["engineer", "designer", "manager", "lawyer"]
    person = _object(name=_text(30), role={"enum": roles})
    schema = _object(
        topic=_text(60),
        place=_object(city=_text(30), room={"type": "integer", "minimum": 1, "maximum": 999}),
        attendees={"type": "array", "items": person, "minItems": 1, "maxItems": 3},
        actions={"type": "array", "items": _text(80), "minItems": 1, "maxItems": 2},
        summary=_text(160),
        advice_for_next_time=_text(120),
    )
    names = ["Ines Costa", "Tom Baker", "Yuki Mori", "Omar Said", "Lena Berg", "Raj Patel", "Eva Novak"]
    cities = ["Lisbon", "Denver", "Osaka", "Cairo", "Bergen", "Pune", "Brno", "Quito"]
    topics = ["the spring catalogue", "a late software release", "the new warehouse", "rising support costs"]
    tasks = ["send the revised budget to the board", "book a second visit", "call the three main suppliers"]
    tasks += ["rewrite the safety checklist", "collect feedback from the night shift"]
    moods = ["The talk ran long and ended in a quarrel.", "It was over quickly.", "Half of them came late."]
    rng, items = random.Random(0), []
    for _ in range(32):
        people = [{"name": name, "role": rng.choice(roles)} for name in rng.sample(names, rng.randint(2, 3))]
        topic, city, room = rng.choice(topics), rng.choice(cities), rng.randint(1, 999)
        actions = rng.sample(tasks, 2)
        present = ", ".join(f"{one['name']} ({one['role']})" for one in people)
        text = (
            f"We met in room {room} of the {city} office to discuss {topic}. Present: {present}. "
            f"{rng.choice(moods)} We agreed to {actions[0]}, and also to {actions[1]}."
        )
        items.append(Item(text, {"place": {"city": city, "room": room}, "attendees": people}))
    system = "Write the minutes of the meeting. Answer with one JSON object that follows this schema:\n"
    warm_up = "Bo Lind, a lawyer, sat alone in room 2 in Turin, and chose to buy paper."
    return Workload(system + json.dumps(schema), schema, 320, items, warm_up)


def stories() -> Workload:
    """Free text, with little in the prompt to copy."""
    subjects = ["a lighthouse", "the tides", "baking bread", "a chess match", "volcanoes", "a night train"]
    subjects += ["honey bees", "the printing press"]
    forms = ["Write a long story about", "Explain in detail", "Write an essay on", "Describe at length"]
    items = [Item(f"{form} {subject}.", {}) for form in forms for subject in subjects]
    return Workload("You are a helpful assistant.", None, 64, items, "Say something about rain.")


WORKLOADS = {make.__name__: make for make in (tickets, meetings, stories)}
