"""The names that people and other tools give each setting."""

import difflib
import re

_HEADINGS = {
    "prompt": "prompts positive positiveprompt",
    "negative_prompt": "negative negativeprompts neg negprompt",
    "size": "resolution",
    "width": "",
    "height": "",
    "steps": "numinferencesteps inferencesteps samplingsteps",
    "guidance": "guidancescale cfg cfgscale",
    "guidance_rescale": "cfgrescale",
    "sampler": "samplername",
    "seed": "",
    "clip_skip": "",
    "loras": "lora",
    "count": "n",
    "file": "filename name output",
}
_COLUMNS = {
    heading: column
    for column, more in _HEADINGS.items()
    for heading in (column.replace("_", ""), *more.split())
}


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def column_for(heading: str) -> str | None:
    return _COLUMNS.get(_plain(heading))


def nearest_column(heading: str) -> str | None:
    near = difflib.get_close_matches(_plain(heading[:60]), _COLUMNS, 1, cutoff=0.8)
    return _COLUMNS[near[0]] if near else None
