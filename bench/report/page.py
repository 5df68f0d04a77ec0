"""Puts tables into a page, each between `<!-- NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Mapping

_PLACE = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def places(page: str) -> list[str]:
    return _PLACE.findall(page)


def filled(page: str, tables: Mapping[str, str]) -> str:
    return _PLACE.sub(lambda place: f"<!-- {place[1]} -->\n\n{tables[place[1]]}\n\n<!-- end -->", page)
