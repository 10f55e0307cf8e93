"""Messages to prompt tokens, and generated tokens to reasoning, content and tool calls."""
