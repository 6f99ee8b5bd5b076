"""Fine-tuning a Hugging Face model: ``slim`` against checkpointing and a fused loss."""

from tapeless.bench.pretrained.fine_tuning import sections

__all__ = ["missing_peers", "sections"]


def missing_peers() -> list[str]:
    return []
