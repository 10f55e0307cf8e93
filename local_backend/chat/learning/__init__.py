"""Learn how a model writes its replies, by having its chat template render some."""
