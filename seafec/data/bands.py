"""Name an image's bands, and find those that a model takes."""

import re
from collections.abc import Sequence

RGB = ("red", "green", "blue")
SYNONYMS = {"r": "red", "g": "green", "b": "blue", "re": "rededge", "nearinfrared": "nir", "nearir": "nir"}


def band_name(text: str | None) -> str:
    """One spelling for "red_edge" and "Band 4 (Red edge)". Empty for a name that says nothing, such as "Band 2"."""
    name = re.sub(r"(band|layer|channel)[ _]?\d*|[\W_]", "", (text or "").casefold())
    return "" if re.fullmatch(r"\d{0,2}|gr[ae]y|undefined", name) else SYNONYMS.get(name, name)


def spell_bands(names: Sequence[str]) -> str:
    listed = f" ({', '.join(name or 'unnamed' for name in names)})" if any(names) else ""
    return f"{len(names)} {'' if listed else 'unnamed '}band{'s' * (len(names) != 1)}{listed}"


def match_bands(found: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Where each wanted band is among those found, or None if the names do not tell."""
    if tuple(found) == tuple(wanted):
        return list(range(len(found)))
    if len(found) == len(wanted) and not any(wanted):
        if sorted(found) == sorted(RGB):  # three unnamed bands are a photo's
            return [found.index(name) for name in RGB]
        if tuple(filter(None, found)) == tuple(found[:3]) == RGB:  # GDAL tags any first three bands so
            return list(range(len(found)))
    if all(found.count(name) == wanted.count(name) == 1 and (name or len(found) == len(wanted)) for name in wanted):
        return [found.index(name) for name in wanted]
    return None
