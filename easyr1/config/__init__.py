"""The schema, and loading one YAML into it. Nothing here imports torch."""
