"""[agents.NAME.context] and [agents.NAME.repeats]"""

from pathlib import PurePosixPath
from typing import Annotated, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from pilothouse.config.section import Seconds, Section
from pilothouse.decoding import UTF8, UnknownEncoding, codec_name

# The tool with which a model loads a skill.
SKILL_TOOL = "read_skill"
USUAL_INSTRUCTIONS = ("AGENTS.md",)
USUAL_SKILLS = (".agents/skills", "skills")


def _in_workspace(path: str) -> str:
    if not path.strip() or path.startswith(("/", "~")) or ".." in PurePosixPath(path).parts:
        raise ValueError("give a path within the workspace, relative to it")
    return path


def _time_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError("give an IANA time zone, such as Europe/Berlin") from None
    return name


def _encoding(name: str) -> str:
    try:
        return codec_name(name)
    except UnknownEncoding:
        raise ValueError("give an encoding, such as cp1252") from None


def _or_switch(usual: tuple[str, ...]) -> BeforeValidator:
    return BeforeValidator(lambda given: list(usual) if given is True else [] if given is False else given)


Paths = Annotated[list[Annotated[str, AfterValidator(_in_workspace)]], Field(max_length=16)]


class ContextConfig(Section):
    # Files. For both, `true` stands for the usual places.
    instructions: Annotated[Paths, _or_switch(USUAL_INSTRUCTIONS)] = []
    # Folders that hold a folder for each skill.
    skills: Annotated[Paths, _or_switch(USUAL_SKILLS)] = []
    # Of those files, unless they have a byte-order mark.
    encoding: Annotated[str, AfterValidator(_encoding)] = UTF8
    time: bool = False
    time_zone: Annotated[str, AfterValidator(_time_zone)] = "UTC"
    # Within a turn or a goal, the time is told again after this long.
    time_interval: Seconds = 900


class RepeatsConfig(Section):
    enabled: bool = True
    # In steps that made the same call and got the same result.
    remind_after: int = Field(default=3, ge=2)
    stop_after: int = Field(default=8, ge=3)
    # Tools that may be called the same way any number of times. Globs work.
    ignore: list[str] = []

    @model_validator(mode="after")
    def _reminder_comes_first(self) -> Self:
        if self.stop_after <= self.remind_after:
            raise ValueError(f"stop_after is {self.stop_after}; make it more than remind_after")
        return self
