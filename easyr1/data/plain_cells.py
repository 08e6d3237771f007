"""Cells as plain data, which is how rewards and chat templates get them."""

from typing import Any

import numpy as np
from PIL import Image

from easyr1.data.blobs import Blob
from easyr1.data.errors import MAX_NESTING, BadRow
from easyr1.data.media_cells import is_data_uri
from easyr1.data.text_tables import Number


def plain_cell(cell: Any, depth: int = 0) -> Any:
    """The cell without embedded bytes, and in types that any process can unpickle."""
    if depth > MAX_NESTING:
        raise BadRow(f"it has lists or objects nested more than {MAX_NESTING} deep. Store that cell as text")
    if isinstance(cell, str):
        return None if is_data_uri(cell) else cell
    if isinstance(cell, dict):
        return {key: plain_cell(value, depth + 1) for key, value in cell.items()}
    if isinstance(cell, Blob | bytes | Image.Image):
        return None
    if isinstance(cell, list | tuple):
        return [plain_cell(value, depth + 1) for value in cell]
    if isinstance(cell, np.ndarray | np.generic):
        return cell.tolist()
    return float(cell) if isinstance(cell, Number) else cell
