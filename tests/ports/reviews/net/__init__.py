from .model import Bag

__all__ = ["Bag"]
