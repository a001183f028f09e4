"""OpenAI's API: chat completions, text completions and the list of models. Start at `routes`."""
