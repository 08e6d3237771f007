# The hooks use the tools in .venv, which `make lint` sets up, so their versions are those of CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^easyr1/.*\.py$
        pass_filenames: false
      - id: import-layers
        name: import layers
        entry: .venv/bin/lint-imports --no-cache
        language: system
        files: ^(easyr1/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: docs
        name: docs
        entry: .venv/bin/pytest -q tests/test_docs.py
        language: system
        files: (\.md$|^easyr1/(cli|config)/|^Makefile$)
        pass_filenames: false
