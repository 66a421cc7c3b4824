from typing import Any
def save(model: Any, base: Any, folder: Any, **kwargs: Any) -> None:
    raise NotImplementedError
