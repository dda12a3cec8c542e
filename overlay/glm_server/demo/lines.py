"""Where the demo model is, the questions that it knows, and its replies."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

DEMO_MODEL = Path(__file__).with_name("demo.gguf")
GREETING = "Hello!"
ARITHMETIC, PRODUCT = "What is 17 times 23?", "391"
WEATHER, CITY = "What is the weather in Paris?", "Paris"
WEATHER_TOOL = {
    "name": "get_weather",
    "description": "Look up the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


@dataclass(frozen=True)
class Reply:
    reasoning: str
    content: str
    stop: str = "<|user|>"


HELLO = Reply(
    "A greeting, so I greet back.",
    "Hello! I am the demo model of glm-server. I recite a few lines, and nothing more.",
)
SUM = Reply("17 times 20 is 340, and 17 times 3 is 51. Add them.", f"17 times 23 is {PRODUCT}.")
CALL = Reply(
    "A tool knows the weather, so I call it.",
    f"<tool_call>{WEATHER_TOOL['name']}<arg_key>city</arg_key><arg_value>{CITY}</arg_value></tool_call>",
    "<|observation|>",
)
REPORT = Reply("The tool has answered.", f"It is sunny in {CITY}.")
SHRUG = Reply(
    "That is none of my lines.",
    "I only recite. Say hello, or ask for 17 times 23, or for the weather in Paris.",
    "<|endoftext|>",
)
QUESTIONS = {
    HELLO: (GREETING, "Hello", "hello", "Hi", "hi", "Hi!", "Say hello.", "Who are you?"),
    SUM: (ARITHMETIC, "17 times 23", "what is 17 times 23", "What is 17 * 23?"),
    CALL: (WEATHER, "weather in Paris", "What's the weather in Paris?"),
}
