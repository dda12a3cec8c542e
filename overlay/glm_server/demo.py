"""The built-in demo model, and the questions whose answers it recites."""

from __future__ import annotations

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
