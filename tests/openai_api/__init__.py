"""OpenAI's routes, through the stock `openai` package."""
