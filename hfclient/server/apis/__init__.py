"""OpenAI's Responses API and Anthropic's Messages API, as translations to and from a chat."""
