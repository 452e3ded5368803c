"""How many fragments a model travels in. It needs no torch, so that a quote can ask."""

SMALLEST_FRAGMENT = 4096  # values
FEW_FRAGMENTS = 8
# More fragments bring each merge back sooner, but only where its bytes take longer than its messages.
SMALLEST_OF_MANY = 1 << 16


def count_fragments(values: int, most: int) -> int:
    worthwhile = max(min(FEW_FRAGMENTS, values // SMALLEST_FRAGMENT), values // SMALLEST_OF_MANY)
    return max(1, min(most, worthwhile))
