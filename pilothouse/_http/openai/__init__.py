"""The OpenAI API, with an agent as the model."""
