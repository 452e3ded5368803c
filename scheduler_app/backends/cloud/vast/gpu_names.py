"""From a GPU as people write it to the names that vast.ai lists, which a search must match exactly."""

import re

# These apply in turn, to a name in capitals.
SPELLINGS = (
    (r"^(NVIDIA )?(GEFORCE )?", ""),
    (r"^RTX ?|^(?=[2-5]0[5-9]0|A\d{4}\b|\d{4} ?ADA|PRO \d{4})", "RTX "),
    (r"^(TESLA )?(?=[KMPTV]\d{1,3}$)", "Tesla "),
    (r" ?TI SUPER$", "S TI"),
    (r" ?SUPER$", "S"),
    (r" ?TI\b", " Ti"),
    (r" ?ADA( GENERATION)?$", "Ada"),
    (r"^TITAN", "Titan"),
    (r"MAX Q$", "Max-Q"),
)
# A model that comes in several forms, and the endings of their names. One that does not exist finds nothing.
FAMILIES = (
    (r"([ABH]\d00)", ("", " PCIE", " SXM", " SXM4", " NVL")),
    (r"(A\d00) SXM", (" SXM4",)),
    (r"([BH]\d00) SXM\d", (" SXM",)),
    (r"(RTX PRO 6000)", ("", " WS", " S", " Max-Q")),
)


def listed_names(written: str) -> list[str]:
    """rtx_4090 and 4090 are RTX 4090, and A100 is each form of that. A10 is another GPU, as is a 3080 Ti."""
    name = as_written = re.sub(r"[\s_-]+", " ", written).strip()
    name = name.upper()
    for pattern, spelling in SPELLINGS:
        name = re.sub(pattern, spelling, name, count=1)
    for pattern, endings in FAMILIES:
        if family := re.fullmatch(pattern, name):
            return [family[1] + ending for ending in endings]
    # A name that is new to us may be listed with small letters, just as it was written.
    is_mixed = name == as_written.upper() and not as_written.islower()
    return list(dict.fromkeys([name, as_written] if is_mixed else [name]))
