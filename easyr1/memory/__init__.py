"""How much memory a run needs, and the settings that make the most of what the card has."""
