"""OpenAI's, Anthropic's and TGI's routes over any client. It needs the `serve` extra."""
