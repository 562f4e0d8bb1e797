"""An engine behind OpenAI's API, and a page in the browser."""
