"""Tools, templates that print them, and a way to put words into a tiny model's mouth."""

CITY = {"type": "object", "properties": {"city": {"type": "string", "enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Tells the weather.", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
RAIN = ("weather", {"city": "Oslo"})

MARKED = """\
{{- tools | tojson if tools else '' -}}
{%- for m in messages -%}
  {{- m.role ~ ':' ~ m.content -}}
  {%- for call in m.tool_calls or [] -%}
    {{- '\\n' if not loop.first or m.content else '' -}}
    {{- '<call>\\n' ~ call.function | tojson ~ '\\n</call>' -}}
  {%- endfor -%}
  {{- '<end_of_utterance>\\n' -}}
{%- endfor -%}
{{- 'assistant:' if add_generation_prompt else '' -}}
"""


def named(name):
    return {"type": "function", "function": {"name": name}}


def calling(*calls, content=None):
    """An answer with these (name, arguments) calls."""
    listed = [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed}


def result(content, index=0):
    return {"role": "tool", "tool_call_id": f"call_{index}", "content": content}


def saying(processor, text):
    """A logits processor for one answer. It favours the text and then its end, so a constraint can overrule it."""
    tokens = iter(processor.tokenizer.encode(text, add_special_tokens=False))

    def favour(_, scores):
        scores[:, next(tokens, processor.tokenizer.eos_token_id)] += 100
        return scores

    return favour
