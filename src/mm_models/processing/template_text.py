"""The text of chat templates: recognising the published ones, and the parts that ours are made of."""

import re
from hashlib import sha256

# Sets `chat.turns`. Each turn has a `role` and `parts`: a string for each text, and none for each picture.
READ_TURNS = """\
{%- set chat = namespace(turns=[], parts=[], system=none) -%}
{%- for message in messages -%}
  {%- if message['content'] is string -%}
    {%- set chat.parts = [message['content']] -%}
  {%- else -%}
    {%- set chat.parts = [] -%}
    {%- for part in message['content'] -%}
      {%- set chat.parts = chat.parts + [part['text'] if part['type'] == 'text' else none] -%}
    {%- endfor -%}
  {%- endif -%}
  {%- set chat.turns = chat.turns + [{'role': message['role'], 'parts': chat.parts}] -%}
{%- endfor -%}
"""
# As `messages.split_system`: moves an opening system turn to `chat.system`.
SPLIT_SYSTEM = """\
{%- if chat.turns[0].role == 'system' -%}
  {%- set chat.system = chat.turns[0].parts | join('\\n') -%}
  {%- set chat.turns = chat.turns[1:] -%}
{%- endif -%}
"""
# As `messages.fold_system`: puts `chat.system` before the first user text.
FOLD_SYSTEM = """\
{%- if chat.system -%}
  {%- set is_user = chat.turns[0].role == 'user' -%}
  {%- set chat.parts = [] -%}
  {%- for part in (chat.turns[0].parts if is_user else []) -%}
    {%- set chat.parts = chat.parts + [chat.system ~ '\\n\\n' ~ part if chat.system and part is string else part] -%}
    {%- set chat.system = none if part is string else chat.system -%}
  {%- endfor -%}
  {%- set opening = {'role': 'user', 'parts': chat.parts + ([chat.system] if chat.system else [])} -%}
  {%- set chat.turns = [opening] + (chat.turns[1:] if is_user else chat.turns) -%}
{%- endif -%}
"""

IF_TOOLS = (
    "{%- if tools or messages | selectattr('tool_calls') | list"
    " or messages | selectattr('role', 'in', ['tool', 'ipython']) | list -%}\n"
)
ELSE_BUILT_IN = "{%- else -%}{#- A conversation without tools -#}\n"
END_IF = "{%- endif -%}\n"


def fingerprint(template: str) -> str:
    """How a family names its published templates, which are others' work and so are not copied here."""
    return sha256(template.strip().replace("\r\n", "\n").encode()).hexdigest()[:16]


def with_tools(template: str, tool_template: str) -> str:
    """One template that hands conversations with tools to the second."""
    return IF_TOOLS + tool_template + ELSE_BUILT_IN + template + END_IF


def split_tools(template: str) -> tuple[str, str | None]:
    """The opposite of `with_tools`."""
    pattern = "(.*)".join(map(re.escape, (IF_TOOLS, ELSE_BUILT_IN, END_IF)))
    match = re.fullmatch(pattern, template, re.DOTALL)
    return (match[2], match[1]) if match else (template, None)
