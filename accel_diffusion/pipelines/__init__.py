"""From a prompt to an image, on whatever engines the builder makes."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .pipeline import AcceleratedPipeline


def load_pipeline(model: Any, **options: Any) -> "AcceleratedPipeline":
    """`from_pretrained`, with the class picked from the model's family."""
    from .pipeline import AcceleratedPipeline

    return AcceleratedPipeline.from_pretrained(model, **options)
