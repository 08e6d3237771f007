"""Tables, media and prompts."""
