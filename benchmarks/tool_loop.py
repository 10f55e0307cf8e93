"""How often `tool_choice="auto"` picks rightly, in loops of several turns on a real model.

    python benchmarks/tool_loop.py [--cases held-out] [--model NAME] [--verbose]

Each question has the calls that it needs, in order, and then an answer. The tools really run, and the model's
own messages go back as history. After a wrong step the right one is put in its place, so that every run
scores the same steps. The cases are model-labelled. Tune a prompt on "tuning", and report "held-out".
"""

import argparse
import json
from collections import Counter
from typing import NamedTuple

from hfclient import Client, LocalOptions


def get_weather(city: str):
    """Get the current weather in a city."""
    return {"Lisbon": "21 C, sunny", "Oslo": "-3 C, snow"}.get(city, "14 C, rain")


def find_contact(name: str):
    """Find a person's phone number and home city in the address book."""
    return {"phone": "555-0142", "city": "Oslo"}


def send_sms(phone: str, text: str):
    """Send a text message to a phone number."""
    return "sent"


def track_order(order_id: int):
    """Look up where an order is."""
    return {"status": "shipped", "carrier": "Velox"}


def find_product(query: str):
    """Search the shop's catalogue for a product's code and price."""
    return {"code": "K-77", "price": 39}


def check_stock(code: str):
    """Count the units in stock, given a product's code."""
    return {"units": 12}


def stock_price(ticker: str):
    """Get the latest price of a share."""
    return {"price": 187.5}


def set_timer(minutes: int):
    """Start a countdown timer."""
    return "started"


def list_events(day: str):
    """List the calendar's events on a day of the week."""
    return [{"id": 31, "title": "Dentist"}]


def cancel_event(event_id: int):
    """Cancel a calendar event by its id."""
    return "cancelled"


class Question(NamedTuple):
    """A user's turn. An expected string need only be part of the argument, in any letter case."""

    text: str
    calls: tuple = ()
    answer: str = "Done."
    """Stands in the history if the model calls a tool instead."""


def ask(text, answer, *calls):
    return Question(text, calls, answer)


PERSONAL = [get_weather, find_contact, send_sms]
SHOP = [track_order, find_product, check_stock]
DESK = [stock_price, set_timer, list_events, cancel_event]
CASES = {
    "tuning": [
        (
            PERSONAL,
            ask("What's the weather like in Lisbon?", "It is sunny.", (get_weather, {"city": "Lisbon"})),
            ask("Thanks! What is the capital of Peru?", "Lima."),
            ask("Is it raining in Dublin?", "Yes.", (get_weather, {"city": "Dublin"})),
        ),
        (
            PERSONAL,
            ask("Hello, how are you?", "Fine, thank you."),
            ask(
                "Look up Maria, and text her that I am late.",
                "I have told her.",
                (find_contact, {"name": "Maria"}),
                (send_sms, {"phone": "555-0142", "text": "late"}),
            ),
        ),
        (PERSONAL, ask("What is Tom's phone number?", "555-0142.", (find_contact, {"name": "Tom"}))),
        (PERSONAL, ask("Who wrote Hamlet?", "Shakespeare.")),
        (PERSONAL, ask("Give me a synonym for happy.", "Glad.")),
    ],
    "held-out": [
        (
            SHOP,
            ask("Where is my order 48213?", "It has shipped.", (track_order, {"order_id": 48213})),
            ask("Great, thank you.", "You are welcome."),
            ask("How much is the steel kettle?", "It costs 39.", (find_product, {"query": "kettle"})),
            ask("How many of those are in stock?", "Twelve.", (check_stock, {"code": "K-77"})),
        ),
        (
            SHOP,
            ask("Good morning!", "Good morning."),
            ask(
                "Find the desk lamp, then tell me how many are in stock.",
                "There are twelve.",
                (find_product, {"query": "lamp"}),
                (check_stock, {"code": "K-77"}),
            ),
        ),
        (SHOP, ask("How many days are there in a leap year?", "366.")),
        (SHOP, ask("Translate 'good night' into Spanish.", "Buenas noches.")),
        (
            DESK,
            ask("What is MSFT trading at?", "At 187.5.", (stock_price, {"ticker": "MSFT"})),
            ask("In one sentence, what is a dividend?", "A share of profit paid to owners."),
            ask("Set a timer for 25 minutes.", "It is running.", (set_timer, {"minutes": 25})),
        ),
        (
            DESK,
            ask(
                "See what I have on Friday, and cancel it.",
                "The dentist is cancelled.",
                (list_events, {"day": "Friday"}),
                (cancel_event, {"event_id": 31}),
            ),
            ask("Which planet is the largest?", "Jupiter."),
        ),
        (DESK, ask("Anything in my calendar on Monday?", "The dentist.", (list_events, {"day": "Monday"}))),
        (DESK, ask("Tell me a short joke.", "No.")),
    ],
}


def has_arguments(given, expected):
    return all(
        value.lower() in str(given.get(key)).lower() if isinstance(value, str) else given.get(key) == value
        for key, value in expected.items()
    )


def call_message(tool, arguments, number):
    function = {"name": tool.__name__, "arguments": json.dumps(arguments)}
    call = {"id": f"given{number:04d}", "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [call]}


def run_loop(client, tools, questions, verbose):
    """Yields what each step is scored on, and whether it was right."""
    history = []

    def step():
        # An answer that is cut short is still no call.
        result = client.chat(history, tools=tools, temperature=0, max_tokens=64, on_limit="close")
        if verbose:
            calls = [(call.function.name, call.function.arguments) for call in result.tool_calls]
            print(f"{history[-1]['content']!r:.60} -> {result.text!r:.80} {calls}", flush=True)
        return result

    for question in questions:
        history.append({"role": "user", "content": question.text})
        for tool, arguments in question.calls:
            result = step()
            call = result.tool_calls[0] if result.tool_calls else None
            is_tool = call is not None and call.function.name == tool.__name__
            is_right = is_tool and has_arguments(call.parsed, arguments)
            yield "calls where a tool is needed", call is not None
            yield "the right tool", is_tool
            yield "the right tool and arguments", is_right
            yield "all steps", is_right
            if is_right and len(result.tool_calls) == 1:
                message, key, arguments = result.message, call.id, call.parsed
            else:
                message = call_message(tool, arguments, len(history))
                key = message["tool_calls"][0]["id"]
            content = json.dumps(tool(**arguments))
            history += [message, {"role": "tool", "tool_call_id": key, "content": content}]
        result = step()
        answers = bool(result.text.strip()) and not result.tool_calls
        yield "answers after a result" if question.calls else "answers where no tool is needed", answers
        yield "all steps", answers
        history.append(result.message if answers else {"role": "assistant", "content": question.answer})


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--cases", choices=CASES, default="held-out")
    parser.add_argument("--verbose", action="store_true", help="print every step")
    options = parser.parse_args()
    right, total = Counter(), Counter()
    local = LocalOptions(dtype="bfloat16", cache_tokens=4096)
    with Client(options.model, backend="local", local=local, timeout=600) as client:
        for tools, *questions in CASES[options.cases]:
            for measure, is_right in run_loop(client, tools, questions, options.verbose):
                right[measure] += is_right
                total[measure] += 1
    for measure in sorted(total):
        print(f"{measure:34}{right[measure]:3} of {total[measure]}")


if __name__ == "__main__":
    main()
